"""Zeroes each page of a small database in turn, on a lone host and in a mesh.

python -m tests.faults.pages
"""

import asyncio
import shutil
from collections import Counter
from random import Random

from swb.features.tasks.restore import RestoreGuard
from swb.log.losses import LOSS, Loss
from swb.node import Node
from swb.protocol.limits import DAY_MS
from tests.simulator.scripts import bodies, play


async def _fill(sim, host):
    for round_ in ("pruned", "kept"):
        await host.call("doc_put", me="a", name=round_, text=round_ * 2500)
        await host.call("task_create", me="a", title=round_)
        for number in range(20):
            sent = await host.call("send", from_="a", to="b@h0", body=f"{round_} {number}")
            if round_ == "pruned":
                await host.call("ack", me="b", msg_id=sent.msg_id)
        await sim.settle()
        if round_ == "pruned":
            sim.skip_ahead(8 * DAY_MS)
            await host.run(Node.prune)
            await asyncio.sleep(2)


def try_pages(size, choose):
    """`choose` makes lists of pages to zero together, from all pages. Counts the outcomes."""
    outcomes = Counter()

    async def script(sim, host, *others):
        await _fill(sim, host)
        mail, whole = await bodies(host, "b"), host.events()
        for each in sim.hosts:
            await each.stop()
            shutil.copy(each.path, f"{each.path}.whole")
        heads, members = dict(host.heads), host.others
        for pages in choose(host.pages()):
            lost = host.damage(*pages)
            for each in sim.hosts:
                await each.start()
            assert host.node.feature(RestoreGuard).paused or not lost, pages
            await sim.settle()
            await asyncio.sleep(1.1)
            loss, held = host.node.log.local(LOSS, Loss) or Loss(), host.events()
            if others or not lost:
                assert whole.items() <= held.items() and not loss.events, (pages, loss)
                assert len(pages) > 1 or await bodies(host, "b") == mail, pages
                assert all(whole.items() <= other.events().items() for other in others), pages
            else:
                assert loss.events == len(lost) or len(pages) > 1, (pages, loss, lost)
                assert loss.events or loss.uncounted, pages
            outcomes["lost" if loss.events else "refilled" if lost else "nothing lost"] += 1
            if not others and lost:
                # Whoever joins later must be able to read past the gaps.
                joiner = await sim.add_host(host)
                await sim.settle()
                assert joiner.events() == host.events(), pages
                await sim.hosts.pop().stop()
            for each in sim.hosts:
                await each.stop()
                shutil.copy(f"{each.path}.whole", each.path)
                each.heads, each.others = dict(heads), list(members)

    play(script, size)
    return outcomes


def _several(pages):
    random = Random(0)
    return [random.sample(pages, count) for count in (3, 10, 30) for _ in range(30)]


if __name__ == "__main__":
    for size in (1, 2):
        print(size, "host(s), each page:", dict(try_pages(size, lambda all_: [[n] for n in all_])))
        print(size, "host(s), 3 to 30 at once:", dict(try_pages(size, _several)))
