"""What is redacted or deleted leaves every member's files, with all that quoted it."""

import asyncio

from swb.features.documents import Pinned, Versions
from swb.features.redaction import Eraser, Redacted
from swb.features.tasks.events import Deleted
from swb.protocol.limits import DAY_MS, KEEP_DELETED_DAYS
from tests.simulator.workload import Workload

MARK = "hushhush"


class Redaction(Workload):
    def __init__(self, sim):
        super().__init__(sim)
        self.texts = {}  # By the id of what holds it.

    def actions(self):
        return {self.send: 1.5, self.pin: 0.7, self.post_task: 1, self.take_back: 3}

    def _text(self):
        return MARK + self.random.randbytes(6).hex()

    async def send(self):
        (host, me), (_, to), text = self.sim.any_session(), self.sim.any_session(), self._text()
        lifetime = {"ttl_hours": 1 / 3600} if self.random.random() < 0.5 else {}
        self.texts[(await host.call("send", from_=me, to=to, body=text, **lifetime)).msg_id] = text

    async def pin(self):
        (host, me), text = self.sim.any_session(), self._text()
        name = f"private-{self.random.randbytes(3).hex()}"
        for draft in ("first", "second"):
            await host.call("doc_put", me=me, name=name, text=f"{draft} {text}")
        self.texts[name] = text

    async def post_task(self):
        (host, me), worker_host, text = self.sim.any_session(), self.sim.any_host(), self._text()
        fields = {"title": text, "description": text, "options": {"key": text}}
        posted = await host.call("task_create", me=me, required_all=["late"], **fields)
        task_id = posted.task_id
        self.texts[task_id] = text
        await host.call("task_create", me=me, title="Next", depends_on=[task_id])
        name = f"w{self.random.randbytes(4).hex()}"
        session = {"harness": "worker", "pid": 0, "session_id": name, "name": name}
        await worker_host.call("register", **session, capabilities=["late"])
        await asyncio.sleep(self.random.random())
        if (await worker_host.call("task_take", me=name, task_id=task_id, wait_seconds=1)).task:
            await asyncio.sleep(self.random.random())
            ending = {"status": self.random.choice(["completed", "failed"]), "note": text}
            await worker_host.call(
                "task_update", me=name, task_id=task_id, result=f"{task_id} {text}", **ending
            )

    async def take_back(self):
        if not self.texts:
            return
        host, target = self.sim.any_host(), self.random.choice(list(self.texts))
        if self.random.random() < 0.2:
            await host.call("task_delete", me="operator", task_id=target)
            return
        wait_seconds = self.random.choice([0, 2])
        answer = await host.call("redact", me="operator", id=target, wait_seconds=wait_seconds)
        self.sim.fired[f"redacted {answer.kind}"] += 1

    async def check_healed(self):
        await asyncio.sleep(3)
        await self.sim.settle()
        heads, taken_back = self.sim.members[0].heads, {}
        for event, origin in self.sim.logged:
            takes_back = isinstance(event, Redacted | Deleted) or (
                isinstance(event, Pinned) and event.text is None
            )
            if (
                takes_back
                and origin.seq <= heads.get(origin.stream, 0)
                and self._was_kept(event, origin)
            ):
                taken_back |= {each: event for each in self.texts if each in event.topic}
        for host in self.sim.members:
            assert not host.node.feature(Eraser).is_erasing(), f"{host} is still erasing"
            stored = b"".join(
                host.path.with_name(host.path.name + end).read_bytes() for end in ("", "-wal")
            )
            for target, event in taken_back.items():
                if isinstance(event, Pinned) and self._is_current(host, event):
                    continue
                assert self.texts[target].encode() not in stored, f"{host} keeps what {event} took"

    def _was_kept(self, event, origin):
        is_old = self.sim.now_ms() - self.sim.born[origin.stamp] > KEEP_DELETED_DAYS * DAY_MS
        return (isinstance(event, Redacted) or not is_old) and not self.sim.was_discarded(origin)

    def _is_current(self, host, deletion):
        """A version that crossed the deletion is somebody's work, and stays."""
        return host.node.feature(Versions).current(deletion.topic)


WORKLOAD = Redaction
PLANTED = [
    (
        "a notice that quotes a redacted text stays",
        "swb/features/redaction/eraser.py",
        "[topic, *self.quoting(topic)]",
        "[topic]",
    ),
    (
        "text that arrives after its redaction stays",
        "swb/features/redaction/eraser.py",
        "if self._sources and any(",
        "if False and any(",
    ),
    (
        "redacted text stays in the WAL",
        "swb/features/redaction/eraser.py",
        "await self.node.empty_wal()",
        "pass",
    ),
]
