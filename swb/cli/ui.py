"""`swb ui`, which opens the dashboard."""

import os
from collections.abc import Iterable
from typing import Annotated
from urllib.parse import urlsplit

import typer

from swb.api.verbs import Commands, JsonFlag
from swb.cli import calls
from swb.dashboard import open_on_desktop
from swb.node import Answer, Block, Line
from swb.thin import connection


class Link(Answer):
    url: str
    minutes: int

    def view(self) -> Iterable[Block]:
        yield Line(self.url, "bold")
        yield Line(f"This link signs one browser in, within {self.minutes} minutes.", "dim")
        if "SSH_CONNECTION" in os.environ:
            place = urlsplit(self.url)
            forward = f"ssh -L {place.port}:{place.netloc} HOST"
            yield Line(f"To open it on the machine that you sit at: {forward}", "dim")


class SignedOut(Answer):
    signed_out: int

    def view(self) -> Iterable[Block]:
        yield f"Browsers signed out: {self.signed_out}."


def add(commands: Commands) -> None:
    @commands.add("ui", "swb ui --no-open")
    def ui(
        open_it: Annotated[
            bool, typer.Option("--open/--no-open", help="On a desktop, open it in your browser.")
        ] = True,
        sign_out: Annotated[
            bool, typer.Option("--sign-out", help="Sign every browser out instead.")
        ] = False,
        as_json: JsonFlag = False,
    ) -> None:
        """Open a live view of the whole mesh, with a one-time sign-in link."""
        if sign_out:
            calls.show(calls.post("/ui/sign-out-all", b"", SignedOut), as_json)
            return
        link = calls.post("/ui/link", b"", Link)
        if broker := connection.broker(os.environ):
            # agentd knows where it listens, and not how this client gets there.
            link.url = f"{broker[0]}/sign-in#{urlsplit(link.url).fragment}"
        calls.show(link, as_json)
        if open_it and not as_json:
            open_on_desktop(link.url)
