"""An asyncio client for agentd's REST API. `swb.client.session` adds typed methods."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self, TypeVar

import aiohttp
from msgspec import ValidationError, json

from swb.protocol.errors import DaemonFailed, SwbError, error_from_json
from swb.system.environment import state_dir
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
            mesh = await asyncio.to_thread(routing.choose, self._environ)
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
        body = json.encode({name.removesuffix("_"): value for name, value in fields.items()})
        try:
            async with self.http.post(f"{self.url}/v1/{operation}", data=body) as response:
                if response.status != 200:
                    raise error_from_json(json.decode(await response.read()))
                return json.decode(await response.read(), type=answer)
        except ValidationError as error:
            # Not DaemonFailed, which callers retry: the next answer would be just as unreadable.
            raise SwbError(
                f"Can't read agentd's answer to {operation}: {error}. "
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


def _no_answer(error: Exception) -> DaemonFailed:
    return DaemonFailed(f"agentd did not answer: {error}. Run `swb doctor`.")
