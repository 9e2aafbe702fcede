"""The files that come with a job, and those that a command leaves for its result."""

import asyncio
from collections.abc import Iterable
from pathlib import Path

from swb.client.session import Session
from swb.protocol.attachments import MAX_FILES, File
from swb.protocol.errors import TooLarge, Unreachable
from swb.protocol.text import byte_size
from swb.workers.prompt import INPUT_BYTES, Input

# A job is given up if nothing of its files comes for twice this long.
PATIENCE_S = 60


async def fetch(session: Session, item_id: str, files: Iterable[File]) -> None:
    """Wait until they are at their paths."""
    for file in files:
        said = ""
        while not await asyncio.to_thread(Path(file.path).exists):
            try:
                await session.fetch(item_id, file.name, PATIENCE_S)
                break
            except Unreachable as error:
                if said == str(error):  # It says how much has come.
                    raise
                said = str(error)


def as_inputs(files: Iterable[File]) -> list[Input]:
    """A model may have no tools, so it is given the start of a text as well as its path."""
    inputs = []
    for file in files:
        with Path(file.path).open("rb") as opened:
            start = opened.read(INPUT_BYTES)
        place = f"{file.path} ({byte_size(file.size)})"
        text = "" if b"\0" in start else start.decode("utf-8-sig", "replace")
        inputs.append(Input(f"attached file {file.name}", f"{place}\n\n{text}".strip(), place))
    return inputs


async def upload_all(session: Session, folder: Path) -> list[str]:
    paths = await asyncio.to_thread(lambda: sorted(folder.glob("*")))
    if len(paths) > MAX_FILES:
        raise TooLarge(f"A result takes {MAX_FILES} files at most. Pack them with tar.")
    return [await session.client.upload(path, me=session.agent_id) for path in paths]
