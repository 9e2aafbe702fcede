"""Suggests addresses for members. None is trusted: the handshake checks who answers."""

import asyncio
import importlib
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from swb.mesh import addresses, handshake
from swb.mesh.discovery import tailnet
from swb.mesh.discovery.tailnet import State, Tailnet
from swb.mesh.members import Member, Profile
from swb.protocol.errors import InvalidArgument
from swb.settings import Settings, join_address, split_address

if TYPE_CHECKING:
    from swb.mesh.discovery.lan import Lan

SOURCES = frozenset({"zeroconf", "tailnet"})
MAX_ADVERTISED = 8
# Each read of Tailscale's status starts a process, so the pause between reads doubles
# until something changes.
FIRST_STATUS_S, SLOWEST_STATUS_S = 0.5, 60
# Probing must stay too sparse to pass for a port scan, however large the tailnet.
MAX_PROBED, PROBES_AT_ONCE, FIRST_PROBE_S, SLOWEST_PROBE_S = 64, 8, 2, 3600

log = logging.getLogger("swb")


def sources(setting: str) -> frozenset[str]:
    chosen = frozenset(setting.lower().replace(",", " ").split())
    if chosen == {"off"}:
        return frozenset()
    if not chosen <= SOURCES:
        raise InvalidArgument(
            f"SWB_DISCOVERY is {setting!r}. Set it to zeroconf, tailnet, both with a comma, or off."
        )
    return chosen


class Finder:
    """Combines all sources of addresses. It calls `on_change` when `hints` may have changed."""

    def __init__(self, settings: Settings, key: bytes, on_change: Callable[[], None]) -> None:
        self._settings = settings
        self._key = key
        self._on_change = on_change
        self._sources = sources(settings.discovery)
        self.local = addresses.local()
        self._lan: Lan | None = None
        self._tailnet = Tailnet(State.MISSING)
        self._dns_name: str | None = None
        self._local_changed = asyncio.Event()
        self._status_wanted = asyncio.Event()
        # By member and address: when the next probe is due, and the pause to follow it.
        self._probes: dict[tuple[str, str], tuple[float, float]] = {}

    # This host

    def advertised(self, port: int) -> list[str]:
        """The addresses at which others may reach the mesh port."""
        if explicit := addresses.explicit_host(self._settings.mesh_listen):
            return [join_address(explicit, port)]
        known = {*self.local, *filter(None, [self._tailnet.address])}
        hosts = [*addresses.private(known)[:MAX_ADVERTISED], *filter(None, [self._dns_name])]
        return [join_address(host, port) for host in hosts or ["127.0.0.1"]]

    def remember(self, mine: Profile) -> None:
        """Keep the last run's MagicDNS name until Tailscale, which may start late, gives one."""
        if "tailnet" in self._sources:
            self._dns_name = next(
                (h for h, _ in _recorded_addresses(mine) if h.endswith(".ts.net")), None
            )

    def addresses_changed(self) -> bool:
        """Whether this machine's addresses have changed since the last call."""
        before, self.local = self.local, addresses.local()
        if before != self.local:
            self._local_changed.set()
            self._probes.clear()
            self.refresh_soon()
        return before != self.local

    # Other hosts

    def hints(self, key: bytes, profile: Profile) -> list[str]:
        """Where a host may be, from the most recent source first."""
        view = self._tailnet
        # Tailscale's status is fresher than a member record, and works with MagicDNS turned off.
        known = list(_recorded_addresses(profile))
        named = [(view.peers[host], port) for host, port in known if host in view.peers]
        announced = self._lan.hints(key) if self._lan else []
        recorded = [(host, port) for host, port in known if host not in view.peers]
        return [
            join_address(host, port)
            for host, port in dict.fromkeys([*named, *announced, *recorded])
            if not self._needs_tunnel(host) or host in view.online
        ]

    def probes(self, member: Member) -> list[str]:
        """A few tailnet peers to try now, for a member whose name the tailnet doesn't have."""
        recorded = list(_recorded_addresses(member.profile))
        if not recorded or any(host in self._tailnet.peers for host, _ in recorded):
            return []
        now_s, due = asyncio.get_running_loop().time(), list[str]()
        for host in self._tailnet.candidates[:MAX_PROBED]:
            at_s, pause_s = self._probes.get((member.id, host), (now_s, FIRST_PROBE_S))
            if at_s <= now_s and len(due) < PROBES_AT_ONCE:
                self._probes[member.id, host] = (now_s + pause_s, min(2 * pause_s, SLOWEST_PROBE_S))
                due.append(join_address(host, recorded[0][1]))
        return due

    async def open_socket(self, address: str) -> socket.socket:
        host, port = split_address(address)
        if self._needs_tunnel(host):
            return tailnet.Tunnel(host, port)
        return await handshake.open_socket(address)

    def _needs_tunnel(self, host: str) -> bool:
        return self._tailnet.state is State.USERSPACE and addresses.is_on_tailnet(host)

    # Watching

    def refresh_soon(self) -> None:
        self._status_wanted.set()

    async def refresh(self) -> None:
        if "tailnet" in self._sources and (view := await tailnet.read()) != self._tailnet:
            self._tailnet, self._dns_name = view, view.name or self._dns_name
            self._probes = {k: due for k, due in self._probes.items() if k[1] in view.online}
            self._on_change()

    async def watch_tailnet(self) -> None:
        pause_s = FIRST_STATUS_S
        while "tailnet" in self._sources:
            self._status_wanted.clear()
            await self.refresh()
            await asyncio.sleep(FIRST_STATUS_S)
            pause_s = min(2 * pause_s, SLOWEST_STATUS_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause_s - FIRST_STATUS_S):
                    await self._status_wanted.wait()
                pause_s = FIRST_STATUS_S

    async def watch_lan(self, port: int) -> None:
        if "zeroconf" not in self._sources:
            return
        # zeroconf takes 100 ms to import, which no hook should wait for.
        lan = await asyncio.to_thread(importlib.import_module, "swb.mesh.discovery.lan")
        self._lan = responder = lan.Lan(self._key, port, self._on_change)
        while True:
            if interfaces := self._lan_interfaces():
                try:
                    async with responder.joined(interfaces):
                        await self._wait_for_other_interfaces(interfaces)
                    continue
                except OSError as error:
                    log.warning("no mDNS until this host's addresses change: %s", error)
            await self._wait_for_other_interfaces(interfaces)

    async def _wait_for_other_interfaces(self, interfaces: list[str]) -> None:
        while self._lan_interfaces() == interfaces:
            self._local_changed.clear()
            await self._local_changed.wait()

    def _lan_interfaces(self) -> list[str]:
        explicit = addresses.explicit_host(self._settings.mesh_listen)
        return [
            host
            for host in addresses.private(self.local)
            if explicit in (None, host) and not addresses.is_on_tailnet(host)
        ]


def _recorded_addresses(profile: Profile) -> Iterator[tuple[str, int]]:
    for address in profile.addresses:
        with suppress(InvalidArgument):  # Another host wrote it, so it may not parse.
            yield split_address(address)
