"""Posts a wake notice: a prompt that holds no peer's text, and whose hook brings the mail.

agentd does this, or `swb channel` where the harness is in a container. A channel that was started
before an upgrade imports this module after it, so its name and its functions must stay.
"""

import json
import os
import socket
import subprocess
import sys
import time

TIMEOUT_S = 10


def claude(inbox: str, notice: str) -> None:
    """Write to Claude Code's inbox socket, without the token.

    The token, like being the session's own child, would pass the dialog with which Claude Code
    holds other processes' messages in some modes. That choice is the user's.
    """
    message = {"type": "user", "message": {"role": "user", "content": notice}}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(TIMEOUT_S)
        connection.connect(inbox)
        connection.sendall(json.dumps(message).encode() + b"\n")


def claude_from_its_child(notice: str) -> None:
    """The same, from an orphaned process, so that Claude Code does not see its own child write."""
    _run([sys.executable, "-I", "-S", __file__, notice], {})


def codex(program: str, home: str | None, thread: str, notice: str) -> None:
    """Queue a prompt, for a Codex whose app-server is out of reach. It takes some seconds."""
    command = [program, "queue", "--thread", thread, "--message", notice]
    _run(command, {"CODEX_HOME": home} if home else {})


def _run(command: list[str], env: dict[str, str]) -> None:
    try:
        subprocess.run(
            command,
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=3 * TIMEOUT_S,
            check=True,
        )
    except subprocess.SubprocessError as error:
        raise OSError(str(error)) from None


if __name__ == "__main__":
    parent = os.getpid()
    if os.fork() == 0:
        os.setsid()
        while os.getppid() == parent:
            time.sleep(0.001)
        claude(os.environ["CLAUDE_CODE_MESSAGING_SOCKET"], sys.argv[1])
