"""Where a host listens, and which addresses it tells others to try."""

import errno
import ipaddress
import socket
from pathlib import Path

import psutil

from swb.protocol.errors import DaemonFailed
from swb.settings import join_address, split_address

_TAILNET = ipaddress.ip_network("100.64.0.0/10")
_WILDCARDS = ("", "0.0.0.0", "::")


def bind(host: str, port: int) -> socket.socket:
    """A listening socket. The empty host means every address, IPv4 and IPv6."""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, dualstack_ipv6=both, backlog=1024)
    listener.setblocking(False)
    # Accepted sockets inherit this. Without it a small frame can wait 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def listen(setting: str, address: str | None, default: str, memo: Path) -> socket.socket:
    """Listen at a configured address, or else at the default.

    If the default port is taken, or port 0 is asked for, one is picked and kept in `memo`.
    """
    host, port = split_address(address or default)
    flexible = address is None or port == 0
    ports = [port]
    if flexible:
        ports = [*map(int, memo.read_text().split() if memo.exists() else ()), port, 0]
    for candidate in ports:
        try:
            listener = bind(host, candidate)
        except OSError as error:
            if flexible and candidate and error.errno == errno.EADDRINUSE:
                continue
            raise DaemonFailed(
                f"Can't listen at {join_address(host, candidate)}: {error.strerror}. "
                f"Choose another address with {setting}."
            ) from None
        if flexible and (chosen := listener.getsockname()[1]) != ports[0]:
            memo.write_text(f"{chosen}\n")
        return listener
    raise AssertionError("the last candidate either binds or raises")


def advertised(configured: str | None, port: int) -> list[str]:
    """The addresses at which others may reach the mesh port, tailnet ones first."""
    host = split_address(configured)[0] if configured else ""
    if host not in _WILDCARDS:
        return [join_address(host, port)]
    found = [
        ipaddress.ip_address(entry.address)
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family == socket.AF_INET
    ]
    usable = [ip for ip in found if not (ip.is_global or ip.is_link_local)]
    usable.sort(key=lambda ip: (ip not in _TAILNET, ip.is_loopback))
    return [join_address(str(ip), port) for ip in usable[:8]]


def is_public(source: str) -> bool:
    address = ipaddress.ip_address(source.partition("%")[0])
    return bool((getattr(address, "ipv4_mapped", None) or address).is_global)
