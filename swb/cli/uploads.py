"""Running an operation that carries files, with its progress on the terminal."""

import asyncio
import os
from contextlib import closing
from pathlib import Path, PurePath
from typing import Any

from msgspec import json
from msgspec.structs import replace

from swb.api.files import MustUpload
from swb.client import Client
from swb.features.attachments import Bounds, open_file, shapes
from swb.machine import requests
from swb.node.operations import Operation
from swb.protocol import attachments, progress
from swb.protocol.errors import DaemonFailed
from swb.repos.git import GitFailed
from swb.repos.ignoring import top_folder
from swb.system.environment import state_dir
from swb.thin import connection


def call(op: Operation, fields: dict[str, Any]) -> Any:
    """agentd reads the files if it can. In a container, this process reads and uploads them."""
    body = connection.describe([op.name], os.environ, json.encode(op.from_fields(fields)))
    try:
        with closing(connection.connect_or_start(os.environ)) as agentd:
            status, answer = agentd.request("POST", "/thin/files", body)
    except connection.NoDaemon as error:
        raise DaemonFailed(str(error)) from None
    if status != 303:
        return requests.decoded(agentd, status, answer, op.answer)
    bounds = _own_bounds() if json.decode(answer, type=MustUpload).is_session else None
    uploading = upload(fields["attach"], bounds, fields[op.caller_field or ""])
    return call(op, fields | {"attach": asyncio.run(uploading)})


def _own_bounds() -> Bounds:
    """agentd can't see where the session started, so its checkout is the one that this is in."""
    try:
        return Bounds(top_folder(Path.cwd()), state_dir(os.environ))
    except GitFailed:
        return Bounds(None, state_dir(os.environ))


def _client() -> Client:
    progress.listener.set(lambda line: connection.show_progress(line.encode()))
    return Client()


async def upload(paths: list[str], bounds: Bounds | None, me: str) -> list[str]:
    references, cwd = [], str(Path.cwd())
    async with _client() as swb:
        for path in paths:
            if attachments.parse(path):
                references.append(path)
                continue
            with open_file(path, cwd, bounds) as file:
                references.append(await swb.upload(file, name=PurePath(path).name, me=me))
    return references


async def save(fetched: shapes.Fetched, folder: Path, me: str) -> shapes.Fetched:
    async with _client() as swb:
        paths = [await swb.download(fetched.id, f.name, folder, me=me) for f in fetched.files]
    files = [replace(f, path=str(path)) for f, path in zip(fetched.files, paths, strict=True)]
    return shapes.Fetched(fetched.id, files)
