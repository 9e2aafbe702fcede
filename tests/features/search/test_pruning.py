"""Months pass, on a real node and database whose clocks the test moves."""

import asyncio
from contextlib import closing

import pytest

from swb.catalog import FEATURES
from swb.features.search import feature as search
from swb.log import database
from swb.log.keys import HostKey
from swb.log.world import World
from swb.machine.scratch import wait_until
from swb.node.node import Node
from swb.protocol.errors import NotFound
from swb.protocol.limits import DAY_MS
from swb.settings import Settings


class LaterWorld(World):
    days = 0

    def wall_ms(self):
        return super().wall_ms() + self.days * DAY_MS

    def steady_ms(self):
        return super().steady_ms() + self.days * DAY_MS

    def report(self, error):
        raise error


@pytest.fixture
def node(tmp_path):
    settings = Settings(tmp_path, host="solo")
    with (
        closing(database.open_writer(settings.database)) as db,
        closing(database.open_reader(settings.database)) as reader,
        closing(LaterWorld()) as world,
    ):
        yield Node(settings, HostKey(bytes(32)), db, reader, world, FEATURES)


async def call(node, operation, /, **fields):
    declared = node.operations[operation][0]
    if declared.caller_field:
        fields[declared.caller_field] = "operator"
    return await node.call(operation, declared.from_fields(fields))


async def found(node):
    return sorted(hit.kind for hit in (await call(node, "search", query="otter")).hits)


async def test_pruned_text_leaves_the_index_and_pinned_documents_stay(node):
    async with node.running():
        for room in ("kept", "deserted"):
            await call(node, "room_create", room=room)
        await call(node, "send", to="#kept", body="an otter")
        await call(node, "send", to="operator", body="an otter")
        for name in ("kept", "deleted"):
            await call(node, "doc_put", name=name, text="an otter")
        await call(node, "doc_delete", name="deleted")
        task = await call(node, "task_create", title="an otter")
        await call(node, "task_cancel", task_id=task.task_id)
        assert await found(node) == ["doc", "mail", "room", "task"]
        await call(node, "room_leave", room="deserted")

        for _ in range(2):
            node.world.days += 31
            await node.prune()
        assert await found(node) == ["doc"]
        assert (await call(node, "room_history", room="kept")).messages == []
        assert [(r.room, r.joined) for r in (await call(node, "rooms")).rooms] == [("#kept", True)]
        assert (await call(node, "doc_get", name="kept")).text == "an otter"
        with pytest.raises(NotFound):
            await call(node, "doc_get", name="deleted", version="1")


async def test_the_index_gives_its_space_back(node, tmp_path):
    def size():
        return sum(file.stat().st_size for file in tmp_path.glob("swb.search*"))

    async with node.running():
        for number in range(100):
            body = " ".join(f"otter{number}x{each}" for each in range(1000))
            await call(node, "send", to="operator", body=f"otter {body}")
        assert await found(node)
        full = size()
        for _ in range(2):
            node.world.days += 31
            await node.prune()
        assert await found(node) == []
        await asyncio.to_thread(wait_until, lambda: size() < full / 10, "the index to shrink")


async def test_a_search_that_cannot_wait_for_the_index_says_so(node, monkeypatch):
    async with node.running():
        await call(node, "search", query="otter")
        await call(node, "send", to="operator", body="an otter")
        monkeypatch.setattr(search, "INDEX_WAIT_S", 0)
        assert "still being built" in (await call(node, "search", query="otter")).warning
