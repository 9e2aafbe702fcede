"""The request and answer of the `run` operation."""

from typing import Annotated

from msgspec import Meta, field

from swb.features.sessions import Me
from swb.node import SELF_EVIDENT, Answer, Request, WaitSeconds, doc
from swb.protocol.ids import Name, PathText, Ulid
from swb.protocol.limits import WAIT_SECONDS


class Run(Request):
    me: Me
    on: Annotated[Name | None, doc("The host.")] = None
    command: Annotated[
        Annotated[str, Meta(min_length=1, max_length=100_000)] | None, doc("For `sh -c`.")
    ] = None
    get: Annotated[list[PathText], doc("Globs of files to bring back.")] = []
    run_id: Annotated[Ulid | None, doc("Alone: read more of a run that was not done.")] = None
    stop: Annotated[bool, doc("With run_id: end it."), SELF_EVIDENT] = False
    wait_seconds: Annotated[WaitSeconds, doc("How long to wait for its end."), SELF_EVIDENT] = (
        WAIT_SECONDS
    )
    cwd: Annotated[PathText, doc("A folder in a checkout. By default, the session's.")] = ""


class Ran(Answer):
    output: Annotated[str, doc("Output and errors since the last call. Of a long one, both ends.")]
    exit_code_: Annotated[int | None, doc("Absent while it runs.")] = field(
        name="exit_code", default=None
    )
    run_id: Annotated[str | None, doc("Present while it runs.")] = None
    files: Annotated[list[str], doc("The first 50 that were brought back.")] = []
    notes: Annotated[list[str], doc("From swb itself.")] = []
