"""`swb watch`: the event stream, a line for each change."""

import asyncio
from datetime import datetime
from typing import Annotated, Any

import typer

from swb.api import present
from swb.api.verbs import Commands, JsonFlag
from swb.cli import calls
from swb.features.mail import Step
from swb.protocol.text import one_line
from swb.protocol.view import Line


def add(commands: Commands) -> None:
    @commands.add("watch", "swb watch --kind mail")
    def watch(
        kind: Annotated[list[str] | None, typer.Option(help="Only kinds that start so.")] = None,
        after: Annotated[int | None, typer.Option(min=0, help="Resume after this id.")] = None,
        as_json: JsonFlag = False,
    ) -> None:
        """Follow what happens in the mesh, live."""
        asyncio.run(_watch(tuple(kind or [""]), after, as_json=not calls.screen(as_json).columns))


async def _watch(kinds: tuple[str, ...], after: int | None, *, as_json: bool) -> None:
    from swb.client import Client

    async with Client() as client:
        async for change in client.events(after):
            if "id" not in change or not change["kind"].startswith(kinds):
                continue
            if as_json:
                print(present.as_json(change), flush=True)
            elif change["kind"] != "arrival.noted":
                at = datetime.fromisoformat(change["at"]).astimezone()
                text = f"{at:%H:%M:%S}  {change['host']}  {change['kind']}  {_gist(change)}"
                calls.say(Line(text, "" if change["kind"] == "mail.sent" else "dim"))


def _gist(change: dict[str, Any]) -> str:
    match change["event"]:
        case {"envelope": message, **rest}:
            to = message.get("room") or rest.get("to_name") or message["to"]
            return f"{message['from']} → {to}: {one_line(message['body'], 120)}"
        case {"mailbox": {"name": name, "agent_id": agent_id, **rest}}:
            return one_line(f"{name} ({agent_id}) {rest.get('ended') or rest.get('summary', '')}")
        case {"message": message, "step": step}:
            return f"{message.split(':')[1]} {Step(step).name.lower()}"
        case {"profile": profile}:
            return str(profile["name"])
    return one_line(change["topic"])
