"""`swb watch`: the event stream, a line for each change."""

import asyncio
from datetime import datetime
from typing import Any

import msgspec

from swb.api import present
from swb.api.verbs import Commands, JsonFlag, option
from swb.catalog import EVENTS
from swb.cli import calls
from swb.protocol.text import one_line
from swb.protocol.view import Line


def add(commands: Commands) -> None:
    @commands.add("watch", "swb watch --kind mail")
    def watch(
        kind: list[str] | None = option("Only kinds with this prefix."),
        after: int | None = option("Resume after this id.", min=0),
        as_json: JsonFlag = False,
    ) -> None:
        """Follow what happens in the mesh, live."""
        asyncio.run(_watch(tuple(kind or [""]), after, as_json=not calls.screen(as_json).columns))


async def _watch(kinds: tuple[str, ...], after: int | None, *, as_json: bool) -> None:
    from swb.client import Client

    async with Client() as client:
        async for change in client.events(after, me=calls.me()):
            if "id" not in change or not change["kind"].startswith(kinds):
                continue
            if as_json:
                print(present.as_json(change), flush=True)
            elif gist := _gist(change):
                at = datetime.fromisoformat(change["at"]).astimezone()
                text = f"{at:%H:%M:%S}  {change['host']}  {change['kind']}  {one_line(gist, 400)}"
                calls.say(Line(text, "" if change["kind"] == "mail.sent" else "dim"))


def _gist(change: dict[str, Any]) -> str:
    # After an upgrade under a running watch, agentd may know kinds that this process doesn't.
    kind = EVENTS.get(change["kind"])
    return msgspec.convert(change["event"], kind).gist() if kind else str(change["topic"])
