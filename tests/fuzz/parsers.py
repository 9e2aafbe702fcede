"""Feeds what swb parses itself to atheris. Bad input may raise only the error meant for it."""

import asyncio
import json
import random
import socket
import sys
import tempfile
from contextlib import suppress
from itertools import product
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["swb"]):
    from swb import harnesses
    from swb.api import hooks
    from swb.catalog import FEATURES
    from swb.harnesses.shared.feature import Harnesses, every_event
    from swb.log import database, pruning, records
    from swb.log.keys import HostKey
    from swb.log.world import World
    from swb.mesh import frames, handshake
    from swb.mesh.members import Profile, Vouched
    from swb.node.node import Node
    from swb.protocol.caller import Caller, ThinRequest
    from swb.protocol.errors import PeerFault, SwbError
    from swb.settings import Settings
    from swb.thin import command, connection

import msgspec

from tests.simulator.simulation import simulate

PEER = HostKey(b"p" * 32)
STREAM = f"{PEER.host}-aaaaaaaa"
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    2**53,
    2**63,
    2**70,
    1e308,
    "",
    ":",
    "\0",
    "a:b:1:c",
    "x" * 999,
    [],
    {},
]


class StrictWorld(World):
    async def commit(self, db):
        db.commit()

    def report(self, error):
        FAILURES.append(error)


FAILURES = []
FOLDER = tempfile.TemporaryDirectory(prefix="swb-fuzz-")
RUNNER = asyncio.Runner()


def started_node():
    db = database.open_writer(":memory:")
    settings = Settings(Path(FOLDER.name), host="fuzzed")
    node = Node(settings, HostKey(b"n" * 32), db, db, StrictWorld(), FEATURES)

    async def live(ready):
        async with node.running():
            await node.write(lambda: node.emit(Vouched(PEER.public, Profile("peer"))))
            ready.set()
            await asyncio.Future()

    async def start():
        ready = asyncio.Event()
        node.life = asyncio.create_task(live(ready))
        await ready.wait()

    RUNNER.run(start())
    return node


def signed(events, seq=1):
    return records.sign(records.Header(STREAM, seq, seq * 100, 0, {}, b""), events, PEER)


def frame_target():
    """Two frames at a time, on a link that is otherwise real."""
    node = started_node()

    class Scripted:
        bytes_received = 0

        def __init__(self, data):
            self.frames = data.split(b"\xc1\xc1")

        async def send(self, frame):
            pass

        async def receive(self):
            await asyncio.sleep(0)
            if self.frames:
                return self.frames.pop(0)
            await node.write(lambda: None)
            await node.call("hosts", node.operations["hosts"][0].from_fields({}))
            await node.call("peers", node.operations["peers"][0].from_fields({}))
            raise ConnectionResetError

    def run(data):
        for kind in (handshake.Hello, handshake.Challenge, handshake.Welcome | handshake.Refusal):
            with suppress(PeerFault):
                frames.decode(data, msgspec.msgpack.Decoder(kind))
        RUNNER.run(node.exchange.serve(PEER.host, Scripted(data)))

    signals = [
        b'{"kind":"%s"}' % kind.__struct_config__.tag.encode() for kind in node.requests.kinds
    ]
    examples = [
        frames.Have({STREAM: 3}),
        frames.Routes({node.host: frames.Route(node.host, 1)}),
        frames.Follow(node.host, {node.log.stream: 1}),
        frames.Unfollow(node.host),
        frames.Records([signed([b'{"kind":"other.kind"}'])]),
        frames.Floors([pruning.Floor(STREAM, 2, [(1, 0)])]),
        frames.Presence(PEER.host, b'{"sessions":{"x":[1,false,"busy",true]}}'),
        *(frames.Signal(PEER.host, node.host, 1, body) for body in signals),
        frames.Ping(1.0),
        frames.Pong(1.0, 5),
        handshake.Hello(PEER.public, "run", Profile("peer")),
    ]
    encoded = [frames.encode(each) for each in examples]
    request = msgspec.msgpack.encode({"kind": "blob.get", "blob": {"sha256": "0" * 64, "size": 1}})
    part = (len(request) + 4).to_bytes(4) + len(request).to_bytes(4) + request
    for pipe, hops in product((0, 1), repeat=2):
        later = [frames.Data(pipe, memoryview(part)), frames.Credit(pipe, 0), frames.Got(0)]
        stream = [frames.Open(pipe, node.host, hops), *later, frames.Close(pipe, "done")]
        encoded.append(b"\xc1\xc1".join(map(frames.encode, stream)))
    return run, [*encoded, *(encoded[0] + b"\xc1\xc1" + each for each in encoded)], None


