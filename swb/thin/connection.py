"""Just enough HTTP/1.1 to talk to agentd, over its socket or over TCP."""

import _socket
import posix

from swb.system.environment import for_agentd, state_dir

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# A socket's path holds 104 bytes on macOS and 108 on Linux. agentd links a longer one to a short.
MAX_SOCKET_PATH = 100
MAX_STDIN_BYTES = 4 * 1024 * 1024
SWITCHING_PROTOCOLS, PROCESSING = 101, 102


class NoDaemon(Exception):
    """agentd can't be talked to. The message says why, and what to do."""


class NotRunning(NoDaemon):
    """Nothing is listening on the socket, so starting agentd would help."""


def socket_path(folder: str) -> str:
    path = f"{folder}/agentd.sock"
    if len(path.encode(errors="surrogateescape")) <= MAX_SOCKET_PATH:
        return path
    import os.path

    return os.path.realpath(path)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def broker(environ: "Mapping[str, str]") -> "tuple[str, str] | None":
    """The URL and token to use in place of the socket, if a URL is set."""
    folder = state_dir(environ)
    url, token = environ.get("SWB_BROKER_URL", "").strip(), environ.get("SWB_TOKEN", "").strip()
    config = _read(f"{folder}/config.toml")
    if b"broker" in config.lower() or (url and b"token" in config.lower()):
        import tomllib

        try:
            settings = tomllib.loads(config.decode("utf-8-sig"))
        except ValueError as error:
            raise NoDaemon(f"{folder}/config.toml is not valid TOML: {error}.") from None
        settings = {name.lower().replace("-", "_"): value for name, value in settings.items()}
        url, token = url or str(settings.get("broker_url", "")), token or settings.get("token", "")
    if not url:
        return None
    return url.rstrip("/"), token or _read(f"{folder}/token").decode(errors="replace").strip()


def process_space() -> str:
    """Equal for two processes if a pid means the same to both."""
    try:
        return f"{posix.uname().nodename} {posix.readlink('/proc/self/ns/pid')}"
    except OSError:  # macOS has no pid namespaces.
        return posix.uname().nodename


def describe(
    args: "list[str]", environ: "Mapping[str, str]", stdin: "bytes | None", *extra: str
) -> bytes:
    """The body that `ThinRequest.parse` reads. No secret goes unless in `extra`."""
    try:
        cwd = posix.getcwd()
    except OSError:  # The folder was deleted.
        cwd = ""
    fields = [f"pid={posix.getpid()}", f"space={process_space()}", f"cwd={cwd}", *extra]
    fields += [f"arg={arg}" for arg in args]
    fields += [f"env={name}={environ[name]}" for name in for_agentd(environ)]
    if stdin is not None:
        fields.append("stdin=")
    return "\0".join(fields).encode(errors="surrogateescape") + b"\0\0" + (stdin or b"")


def reason(refusal: bytes) -> str:
    """The sentence in the body of an error."""
    import json

    try:
        return str(json.loads(refusal)["error"])
    except (ValueError, LookupError, TypeError):
        return f"agentd refused: {refusal[:1000].decode(errors='replace')}"


def show_progress(line: bytes) -> None:
    """Each line replaces the last, and an empty one clears it."""
    if posix.isatty(2):
        posix.write(2, b"\r\x1b[K" + line)


class Connection:
    """One connection, which may carry many requests in turn."""

    def __init__(self, environ: "Mapping[str, str]", timeout_s: "float | None" = None) -> None:
        self._headers = "Host: localhost\r\n"
        self._unread = b""
        remote = broker(environ)
        self.where = remote[0] if remote else socket_path(state_dir(environ))
        try:
            if remote:
                self._connect_tcp(*remote, timeout_s)
            else:
                self.socket = _socket.socket(_socket.AF_UNIX)
                self.socket.settimeout(timeout_s)
                self.socket.connect(self.where)
        except PermissionError:
            raise NoDaemon(
                f"A sandbox or a file mode denies access to agentd at {self.where}. Use the "
                "swb MCP tools, which run outside the sandbox. For Codex's sandbox, setting "
                "sandbox_workspace_write.network_access = true opens it to the shell too."
            ) from None
        except (OSError, ValueError, OverflowError) as error:
            if not remote and isinstance(error, FileNotFoundError | ConnectionRefusedError):
                raise NotRunning("agentd is not running. Start it with `swb up`.") from None
            remedy = "Check SWB_BROKER_URL." if remote else "Run `swb doctor`."
            raise NoDaemon(f"Can't reach agentd at {self.where}: {error}. {remedy}") from None

    def _connect_tcp(self, url: str, token: str, timeout_s: "float | None") -> None:
        import socket
        from urllib.parse import urlsplit

        parts = urlsplit(url)
        if parts.scheme != "http" or not parts.hostname or not token.isprintable():
            raise ValueError("the URL must be like http://127.0.0.1:7780, and the token one line")
        self._headers = f"Host: {parts.netloc}\r\nAuthorization: Bearer {token}\r\n"
        self.socket = socket.create_connection((parts.hostname, parts.port or 80), timeout_s)

    def request(self, method: str, path: str, body: bytes = b"") -> "tuple[int, bytes]":
        self.send(method, path, body)
        return self.response()

    def send(self, method: str, path: str, body: bytes, headers: str = "") -> None:
        headers = f"{self._headers}{headers}Content-Length: {len(body)}\r\n"
        head = f"{method} {path} HTTP/1.1\r\n{headers}\r\n"
        try:
            self.socket.sendall(head.encode() + body)
        except OSError as error:
            raise self._no_answer(error) from None

    def response(self) -> "tuple[int, bytes]":
        try:
            return self._response()
        except (OSError, ValueError) as error:
            raise self._no_answer(error) from None

    def _no_answer(self, error: Exception) -> NoDaemon:
        return NoDaemon(
            f"agentd at {self.where} did not answer ({error}), so the request may or may not "
            "have taken effect. Run `swb doctor`."
        )

    def _head(self) -> bytes:
        while b"\r\n\r\n" not in self._unread:
            if len(self._unread) > 65536:
                raise ValueError("its answer is not HTTP")
            self._unread += self._receive()
        head, _, self._unread = self._unread.partition(b"\r\n\r\n")
        return head

    def _response(self) -> "tuple[int, bytes]":
        while (status := int((head := self._head())[9:12])) == PROCESSING:
            show_progress(head.partition(b"\r\nProgress: ")[2])
        length = head.lower().partition(b"\r\ncontent-length:")[2].partition(b"\r\n")[0]
        return status, b"" if status == SWITCHING_PROTOCOLS else self.read(int(length))

    def read(self, length: int) -> bytes:
        parts, size = [self._unread], len(self._unread)
        while size < length:
            parts.append(self._receive())
            size += len(parts[-1])
        data = b"".join(parts)
        self._unread = data[length:]
        return data[:length]

    def _receive(self) -> bytes:
        if data := self.socket.recv(65536):
            return data
        raise ConnectionResetError("it closed the connection")

    def close(self) -> None:
        self.socket.close()


def connect_or_start(environ: "Mapping[str, str]", timeout_s: "float | None" = None) -> Connection:
    try:
        return Connection(environ, timeout_s)
    except NotRunning:
        from swb.thin.autostart import start

        return start(environ, timeout_s)
