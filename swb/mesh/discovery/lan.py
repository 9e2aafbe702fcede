"""Multicast DNS on the local network.

An announcement holds a port, addresses and a label: a random nonce, then a hash of that nonce and
the host's public key. Members know the key, so they can tell whose label it is. To anyone else it
looks random, and it changes on every network.
"""

import asyncio
import hmac
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager

from zeroconf import IPVersion, ServiceStateChange, Zeroconf
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo, AsyncZeroconf

SERVICE_TYPE = "_swb._tcp.local."
NONCE_DIGITS = 16
RESOLVE_TIMEOUT_MS = 3000
# Anyone on the network can announce, so what is remembered has a bound.
MAX_ANNOUNCEMENTS = 256

# zeroconf logs a traceback whenever a laptop leaves a network before its mDNS goodbye is sent.
logging.getLogger("zeroconf").setLevel(logging.ERROR)


def label(key: bytes, nonce: str) -> str:
    return nonce + hmac.digest(key, b"swb mdns label " + nonce.encode(), "sha256")[:8].hex()


def is_label_of(key: bytes, name: str) -> bool:
    return name == f"{label(key, name[:NONCE_DIGITS])}.{SERVICE_TYPE}"


class Lan:
    """Announces this host and collects the addresses that others announce."""

    def __init__(self, key: bytes, port: int, on_change: Callable[[], None]) -> None:
        self._key = key
        self._port = port
        self._on_change = on_change
        self._announced: dict[str, list[tuple[str, int]]] = {}

    def hints(self, key: bytes) -> list[tuple[str, int]]:
        """Where the host with this key says that it is, the latest announcement first."""
        return [
            address
            for name, addresses in reversed(self._announced.items())
            if is_label_of(key, name)
            for address in addresses
        ]

    @asynccontextmanager
    async def joined(self, interfaces: Collection[str]) -> AsyncIterator[None]:
        """Announce and browse on the interfaces that have these IPv4 addresses."""
        name = label(self._key, secrets.token_hex(NONCE_DIGITS // 2))
        announcement = AsyncServiceInfo(
            SERVICE_TYPE,
            f"{name}.{SERVICE_TYPE}",
            self._port,
            server=f"{name}.local.",
            parsed_addresses=list(interfaces),
        )
        resolving: dict[str, asyncio.Task[None]] = {}

        def on_service(
            zeroconf: Zeroconf, service_type: str, name: str, state_change: ServiceStateChange
        ) -> None:
            if state_change is ServiceStateChange.Removed:
                self._announced.pop(name, None)
            elif name not in resolving and len(resolving) < MAX_ANNOUNCEMENTS:
                resolving[name] = asyncio.create_task(self._resolve(zeroconf, name))
                resolving[name].add_done_callback(lambda _: resolving.pop(name))

        async with (
            AsyncZeroconf(list(interfaces), ip_version=IPVersion.V4Only) as responder,
            AsyncServiceBrowser(responder.zeroconf, SERVICE_TYPE, handlers=[on_service]),
        ):
            try:
                # A random name can't be in use, so skip the 1.25 s of checking for that.
                await responder.async_register_service(announcement, cooperating_responders=True)
                yield
            finally:
                for task in resolving.values():
                    task.cancel()
                self._announced.clear()

    async def _resolve(self, zeroconf: Zeroconf, name: str) -> None:
        found = AsyncServiceInfo(SERVICE_TYPE, name)
        if not await found.async_request(zeroconf, RESOLVE_TIMEOUT_MS) or not found.port:
            return
        self._announced[name] = [(host, found.port) for host in found.parsed_addresses()[:8]]
        if len(self._announced) > MAX_ANNOUNCEMENTS:
            del self._announced[next(iter(self._announced))]
        self._on_change()
