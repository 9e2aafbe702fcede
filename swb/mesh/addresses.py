"""Where a host listens, and which addresses it tells others to try."""

import errno
import ipaddress
import socket
from collections.abc import Iterable
from pathlib import Path

import psutil

from swb.protocol.errors import DaemonFailed
from swb.settings import join_address, split_address

_TAILNET = ipaddress.ip_network("100.64.0.0/10")
_TAILNET_V6 = ipaddress.ip_network("fd7a:115c:a1e0::/48")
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


def listen(setting: str, address: str | None, default: str, port_file: Path) -> socket.socket:
    """Listen at a configured address, or else at the default.

    If the default port is taken, or port 0 is asked for, one is picked and saved in `port_file` for
    the next start.
    """
    host, port = split_address(address or default)
    any_port = address is None or port == 0
    ports = [port]
    if any_port:
        ports = [*map(int, port_file.read_text().split() if port_file.exists() else ()), port, 0]
    for candidate in ports:
        try:
            listener = bind(host, candidate)
        except OSError as error:
            if any_port and candidate and error.errno == errno.EADDRINUSE:
                continue
            raise DaemonFailed(
                f"Can't listen at {join_address(host, candidate)}: {error.strerror}. "
                f"Choose another address with {setting}."
            ) from None
        if any_port and (chosen := listener.getsockname()[1]) != ports[0]:
            port_file.write_text(f"{chosen}\n")
        return listener
    raise AssertionError("the last candidate either binds or raises")


def local() -> frozenset[str]:
    """Every address that this machine has now."""
    return frozenset(
        entry.address
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    )


def explicit_host(configured: str | None) -> str | None:
    """The address that a listen setting names, or None if it means every address."""
    host = split_address(configured)[0] if configured else ""
    return None if host in _WILDCARDS else host


def private(hosts: Iterable[str]) -> list[str]:
    """The private addresses that another machine could reach, tailnet ones first.

    They are IPv4, but for the address on a tailnet that has no IPv4.
    """
    found = [ipaddress.ip_address(host) for host in hosts if is_ip(host)]
    v4 = sorted(ip for ip in found if isinstance(ip, ipaddress.IPv4Address))
    tailnet = [str(ip) for ip in v4 if ip in _TAILNET]
    tailnet = tailnet or sorted(str(ip) for ip in found if ip in _TAILNET_V6)
    others = [ip for ip in v4 if not (ip.is_global or ip.is_link_local or ip.is_loopback)]
    return tailnet + [str(ip) for ip in others if ip not in _TAILNET]


def is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_on_tailnet(host: str) -> bool:
    return is_ip(host) and any(ipaddress.ip_address(host) in net for net in (_TAILNET, _TAILNET_V6))


def is_public(source: str) -> bool:
    return ipaddress.ip_address(unmapped(source)).is_global


def unmapped(host: str) -> str:
    """Undo the IPv6 form in which a dual-stack socket reports an IPv4 address."""
    return host.removeprefix("::ffff:") if "." in host else host
