"""What a member could log or ask for, on simulated hosts."""

import asyncio

import pytest

from swb.features.blobs import Blobs
from swb.features.blobs.transfers import GetBlob
from swb.features.tasks.events import Opened, Spec
from swb.protocol.attachments import Attachment
from swb.protocol.errors import NotFound
from tests.simulator.scripts import play


async def add(host, content):
    async def pieces():
        yield content

    return await host.run(lambda node: node.feature(Blobs).add(pieces()))


def test_a_task_whose_id_is_a_path_touches_nothing_outside_the_folder():
    async def script(sim, alpha, bravo):
        (bravo.state_dir / "attachments").mkdir()
        (bravo.state_dir / "workers").mkdir()
        (bravo.state_dir / "workers/precious").touch()
        blob = await add(alpha, b"text")
        spec = Spec("Hi", f"{alpha.id}.operator", "operator:h0:0:operator", alpha.id, "..")
        opened = Opened("..", spec, artifacts=(Attachment("a", blob.size, blob.sha256).reference,))
        await alpha.run(lambda node: node.write(lambda: node.emit(opened)))
        await asyncio.sleep(2)
        answer = await bravo.call("fetch", id="..")
        assert (bravo.state_dir / "workers/precious").exists() and answer.files == []
        await alpha.call("task_delete", me="operator", task_id="..")

    play(script)


def test_a_blob_that_nothing_names_is_given_to_nobody():
    async def script(sim, alpha, bravo):
        blob = await add(alpha, b"not sent yet")

        async def ask(node):
            async with node.streams.open(alpha.id, GetBlob(blob)) as stream:
                return await stream.receive()

        with pytest.raises(NotFound):
            await bravo.run(ask)

    play(script)


def test_a_file_that_was_deleted_by_hand_is_fetched_again():
    async def script(sim, alpha, bravo):
        blob = await add(alpha, b"text")
        artifacts = [Attachment("a", blob.size, blob.sha256).reference]
        sent = await alpha.call("send", from_="a", to="a@h1", body="", artifacts=artifacts)
        await asyncio.sleep(1)
        for path in [*bravo.state_dir.glob("blobs/*"), *bravo.state_dir.glob("attachments/*/*/*")]:
            path.unlink()
        (file,) = (await bravo.call("fetch", id=sent.msg_id)).files
        assert (bravo.state_dir / file.path).read_bytes() == b"text"

    play(script)
