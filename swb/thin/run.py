"""`swb run`, which passes bytes between this process and agentd over a WebSocket.

Its first message describes the command, and each later one is input, with an empty one for the end.
Each of agentd's starts with one of the letters below. A signal takes a connection of its own, so
that it can overtake input.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import os

from swb.thin.connection import (
    SWITCHING_PROTOCOLS,
    Connection,
    NoDaemon,
    connect_or_start,
    describe,
    reason,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

ID, OUTPUT, ERRORS, PASSING, EXIT = b"i", b"o", b"e", b"p", b"x"
SIGNALS = (1, 2, 3, 15)  # HUP, INT, QUIT and TERM, on Linux and macOS alike.
FAILED = 125
USAGE = "swb run --on HOST [--get GLOB]... -- COMMAND..."
_UPGRADE = (
    "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
)


def main(args: "list[str]", choose_mesh: "Callable[[], None]") -> "int | None":
    """None if it is to show its help, which the full CLI does."""
    options: dict[str, list[str]] = {"--on": [], "--get": []}
    while args and args[0].startswith("-"):
        word, *args = args
        name, has_value, value = word.partition("=")
        if word == "--":
            break
        if word == "--help":
            return None
        if name not in options or not (has_value or args):
            return _fail(f"{name} is no option, or lacks its value. Usage: {USAGE}")
        options[name].append(value if has_value else args.pop(0))
    if len(options["--on"]) != 1 or not args:
        return _fail(f"Name one host and a command. Usage: {USAGE}")
    try:
        choose_mesh()
    except NoDaemon as error:
        return _fail(str(error))
    # Nothing is buffered, and the interpreter's own shutdown takes milliseconds.
    os._exit(run(options["--on"][0], options["--get"], args))


def run(host: str, globs: "list[str]", command: "list[str]") -> int:
    for descriptor in range(3):  # If one is closed, the socket would take its place.
        try:
            os.fstat(descriptor)
        except OSError:
            os.open(os.devnull, os.O_RDWR)
    errors_go = "merged" if os.path.sameopenfile(1, 2) else "apart"
    words = b"\0".join(map(os.fsencode, command))
    try:
        client = _Client(connect_or_start(os.environ))
        client.send(describe([errors_go, host, *globs], os.environ, words))
        return client.follow()
    except NoDaemon as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 130
    except _CannotWrite as failure:
        if isinstance(failure.args[0], BrokenPipeError):  # As under `| head`.
            return 141
        return _fail(f"Can't write the command's output: {failure}.")
    except OSError:
        return _fail(
            "agentd on this host stopped. The command may have done part or all of its work. "
            "If it is still running, it is ended when agentd is back."
        )


class _CannotWrite(Exception):
    pass


class _Client:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._id = b""
        self._was_signalled = False
        connection.send("GET", "/thin/run", b"", _UPGRADE)
        status, refusal = connection.response()
        if status != SWITCHING_PROTOCOLS:
            raise NoDaemon(reason(refusal))

    def send(self, data: bytes) -> None:
        # A whole binary frame, with a mask of zeros: there is no proxy to protect.
        size = len(data)
        if size < 126:
            length = bytes([0x80 | size])
        else:
            length = b"\xfe" + size.to_bytes(2) if size < 1 << 16 else b"\xff" + size.to_bytes(8)
        self._connection.socket.sendall(b"\x82" + length + bytes(4) + data)

    def _receive(self) -> bytes:
        read = self._connection.read
        while True:
            opcode, size = read(2)
            data = read(size if size < 126 else int.from_bytes(read(2 if size == 126 else 8)))
            if opcode == 0x82:
                return data
            if opcode == 0x88:
                raise ConnectionResetError

    def follow(self) -> int:
        while True:
            message = self._receive()
            kind, data = message[:1], message[1:]
            if kind == EXIT:
                return int(data)
            if kind == ID:
                self._id = data
                for number in SIGNALS:
                    if _signal.getsignal(number) != _signal.SIG_IGN:  # As under `nohup`.
                        _signal.signal(number, self._pass_signal)
                _thread.start_new_thread(self._pass_input, ())
            elif kind != PASSING or os.isatty(2):
                _write(1 if kind == OUTPUT else 2, data)

    def _pass_input(self) -> None:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, [*SIGNALS, _signal.SIGTTIN])
        try:
            while data := _read_input():
                self.send(data)
            self.send(b"")
        except OSError:
            pass  # The main thread hears of it too.

    def _pass_signal(self, number: int, _frame: object) -> None:
        if self._was_signalled:
            os._exit(128 + number)  # Hanging up ends the command at once.
        self._was_signalled = True
        connection = Connection(os.environ)
        connection.request("POST", "/thin/run/signal", b"%s %d" % (self._id, number))
        connection.close()


def _read_input() -> bytes:
    while True:
        try:
            return os.read(0, 1 << 16)
        except BlockingIOError:
            _wait_for(reading=[0])
        except OSError:  # Such as a background job's terminal.
            return b""


def _write(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            _wait_for(writing=[descriptor])
        except OSError as error:
            raise _CannotWrite(error) from None


def _wait_for(reading: "Sequence[int]" = (), writing: "Sequence[int]" = ()) -> None:
    """Another program that shares a pipe or terminal may have made it non-blocking."""
    import select

    select.select(reading, writing, [])


def _fail(text: str) -> int:
    try:
        os.write(2, os.fsencode(f"swb: {text}\n"))
    except OSError:
        pass
    return FAILED
