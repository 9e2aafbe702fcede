"""`swb up` and `swb down`."""

import os
import signal
import time

from swb import settings, state
from swb.cli import calls
from swb.verbs.tree import Commands


def add(commands: Commands) -> None:
    @commands.add("up", "swb up")
    def up() -> None:
        """Start agentd."""
        (settings.load().state_dir / "down").unlink(missing_ok=True)
        calls.show(calls.call("hosts"))

    @commands.add("down", "swb down")
    def down() -> None:
        """Stop agentd, and keep commands from starting it again."""
        folder = settings.load().state_dir
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "down").touch()
        if pid := state.running_pid(folder):
            os.kill(pid, signal.SIGTERM)
            while state.running_pid(folder) == pid:
                time.sleep(0.02)
