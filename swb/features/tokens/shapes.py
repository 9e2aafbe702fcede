"""The requests and answers of the token operations."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from swb.features.sessions.shapes import State
from swb.node import Answer, Block, Line, Request, Table, doc
from swb.protocol.ids import Name

WholePath = Annotated[str, Meta(pattern="^/", max_length=4096)]


class CreateToken(Request):
    name: Annotated[Name, doc("The name of the session that it acts as.")]
    cwd: Annotated[WholePath | None, doc("A folder here that gives it its project.")] = None
    mounted_at: Annotated[
        WholePath | None, doc("The whole path at which its container has that checkout.")
    ] = None


class CreatedToken(Answer):
    name: str
    host: str
    project: str | None
    token: str
    mesh: Annotated[str | None, doc("The mesh's name, on a machine that is in several.")] = None

    @property
    def summary(self) -> str:
        place = f"in the project {self.project}" if self.project else "in no project"
        mesh = f" in the mesh {self.mesh}" if self.mesh else ""
        return f"The token acts as {self.name}@{self.host}{mesh}, {place}."

    def view(self) -> Iterable[Block]:
        yield Line(self.token, "bold")
        yield f"{self.summary} It is shown only now."
        yield Line("Where the agent runs, set SWB_TOKEN to it, and SWB_BROKER_URL.", "dim")


class ListTokens(Request):
    pass


class TokenRow(Struct):
    name: str
    project: str | None
    mounted_at: str | None
    created_at: datetime
    state: State  # Of its session.
    last_seen: datetime | None  # Since agentd started.


class TokenList(Answer):
    tokens: list[TokenRow]

    def view(self) -> Iterable[Block]:
        yield Table(
            ["session", "project", "mounted at", "state", "created", "seen"],
            [
                (t.name, t.project, t.mounted_at, t.state, t.created_at, t.last_seen)
                for t in self.tokens
            ],
            "No tokens. Make one with `swb token create NAME`.",
        )


class RevokeToken(Request):
    name: Annotated[Name, doc("The name of its session.")]


class RevokedToken(Answer):
    name: str

    def view(self) -> Iterable[Block]:
        yield f"Revoked the token of {self.name}, and ended that session."
