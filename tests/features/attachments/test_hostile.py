"""What a member could log or ask for, and what a reader could do to its files."""

import asyncio
from pathlib import Path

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


async def send(alpha, bravo):
    """Gives the message, and its file's path on bravo."""
    blob = await add(alpha, b"text")
    artifacts = [Attachment("a", blob.size, blob.sha256).reference]
    sent = await alpha.call("send", from_="a", to="a@h1", body="", artifacts=artifacts)
    return sent, Path((await bravo.call("fetch", id=sent.msg_id)).files[0].path)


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


@pytest.mark.parametrize("harm", ["delete", "append"])
def test_a_file_that_was_changed_by_hand_is_fetched_again(harm):
    async def script(sim, alpha, bravo):
        sent, path = await send(alpha, bravo)
        for each in [*bravo.state_dir.glob("blobs/*"), path]:
            each.chmod(0o600)
            each.unlink() if harm == "delete" else each.write_bytes(b"text and more")
        await bravo.call("fetch", id=sent.msg_id)
        assert path.read_bytes() == b"text"

    play(script)


def test_what_is_unpacked_beside_a_file_stays_for_as_long_as_the_file():
    async def script(sim, alpha, bravo):
        sent, path = await send(alpha, bravo)
        (path.parent / "unpacked").mkdir()
        await bravo.call("fetch", id=sent.msg_id)
        assert (path.parent / "unpacked").exists()
        await alpha.call("redact", me="a", id=sent.msg_id)
        assert list(bravo.state_dir.glob("attachments/*")) == []

    play(script)
