"""A bug in one feature stops nothing else, on the simulator's hosts."""

import asyncio
from contextlib import contextmanager
from unittest import mock

import pytest

from swb.features.documents import Versions
from swb.features.documents.feature import Documents
from swb.mesh.members import Cut
from swb.node import Node
from swb.protocol.limits import DAY_MS
from tests.simulator.scripts import bodies, play


class Bug(Exception):
    pass


@contextmanager
def failing(kind, name, when):
    """While `when(feature, *args)`, a method does its work and then raises."""
    method = getattr(kind, name)

    def buggy(self, *args):
        result = method(self, *args)
        if when(self, *args):
            if asyncio.iscoroutine(result):
                result.close()
            raise Bug(name)
        return result

    buggy.__dict__.update(method.__dict__)
    buggy.__qualname__ = f"{kind.__name__}.{name}"
    with mock.patch.object(kind, name, buggy):
        yield


def expect_bugs(sim):
    """Gives the list that they are reported to."""
    reported, others = [], sim.failures

    class Sorter(list):
        def append(self, error):
            reported.append(error) if isinstance(error, Bug) else super().append(error)

    sim.failures = Sorter(others)
    return reported


async def documents(host):
    return sorted(each.name for each in (await host.call("docs")).docs)


async def failures(host):
    return " ".join((await host.call("storage")).failures)


def test_a_fold_that_fails_leaves_out_one_event_until_a_version_that_can_fold_it():
    broken = set()

    async def script(sim, alpha, bravo):
        reported = expect_bugs(sim)
        broken.add(bravo.id)
        await asyncio.gather(
            *(alpha.call("doc_put", me="a", name=name, text=".") for name in ("a", "bad", "z")),
            alpha.call("send", from_="a", to="b@h1", body="hello"),
        )
        link = bravo.node.links[alpha.id]
        await sim.settle()
        assert bravo.node.links[alpha.id] is link and len(reported) == 1
        with pytest.raises(Bug):
            await bravo.call("doc_put", me="a", name="bad", text="refused whole")
        for _ in ("live", "refolded"):
            assert await documents(bravo) == ["a", "z"] and await bodies(bravo, "b") == ["hello"]
            assert "Versions._pinned" in await failures(bravo)
            await bravo.stop(), await bravo.start()
        sim.skip_ahead(40 * DAY_MS)  # It looks deleted here, and pruning deletes on every host.
        await bravo.run(Node.prune)

        broken.clear()
        await bravo.stop(), await bravo.start()
        assert await documents(bravo) == ["a", "bad", "z"] and not await failures(bravo)

    with failing(Versions, "_pinned", lambda f, e, _: f.node.host in broken and e.name == "bad"):
        play(script)


@pytest.mark.parametrize(
    ("kind", "method"),
    [(Documents, "settle"), (Documents, "start"), (Versions, "kept_days"), (Versions, "forget")],
)
def test_a_failure_outside_a_fold_is_reported_and_mail_still_flows(kind, method):
    broken = []

    async def script(sim, alpha, bravo):
        reported = expect_bugs(sim)
        await alpha.call("doc_put", me="a", name="old", text=".")
        await alpha.call("doc_delete", me="a", name="old")
        await sim.settle()
        broken.append(alpha.id)
        await alpha.stop(), await alpha.start()
        sim.skip_ahead(61 * DAY_MS)
        await alpha.run(Node.prune)
        for body in "123":
            await alpha.call("send", from_="a", to="b@h1", body=body)
        await sim.settle()
        assert await bodies(bravo, "b") == list("123")
        assert len(reported) == 1 and method in await failures(alpha)
        broken.clear()
        await alpha.stop(), await alpha.start()
        assert not await failures(alpha)

    with failing(kind, method, lambda feature, *_: feature.node.host in broken):
        play(script)


def test_a_tick_that_keeps_failing_is_logged_once_and_reported_until_it_works():
    broken = []

    async def tick(self):
        if broken:
            raise Bug

    async def script(sim, alpha, bravo):
        reported = expect_bugs(sim)
        broken.append(True)
        await asyncio.sleep(5)
        assert len(reported) == 2 and "Documents.tick" in await failures(alpha)
        broken.clear()
        await asyncio.sleep(2)
        assert not await failures(alpha)

    with mock.patch.object(Documents, "tick", tick):
        play(script)


def test_a_settle_that_never_stops_logging_is_reported_and_hangs_nothing():
    async def script(sim, alpha, _):
        log = alpha.node.log
        with mock.patch.object(log.failures, "settle", lambda: log.append(Cut(alpha.id, {}))):
            await alpha.call("send", from_="a", to="b@h0", body="hello")
        assert "keeps logging" in await failures(alpha)
        assert "keeps logging" in str(sim.failures.pop())

    play(script)
