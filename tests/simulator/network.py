"""Links that behave like TCP: ordered, delayed, and stalled by a cut until one end gives up."""

import asyncio
from collections import deque
from itertools import combinations

from swb.features.hosts import Hosts
from swb.mesh.handshake import Refused
from swb.protocol.errors import StorageFull
from tests.simulator.hosts import HostDown

DIAL_EVERY_S = 0.7


class Pipe:
    """One direction of a link."""

    def __init__(self, network, source, target):
        self.network, self.ends = network, (source, target)
        self.frames = deque()
        self.changed = asyncio.Event()

    def put(self, frame):
        delay_s = self.network.sim.random.random() * self.network.delay_s
        self.frames.append((asyncio.get_running_loop().time() + delay_s, frame))
        self.changed.set()

    async def get(self):
        while not self.frames or self.ends in self.network.cuts:
            self.changed.clear()
            await self.changed.wait()
        due_s, frame = self.frames.popleft()
        if (wait_s := due_s - asyncio.get_running_loop().time()) > 0:
            await asyncio.sleep(wait_s)
        if frame is None:
            raise ConnectionResetError("it closed the connection")
        return frame


class End:
    bytes_received = 0  # Frames arrive whole here.

    def __init__(self, outgoing, incoming):
        self.outgoing, self.incoming = outgoing, incoming
        self.receive = incoming.get

    async def send(self, frame):
        self.outgoing.put(frame)


class Network:
    def __init__(self, sim):
        self.sim = sim
        self.delay_s = sim.random.choice([0.001, 0.02, 0.2])
        self.cuts = set()  # (source, target): nothing passes that way.
        self.walls = set()  # Pairs that can never link, so that others must relay.
        self.ends = {}  # By (owner, peer).
        self._dialing = set()

    def can_talk(self, a, b):
        return a.up and b.up and not {(a, b), (b, a)} & (self.cuts | self.walls)

    def heal(self):
        self.cuts.clear()
        for end in self.ends.values():
            end.incoming.changed.set()

    def reset(self, a, b):
        """Lose a link, with whatever was in flight."""
        for end in filter(None, [self.ends.get((a, b)), self.ends.get((b, a))]):
            end.incoming.frames.clear()
            end.incoming.put(None)

    async def dial_forever(self):
        while True:
            for pair in combinations(self.sim.hosts, 2):
                linked = pair in self.ends and pair[::-1] in self.ends
                if not linked and pair not in self._dialing and self.can_talk(*pair):
                    self._dialing.add(pair)
                    self.sim.spawn(self._dial(pair))
            await asyncio.sleep(DIAL_EVERY_S)

    async def _dial(self, pair):
        try:
            a, b = pair if self.sim.random.random() < 0.5 else pair[::-1]
            if a.up and a.node.members.is_member(b.id) and a.node.members.is_member(a.id):
                hello = a.node.feature(Hosts).hello("run")
                await b.run(lambda node: node.feature(Hosts).admit(hello, "run"))
                if self.can_talk(a, b):
                    there, back = Pipe(self, a, b), Pipe(self, b, a)
                    self._serve(a, b, End(there, back))
                    self._serve(b, a, End(back, there))
        except (Refused, HostDown, StorageFull):
            pass
        finally:
            self._dialing.discard(pair)

    def _serve(self, owner, peer, end):
        def closed(_task):
            end.outgoing.put(None)
            if self.ends.get((owner, peer)) is end:
                del self.ends[owner, peer]

        async def serve(node):
            reason = await node.exchange.serve(peer.id, end)
            self.sim.trace(owner, "lost", peer, reason)
            if "silent" in reason:
                self.sim.fired["silent link"] += 1

        self.ends[owner, peer] = end
        owner.node.spawn(serve(owner.node)).add_done_callback(closed)
