"""The request and answer of `fetch`, and the field by which other requests attach files."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from msgspec import Meta

from swb.features.sessions.projects import Reader
from swb.node import SELF_EVIDENT, Answer, Block, Line, Request, doc
from swb.protocol.attachments import MAX_FILES, File

Attach = Annotated[
    list[Annotated[str, Meta(min_length=1, max_length=4096)]],
    Meta(max_length=MAX_FILES),
    doc("Files to send with it."),
]


def is_about_files(operation: str, fields: Mapping[str, Any]) -> bool:
    """Whether a call needs more of its interface than to pass the request on."""
    return operation == "fetch" or bool(fields.get("attach"))


class Fetch(Request):
    id: Annotated[str, Meta(max_length=64), doc("A message's or task's id."), SELF_EVIDENT]
    name: Annotated[Annotated[str, Meta(max_length=255)] | None, doc("Only this file.")] = None
    wait_seconds: Annotated[
        float, Meta(ge=0, le=86_400), doc("Give up if no bytes come for this long.")
    ] = 10
    me: Reader = None


class Fetched(Answer):
    id: str
    files: list[File]

    def view(self) -> Iterable[Block]:
        yield from (str(file) for file in self.files)
        if not self.files:
            yield Line(f"{self.id} has no attachments.", "dim")


class Uploaded(Answer):
    artifacts: list[str]

    def view(self) -> Iterable[Block]:
        yield from self.artifacts
        yield Line("Within an hour, pass each to --attach in place of its path.", "dim")
