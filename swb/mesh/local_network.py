"""Since macOS 15, a program that lacks the Local Network permission can't reach the LAN.

Its dials fail with "no route to host", as they also do when the other host is asleep. Multicast
tells the two apart, since it needs no other host.
"""

import errno
import socket
import sys

from swb.mesh import addresses

DENIED = (
    "macOS denies agentd the local network. In System Settings, under Privacy & Security and Local "
    "Network, allow Python (or your terminal, if agentd was started there). Then run `swb down` "
    "and `swb up`."
)
_MDNS = ("224.0.0.251", 5353)


def is_denied() -> bool:
    if not _has_permissions():
        return False
    lan = [ip for ip in addresses.private(addresses.local()) if not addresses.is_on_tailnet(ip)]
    return any(map(_is_refused_on, lan))


def _has_permissions() -> bool:
    return sys.platform == "darwin"


def _is_refused_on(interface: str) -> bool:
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(interface))
            # With no hops left, the packet never leaves this machine.
            probe.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, 0)
            probe.sendto(bytes(12), _MDNS)  # A query with no questions.
    except OSError as error:
        return error.errno == errno.EHOSTUNREACH
    return False