def event_target():
    """Events that a member really signed. No fold may fail, or that host's log would be stuck."""
    node, examples = started_node(), {}
    for seed in range(8):
        for event, origin in simulate(seed).logged:
            body = msgspec.json.encode(event).replace(origin.host.encode(), PEER.host.encode())
            examples.setdefault(event.kind(), []).append(body)

    def run(data):
        record = signed([data], node.log.heads.get(STREAM, 0) + 1)
        header = records.read_header(record.header)
        assert RUNNER.run(
            _awaited(node.write, lambda: node.log.accept(record, header, PEER.public))
        )

    return run, [body for bodies in examples.values() for body in bodies[:8]], mutate_json


def invite_target():
    def run(data):
        for code in (data.decode(errors="replace"), "swb1" + handshake.base32(data)):
            with suppress(SwbError):
                handshake.Invite.parse(code)

    invite = handshake.Invite(PEER.public, b"s" * 16, Profile("peer", ("127.0.0.1:1",)))
    return run, [invite.code().encode(), msgspec.msgpack.encode(invite)], None


def hook_target():
    node = started_node()
    names, events = (
        sorted(harnesses.known()),
        sorted(set(every_event()) - {"Wait"}),
    )

    def run(data):
        chosen = random.Random(data)
        with suppress(SwbError):
            ThinRequest.parse(data)
        with suppress(SwbError):
            call = (chosen.choice(names), chosen.choice(events), data, Caller())
            RUNNER.run(hooks.answer_hook(node.feature(Harnesses), *call))

    captured = Path(__file__).parents[1].glob("harnesses/**/*.json")
    examples = [path.read_bytes() for path in captured if "node_modules" not in path.parts]
    tool = {"file_path": "a.py", "command": "*** Begin Patch\n*** Update File: a.py\n"}
    own = {"session_id": "one", "cwd": "/", "source": "resume", "prompt": "hi", "model": "m"}
    examples += [
        json.dumps({**own, "tool_name": n, "tool_input": tool}).encode()
        for n in ("Edit", "apply_patch")
    ]
    return run, examples, mutate_json


def reply_target():
    """What the thin client does with whatever answers on the socket."""
    listener = socket.create_server(f"{FOLDER.name}/agentd.sock", family=socket.AF_UNIX)

    def run(data):
        client = connection.Connection({"SWB_STATE_DIR": FOLDER.name}, timeout_s=5)
        with listener.accept()[0] as server:
            server.sendall(data)
            server.shutdown(socket.SHUT_WR)
            with suppress(connection.NoDaemon):
                command._ask(client, b"")
        client.close()

    return run, [b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n0\0\0{}"], None


async def _awaited(start, *args):
    return await start(*args)


def mutate_json(data, max_size, seed):
    """Half the time, keep the JSON valid and swap one value for an odd one."""
    chosen = random.Random(seed)
    with suppress(ValueError, RecursionError, IndexError):
        node = root = json.loads(data)
        while chosen.random() < 0.8 and isinstance(node, dict | list):
            key = chosen.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[key], dict | list) or chosen.random() < 0.2:
                node[key] = chosen.choice(ODD_VALUES)
                return json.dumps(root).encode()[:max_size]
            node = node[key]
    return atheris.Mutate(data, max_size)


TARGETS = {
    "frames": frame_target,
    "events": event_target,
    "invites": invite_target,
    "hooks": hook_target,
    "replies": reply_target,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"Name a target: {', '.join(TARGETS)}. Then any libFuzzer options.")
    target, examples, mutator = TARGETS[sys.argv[1]]()
    corpus = Path(FOLDER.name, "corpus")
    corpus.mkdir()
    for number, example in enumerate(examples):
        (corpus / str(number)).write_bytes(example)

    def checked(data):
        target(data)
        if FAILURES:
            raise FAILURES[0]

    options = [
        sys.argv[0],
        str(corpus),
        f"-artifact_prefix={tempfile.gettempdir()}/",
        *sys.argv[2:],
    ]
    atheris.Setup(options, checked, **({"custom_mutator": mutator} if mutator else {}))
    atheris.Fuzz()
