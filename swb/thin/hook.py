"""`swb hook HARNESS EVENT`: passes the payload to agentd unparsed, and prints the answer.

Whatever happens it exits 0, in under 2 s, and prints nothing but agentd's answer.
"""

import _signal  # type: ignore[import-not-found]
import posix
import sys

if __name__ == "__main__":  # Version 0.1's wiring runs this with `-I -S`: no packages are found.
    sys.path.append(__file__.rsplit("/", 3)[0])

from swb.system.environment import has_meshes, state_dir
from swb.thin.connection import Connection, NoDaemon, NotRunning, describe, reason

DEADLINE_S = 1.6
# The one event without that deadline. It runs beside an idle harness until there is mail.
WAIT = "Wait"
LONGEST_WAIT_S = 7 * 24 * 3600
RESTART_S, RETRY_S = 30, 0.5
FAILURE_FILE = "hook-failure"
# With this variable set, the hook only says which swb and state folder it has. For `swb doctor`.
PROBE = "SWB_HOOK_PROBE"


def main(args: list[str]) -> int:
    environ = {
        name.decode(errors="surrogateescape"): value.decode(errors="surrogateescape")
        for name, value in posix.environ.items()
    }
    _signal.signal(_signal.SIGALRM, _give_up)
    _signal.setitimer(_signal.ITIMER_REAL, DEADLINE_S)
    try:
        try:
            _run(args, environ)
        finally:
            _signal.setitimer(_signal.ITIMER_REAL, 0)
    except BaseException as error:
        record_failure(environ, args, error)
    return 0


class _OutOfTime(BaseException):
    """Not an Exception, so that nothing which handles one can carry on past the deadline."""


def _give_up(*_: object) -> None:
    raise _OutOfTime(f"agentd or the harness did not answer within {DEADLINE_S} s.")


def _run(args: list[str], environ: dict[str, str]) -> None:
    if PROBE in environ:
        found = f"{__file__.rsplit('/', 3)[0]}\0{state_dir(environ)}"
        posix.write(1, found.encode(errors="surrogateescape"))
        return
    payload = sys.stdin.buffer.read()
    if has_meshes(environ):
        from swb.thin import routing

        environ |= routing.choose(environ, args, payload)
    body = describe(args, environ, payload)
    if args[1:] == [WAIT]:
        _signal.setitimer(_signal.ITIMER_REAL, 0)
        connection, (receipt, output) = _wait(environ, body)
        _signal.setitimer(_signal.ITIMER_REAL, DEADLINE_S)
    else:
        connection = _connect(args, environ)
        receipt, output = ask(connection, body)
    while output:
        output = output[posix.write(1, output) :]
    confirm(connection, receipt)


def _connect(args: list[str], environ: dict[str, str]) -> Connection:
    try:
        return Connection(environ)
    except NotRunning:
        if args[1:] == ["SessionStart"]:
            from swb.thin.autostart import spawn

            spawn(environ)  # Without waiting. The channel or the next hook registers the session.
        raise


def _wait(environ: dict[str, str], body: bytes) -> tuple[Connection, tuple[bytes, bytes]]:
    """Outlasts an agentd that is busy, starting or restarting: no other hook would wait for it.

    One that stays down ends the wait, or else a process would be left behind by every turn.
    """
    import time

    failures = 0
    while True:
        asked_at = time.monotonic()
        try:
            connection = Connection(environ)
            return connection, ask(connection, body)
        except NoDaemon:
            failures = 1 if time.monotonic() - asked_at > RETRY_S else failures + 1
            if failures * RETRY_S > RESTART_S:
                raise
        time.sleep(RETRY_S)


def ask(connection: Connection, body: bytes) -> tuple[bytes, bytes]:
    """Gives the receipt to send back, and the hook's output."""
    status, answer = connection.request("POST", "/thin/hook", body)
    if status != 200:
        raise (NoDaemon if status >= 500 else ValueError)(reason(answer))
    receipt, _, output = answer.partition(b"\0")
    return receipt, output


def confirm(connection: Connection, receipt: bytes) -> None:
    """Mail counts as shown only now that the harness has it."""
    if receipt:
        connection.request("POST", "/thin/receipt", b"arg=%s\0\0" % receipt)


def record_failure(environ: dict[str, str], args: list[str], error: BaseException) -> None:
    """`swb doctor` reports it."""
    try:
        with open(f"{state_dir(environ)}/{FAILURE_FILE}", "w", errors="replace") as file:
            file.write(f"{' '.join(args)}: {error}"[:1000])
    except OSError:
        pass


def main_and_exit(args: list[str]) -> None:
    main(args)
    posix._exit(0)  # Everything is written, and shutting Python down takes a tenth of the time.


if __name__ == "__main__":
    main_and_exit(sys.argv[1:])
