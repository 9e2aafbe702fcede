"""Saving a download: verified, whole or not at all, and over nothing."""

import asyncio
import filecmp
import hashlib
import os
import tempfile
from itertools import count
from pathlib import Path

import aiohttp

from swb.protocol import attachments, progress
from swb.protocol.errors import Conflict, InvalidArgument
from swb.protocol.limits import MIB


async def save(response: aiohttp.ClientResponse, folder: Path, name: str) -> Path:
    """Nothing is written over. If another file has the name, this one gets a number."""
    name, digest = attachments.safe_name(name), hashlib.sha256()

    def write(piece: bytes) -> None:
        digest.update(piece)
        draft.write(piece)

    try:
        await asyncio.to_thread(folder.mkdir, parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=folder, prefix=".swb-") as drafts,
            Path(drafts, name).open("wb") as draft,
            progress.showing(f"saving {name}", draft.tell, response.content_length or 0),
        ):
            async for piece in response.content.iter_chunked(MIB):
                await asyncio.to_thread(write, piece)
            await asyncio.to_thread(draft.flush)
            if digest.hexdigest() != response.headers["Swb-Sha256"]:
                raise Conflict(
                    f"agentd's copy of {name} doesn't match its hash, so it was not saved. It was "
                    "changed on that host's disk. Ask for it to be sent again."
                )
            return await asyncio.to_thread(_give_name, Path(drafts, name), folder)
    except aiohttp.ClientError:
        raise
    except OSError as error:
        raise InvalidArgument(f"Can't save {name} in {folder}: {error.strerror}.") from None


def _give_name(draft: Path, folder: Path) -> Path:
    for number in count(1):
        path = folder / (attachments.numbered(draft.name, number) if number > 1 else draft.name)
        try:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            if not path.is_symlink() and filecmp.cmp(draft, path, shallow=False):
                return path
        else:
            return draft.replace(path)
    raise AssertionError
