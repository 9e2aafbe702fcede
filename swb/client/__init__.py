"""An asyncio client for agentd's REST API. `swb.client.session` adds typed methods."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

import aiohttp
from msgspec import ValidationError, json

from swb.client import files
from swb.protocol import attachments, progress
from swb.protocol.errors import DaemonFailed, InvalidArgument, SwbError, error_from_json
from swb.protocol.limits import MIB
from swb.system.environment import state_dir
from swb.system.pieces import read_pieces
from swb.thin import connection, routing

T = TypeVar("T")


class Client:
    """Finds agentd as the CLI does, from its settings and the current folder.

    async with Client() as swb:
        sent = await swb.call("send", from_="operator", to="api", body="Tests are green.")
    """

    def __init__(self, environ: Mapping[str, str] = os.environ, *, autostart: bool = True) -> None:
        self._environ = environ
        self._autostart = autostart

    async def __aenter__(self) -> Self:
        try:
            mesh = await asyncio.to_thread(
                routing.choose, self._environ, will_start=self._autostart
            )
            self._environ = {**self._environ, **mesh}
            remote = connection.broker(self._environ)
            if self._autostart:
                (await asyncio.to_thread(connection.connect_or_start, self._environ)).close()
        except connection.NoDaemon as error:
            raise DaemonFailed(str(error)) from None
        path = connection.socket_path(state_dir(self._environ))
        self.url = remote[0] if remote else "http://localhost"
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0)
            if remote
            else aiohttp.UnixConnector(path, limit=0),
            headers={"Authorization": f"Bearer {remote[1]}"} if remote else {},
            # Long polls set their own limits.
            timeout=aiohttp.ClientTimeout(total=None),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.http.close()

    async def call(self, operation: str, /, **fields: Any) -> dict[str, Any]:
        """Run an operation; `from_` stands for `from`. A refusal raises its `SwbError`."""
        return await self.post(operation, fields, dict[str, Any])

    async def post(self, operation: str, fields: Mapping[str, Any], answer: type[T]) -> T:
        given = {name.removesuffix("_"): value for name, value in fields.items()}
        if paths := given.pop("attach", None):
            me = given.get("from") or given.get("me")
            uploaded = [await self.upload(path, me=me) for path in paths]
            given["artifacts"] = list(dict.fromkeys([*(given.get("artifacts") or ()), *uploaded]))
        async with self._request("POST", operation, data=json.encode(given)) as response:
            return json.decode(await response.read(), type=answer)

    async def upload(
        self, file: str | Path | BinaryIO, *, name: str | None = None, me: str | None = None
    ) -> str:
        """Gives a reference to put in `artifacts` within the hour. `attach=[...]` does both."""
        if isinstance(file, str) and attachments.parse(file):
            return file
        if isinstance(file, str | Path):
            try:
                opened = await asyncio.to_thread(_open, Path(file))
            except OSError as error:
                raise InvalidArgument(f"Can't read {file}: {error.strerror}.") from None
            with opened:
                return await self.upload(opened, name=name or Path(file).name, me=me)
        start = file.tell()
        size = file.seek(0, os.SEEK_END) - file.seek(start)
        query = {"name": os.fsencode(name or "file").decode(errors="replace")}
        pieces = read_pieces(file, size, asyncio.to_thread)
        options = {"data": pieces, "headers": {"Content-Length": str(size)}}
        with progress.showing(f"uploading {attachments.safe_name(query['name'])}", file.tell, size):
            async with self._request("PUT", "upload", params=query | _as(me), **options) as answer:
                return str((await answer.json())["artifacts"][0])

    async def download(
        self, item_id: str, name: str, folder: str | Path, *, me: str | None = None
    ) -> Path:
        """Save a verified copy of a message's or task's attachment. Nothing is written over."""
        query = {"id": item_id, "name": name} | _as(me)
        async with self._request("GET", "download", params=query, read_bufsize=MIB) as response:
            return await files.save(response, Path(folder), name)

    @asynccontextmanager
    async def _request(
        self, method: str, name: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self.http.request(method, f"{self.url}/v1/{name}", **options) as response:
                if response.status != 200:
                    raise error_from_json(json.decode(await response.read()))
                yield response
        except ValidationError as error:
            # Not DaemonFailed, which callers retry: the next answer would be just as unreadable.
            raise SwbError(
                f"Can't read agentd's answer to {name}: {error}. "
                "Check that it runs the same version of swb as this program."
            ) from None
        except (aiohttp.ClientError, ValueError) as error:
            raise _no_answer(error) from None

    async def events(
        self, after: int | None = None, *, me: str | None = None
    ) -> AsyncIterator[dict[str, Any]]:
        """Changes as they happen, from now or after an id. It resumes when agentd restarts.

        With `me`, only those that that session sees.
        """
        connected = False
        while True:
            query = {k: v for k, v in {"after": after, "me": me}.items() if v is not None}
            try:
                async with self.http.get(
                    f"{self.url}/v1/events", params=query, read_bufsize=8 * 1024 * 1024
                ) as response:
                    if response.status != 200:
                        raise error_from_json(await response.json())
                    connected = True
                    async for line in response.content:
                        if line.startswith(b"data:") and line.endswith(b"\n"):
                            change = json.decode(line[5:])
                            after = change.get("id", after)
                            yield change
                        elif line.startswith(b"id:") and after is None:
                            after = int(line[3:])
            except aiohttp.ClientError as error:
                if not connected:
                    raise _no_answer(error) from None
            await asyncio.sleep(0.25)


def _as(me: str | None) -> dict[str, str]:
    return {"me": me} if me else {}


def _open(path: Path) -> BinaryIO:
    if path.exists() and not path.is_file():
        raise InvalidArgument(f"{path} is not an ordinary file. Pack a folder with tar.")
    return path.open("rb")


def _no_answer(error: Exception) -> DaemonFailed:
    return DaemonFailed(f"agentd did not answer: {error}. Run `swb doctor`.")
