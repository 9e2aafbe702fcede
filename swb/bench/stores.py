"""Large stores, written through the real log but without HTTP, which would take many minutes."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from random import Random

from swb.bench.measure import UNLIMITED
from swb.catalog import FEATURES
from swb.features.mail import Inboxes, Mail, Step
from swb.features.mail.shapes import Send
from swb.features.sessions import Sessions
from swb.features.sessions.shapes import Register
from swb.log import database
from swb.log.world import World
from swb.machine import state
from swb.machine.scratch import Host, Mesh
from swb.node import Node
from swb.settings import Settings

SESSIONS = 1000
PER_RECORD = 16  # As when 16 sessions send at once.
UNREAD_SHARE = 0.02

_COMMON = (
    "the a to is in of and test tests build main branch schema deploy failing green fix merge "
    "review api auth login token cache index query migration endpoint orders timeout retry"
)


def filled(mesh: Mesh, name: str, messages: int, *, indexed: bool = True) -> Host:
    """A started host whose store holds that many messages, among sessions `s0` to `s999`.

    Set SWB_BENCH_STORES to a folder to keep such stores between runs.
    """
    template = Path(os.environ.get("SWB_BENCH_STORES") or _scratch().name) / f"{name}-{messages}"
    if not template.exists():
        draft = Path(tempfile.mkdtemp(dir=template.parent))
        offline(draft, name, partial(_fill, messages=messages))
        draft.rename(template)
    offline(template, name, lambda _: asyncio.sleep(0))  # Refolds a store from an older swb.
    if indexed:
        indexing = mesh.add(name, SWB_STATE_DIR=str(template)).start()
        wait_for_index(indexing)
        indexing.stop()
    host = mesh.add(name, **UNLIMITED)
    left_out = shutil.ignore_patterns("*.port", *() if indexed else ["swb.search*"])
    shutil.copytree(template, host.state_dir, ignore=left_out)
    os.sync()  # Otherwise writing out the copy would slow the syncs that are timed next.
    return host.start()


def wait_for_index(host: Host) -> None:
    while "warning" in host.call("search", query="needle"):
        pass


@cache
def _scratch() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="swb-stores-")


def offline(folder: Path, name: str, work: Callable[[Node], Awaitable[object]]) -> None:
    """Run some work on a host whose daemon is stopped."""
    settings = Settings(folder, host=name, send_burst=0)

    async def run(node: Node) -> None:
        async with node.running():
            await work(node)

    with (
        closing(database.open_writer(settings.database)) as db,
        closing(database.open_reader(settings.database)) as reader,
        closing(World()) as world,
    ):
        asyncio.run(run(Node(settings, state.host_key(folder), db, reader, world, FEATURES)))


async def _fill(node: Node, messages: int) -> None:
    random = Random(0)
    syllables = [c + v for c in "bdfgklmnprstvz" for v in "aeiou"]
    words = _COMMON.split() + ["".join(random.choices(syllables, k=3)) for _ in range(20_000)]
    zipf = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    sessions, mail, inboxes = node.feature(Sessions), node.feature(Mail), node.feature(Inboxes)
    names = [f"s{number}" for number in range(SESSIONS)]
    await asyncio.gather(*(sessions.register(Register("bench", n, 0, name=n)) for n in names))
    mailboxes = [sessions.directory.own(name) for name in names]

    def write(count: int) -> None:
        thread_id = None
        for number in range(count):
            if number % 4 == 0:
                pair, thread_id = random.sample(mailboxes, 2), None
            sender, recipient = pair if number % 2 else pair[::-1]
            body = " ".join(random.choices(words, cum_weights=zipf, k=random.randint(5, 60)))
            send = Send(sender.name, recipient.name, body, thread_id=thread_id)
            posted = mail.outbox.post(sender, send)
            thread_id = posted.thread_id
            if random.random() > UNREAD_SHARE:
                inboxes.advance(f"mail:{posted.msg_id}:{sender.id}", recipient.id, Step.ACKED)
            if number % PER_RECORD == PER_RECORD - 1:
                node.log.seal()

    for done in range(0, messages, 4000):
        await node.write(partial(write, min(4000, messages - done)))
