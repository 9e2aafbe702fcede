"""A room's history is the same everywhere, and no edit of a document replaces one it never saw."""

from swb.features.documents import Pinned, Versions
from swb.features.mail import Sent
from swb.protocol.limits import DAY_MS, KEEP_FINISHED_DAYS
from tests.simulator.workload import Workload

ROOMS = ["#red", "#blue"]
DOCUMENTS = ["plan", "notes"]


class Rooms(Workload):
    def __init__(self, sim):
        super().__init__(sim)
        self.posts = {}  # The room of each answered post, by its msg_id.
        self.read_before = {}  # By an edit's text: the versions that its author had just read.

    def actions(self):
        return {self.post: 5, self.leave: 1, self.edit: 5, self.delete: 0.5}

    async def post(self):
        host, me = self.sim.any_session()
        room = self.random.choice(ROOMS)
        await host.call("room_create", me=me, room=room)
        posted = await host.call("send", from_=me, to=room, body=f"@all in {room}")
        self.posts[posted.msg_id] = room

    async def leave(self):
        host, me = self.sim.any_session()
        await host.call("room_leave", me=me, room=self.random.choice(ROOMS))

    async def edit(self):
        host, me = self.sim.any_session()
        name, text = self.random.choice(DOCUMENTS), self.random.randbytes(8).hex()
        read = await self.attempt(host.call("doc_get", name=name))
        base = [each.version for each in (read, *read.conflicts)] if read else []
        self.read_before[text] = base
        await host.call("doc_put", me=me, name=name, text=text, base=base)

    async def delete(self):
        host, me = self.sim.any_session()
        await host.call("doc_delete", me=me, name=self.random.choice(DOCUMENTS))

    async def check_healed(self):
        members = {host.id for host in self.sim.members}
        kept = [
            (event, origin)
            for event, origin in self.sim.logged
            if origin.host in members and not self.sim.was_discarded(origin)
        ]
        for room in ROOMS:
            await self._check_history(room, kept)
        self._check_documents([event for event, _ in kept if isinstance(event, Pinned)])

    async def _check_history(self, room, kept):
        too_young_to_prune = self.sim.now_ms() - KEEP_FINISHED_DAYS * DAY_MS
        expected = [
            event.envelope.msg_id
            for event, origin in sorted(kept, key=lambda each: each[1].stamp)
            if isinstance(event, Sent)
            and self.posts.get(event.envelope.msg_id) == room
            and self.sim.born[origin.stamp] > too_young_to_prune
        ]
        for host in self.sim.members if expected else ():
            posts = (await host.call("room_history", room=room, limit=500)).messages
            assert all(post.body.endswith(room) for post in posts), f"{host} mixes rooms"
            held = [post.msg_id for post in posts if post.msg_id in expected]
            assert held == expected, f"{host} has {held} in {room}, and not {expected}"

    def _check_documents(self, kept):
        logged = [event for event, _ in self.sim.logged if isinstance(event, Pinned)]
        for event in logged:
            if event.text and event.name in DOCUMENTS:
                assert set(event.replaces) == set(self.read_before[event.text])
        certainly_replaced = {old for event in kept for old in event.replaces}
        maybe_replaced = {old for event in logged for old in event.replaces}
        for host in self.sim.members:
            versions = host.node.feature(Versions)
            current = {each.id: versions.text(each) for each in versions.all_current()}
            assert not certainly_replaced & current.keys(), f"{host} brought back an old version"
            for event in kept:
                if event.text and event.version not in maybe_replaced:
                    assert current.get(event.version) == event.text, f"{host} lost {event}"


WORKLOAD = Rooms
