"""A redaction that meets damage or pruning before it has spread."""

import asyncio
from unittest import mock

from swb.node.node import Node
from swb.protocol.limits import DAY_MS
from tests.simulator.hosts import PAGE_BYTES
from tests.simulator.scripts import cut_off, play

MARKER = "hushhush"


def test_a_blank_whose_redaction_was_damaged_is_redacted_again():
    async def script(sim, alpha, bravo):
        task = await alpha.call("task_create", me="a", title=MARKER)
        mail = await alpha.call("send", from_="a", to="b@h1", body=MARKER)
        for _ in range(3):  # So that the texts and their redactions are on different pages.
            await alpha.call("doc_put", me="a", name="pad", text=sim.random.randbytes(1800).hex())
        await sim.settle()
        with cut_off(sim, alpha):
            for each in (task.task_id, mail.msg_id):
                await alpha.call("redact", me="operator", id=each, wait_seconds=0)
            await alpha.stop()
            sim.network.reset(alpha, bravo)
            stored = alpha.path.read_bytes()
            places = stored.find(b'"redaction.made"'), stored.rfind(b'"redaction.made"')
            assert alpha.damage(*{place // PAGE_BYTES + 1 for place in places})
            await alpha.start()
        await asyncio.sleep(20)
        await sim.settle()
        await bravo.stop()
        assert MARKER.encode() not in bravo.path.read_bytes()
        await bravo.start()

    play(script)


def test_text_that_was_pruned_before_its_redaction_came_leaves_the_files_too():
    async def script(sim, alpha, bravo):
        mail = await alpha.call("send", from_="a", to="b@h1", body=MARKER)
        await sim.settle()
        await bravo.call("ack", me="b", msg_id=mail.msg_id)
        await sim.settle()
        await bravo.stop()
        await alpha.call("redact", me="operator", id=mail.msg_id, wait_seconds=0)
        sim.skip_ahead(31 * DAY_MS)
        await alpha.run(Node.prune)
        with mock.patch.object(Node, "prune", mock.AsyncMock()):  # It only adopts alpha's pruning.
            await bravo.start()
            await asyncio.sleep(20)
        for file in bravo.path.parent.glob(f"{bravo.path.name}*"):
            assert MARKER.encode() not in file.read_bytes()

    play(script)
