"""Requests between real nodes, through a relay that may forge, copy or hold them back."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, closing

import pytest
from msgspec import json

from swb.log import database
from swb.log.keys import HostKey
from swb.log.world import World
from swb.machine.scratch import wait_until
from swb.mesh import frames
from swb.mesh.members import Profile, Vouched
from swb.node.barrier import AskHeads
from swb.node.feature import Feature
from swb.node.node import Node
from swb.node.requests import PeerReply, PeerRequest, on_request
from swb.protocol.errors import Conflict
from swb.settings import Settings

NAMES = ("asker", "relay", "target")
KEYS = {name: HostKey(name.encode().ljust(32)) for name in NAMES}
ASKER, RELAY, TARGET = (key.host for key in KEYS.values())


class Ran(PeerReply, tag="toy.ran"):
    output: str


class Run(PeerRequest[Ran], tag="toy.run"):
    command: str


class Runner(Feature):
    def __init__(self, node):
        super().__init__(node)
        self.ran = []

    @on_request
    async def _run(self, request: Run, host: str) -> Ran:
        self.ran.append((host, request.command))
        return Ran(request.command.upper())


class End:
    bytes_received = 0

    def __init__(self, outgoing, incoming):
        self.send, self.receive = outgoing.put, incoming.get


class Line:
    """asker - relay - target. `tamper` sees each signal that the relay forwards."""

    def __init__(self, folder):
        self.folder, self.nodes, self.forwarded = folder, {}, []
        self.tamper = lambda signal: signal

    @asynccontextmanager
    async def running(self, name, protocol=2):
        path = self.folder / f"{name}.db"
        with (
            closing(database.open_writer(path)) as db,
            closing(database.open_reader(path)) as reader,
            closing(World()) as world,
        ):
            node = Node(Settings(self.folder, name), KEYS[name], db, reader, world, [Runner])
            self.nodes[name] = node
            async with node.running():
                vouchers = [Vouched(KEYS[n].public, Profile(n, protocol=protocol)) for n in NAMES]
                await node.write(lambda: [node.emit(each) for each in vouchers])
                await (self._intercept(node) if name == "relay" else self._link(node))
                yield node

    async def _intercept(self, relay):
        self._route = relay.exchange.sync.route_signal

        def forward(signal):
            if signal.source == RELAY:
                return self._route(signal)
            self.forwarded.append(signal)
            return (changed := self.tamper(signal)) and self._route(changed)

        relay.exchange.sync.route_signal = forward

    async def _link(self, node):
        relay, up, down = self.nodes["relay"], asyncio.Queue(), asyncio.Queue()
        node.spawn(node.exchange.serve(RELAY, End(up, down)))
        relay.spawn(relay.exchange.serve(node.host, End(down, up)))
        if {"asker", "target"} <= self.nodes.keys():
            for name, other in (("asker", TARGET), ("target", ASKER)):
                each = self.nodes[name]
                assert await each.wait_for(["routes"], lambda e=each, o=other: e.reaches(o), 30)

    async def inject(self, signal):
        """Deliver a signal, and give what the target has run once it has dealt with it."""
        self._route(signal)
        self.nodes["relay"].exchange.flush()
        assert await self.nodes["relay"].barrier.catch_up(TARGET, 30)
        return self.ran

    @property
    def ran(self):
        return self.nodes["target"].feature(Runner).ran

    def ask(self, command, timeout_s=30):
        return self.nodes["asker"].requests.ask(TARGET, Run(command), timeout_s)

    def last_request(self):
        return [signal for signal in self.forwarded if signal.target == TARGET][-1]


@asynccontextmanager
async def line_of(folder, *names, protocol=2):
    line = Line(folder)
    async with AsyncExitStack() as stack:
        for name in ("relay", *names):
            await stack.enter_async_context(line.running(name, protocol))
        yield line


async def until(check):
    await asyncio.to_thread(wait_until, check)


def changed(signal, old, new):
    return frames.Signal(signal.source, signal.target, signal.hops, signal.body.replace(old, new))


async def test_a_request_crosses_a_relay_and_a_copy_of_it_does_nothing(tmp_path):
    async with line_of(tmp_path, "asker", "target") as line:
        assert (await line.ask("ls")).output == "LS"
        for signal in [each for each in line.forwarded if each.target == TARGET]:
            assert await line.inject(signal) == [(ASKER, "ls")]


async def test_a_copy_does_nothing_after_a_restart_and_a_new_request_still_works(tmp_path):
    async with line_of(tmp_path, "asker") as line:
        async with line.running("target"):
            await line.ask("ls")
        copy = line.last_request()
        async with line.running("target"):
            assert await line.inject(copy) == []
            await asyncio.sleep(0.5)  # So that the new run is older than the next request.
            assert (await line.ask("pwd")).output == "PWD"
            assert line.ran == [(ASKER, "pwd")]


async def test_a_restart_during_a_request_does_not_make_it_run_twice(tmp_path):
    async with line_of(tmp_path, "asker") as line:
        async with line.running("target"):
            await line.ask("first")
            line.tamper = lambda signal: signal if signal.target == TARGET else None
            # A hostile relay also goes on offering its route.
            line.nodes["asker"].reaches = lambda host: True
            asking = asyncio.create_task(line.ask("pay"))
            await until(lambda: len(line.ran) == 2)
        line.tamper = lambda signal: signal
        async with line.running("target"):
            await line.inject(line.last_request())
            assert await asking is None
            assert line.ran == []


async def test_a_relay_can_neither_change_a_request_nor_make_one_up(tmp_path):
    async with line_of(tmp_path, "asker", "target") as line:
        await line.ask("ls")
        line.tamper = lambda signal: None
        line.forwarded.clear()
        assert await line.ask("ls", timeout_s=0.1) is None
        await until(lambda: line.forwarded)
        held = line.last_request()
        unsigned = held.body.partition(b',"signature"')[0] + b"}"
        for forged in (
            changed(held, b'"ls"', b'"rm"'),
            changed(held, held.body, unsigned),
            frames.Signal(RELAY, TARGET, 0, held.body),
        ):
            assert await line.inject(forged) == [(ASKER, "ls")]
        assert await line.inject(held) == [(ASKER, "ls")] * 2


async def test_a_changed_reply_is_not_believed(tmp_path):
    async with line_of(tmp_path, "asker", "target") as line:
        await line.ask("ls")
        line.tamper = lambda signal: changed(signal, b'"LS"', b'"RM"')
        assert await line.ask("ls", timeout_s=0.5) is None


@pytest.mark.parametrize("protocol", [1, 2])
async def test_only_an_old_hosts_old_kinds_go_unsigned(tmp_path, protocol):
    async with line_of(tmp_path, "asker", "target", protocol=protocol) as line:
        for request in (Run("rm", id=1), AskHeads(heads={}, id="old")):
            assert await line.inject(frames.Signal(ASKER, TARGET, 0, json.encode(request))) == []
        await line.inject(frames.Signal(ASKER, TARGET, 0, b"{}"))  # Any reply is back by now.
        replies = [json.decode(signal.body)["round_id"] for signal in line.forwarded]
        assert replies == (["old"] if protocol == 1 else [])


async def test_a_request_that_an_old_host_lacks_names_the_upgrade(tmp_path):
    async with line_of(tmp_path, "asker", "target", protocol=1) as line:
        with pytest.raises(Conflict, match="upgrade swb on target"):
            await line.ask("ls")
