"""The document commands that read or write a file's exact text."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from swb.api.verbs import Commands, Invocation, JsonFlag
from swb.catalog import OPERATIONS
from swb.cli import calls
from swb.cli.files import STDIN, name_of, read_text
from swb.protocol.errors import Conflict, InvalidArgument, NotFound
from swb.protocol.framing import imitates_harness
from swb.protocol.text import without_controls

Name = Annotated[str, typer.Argument(metavar="NAME", help="name, or project:name.")]


def add(commands: Commands) -> None:
    operation = OPERATIONS["doc_put"]
    assert operation.verb
    verb = operation.verb

    @commands.add("doc put", verb.example, help=operation.help)
    def put(
        name: Name,
        file: Annotated[
            Path | None,
            typer.Argument(metavar="FILE", help="UTF-8 text. Standard input if not given."),
        ] = None,
        text: Annotated[str | None, typer.Option("--text", "-m", help="The text itself.")] = None,
        base: Annotated[
            list[str] | None,
            typer.Option(help="A version that this replaces. By default, what you last saw."),
        ] = None,
        me: Annotated[str | None, typer.Option(help="Act as this session.")] = None,
        as_json: JsonFlag = False,
    ) -> None:
        if file and text is not None:
            raise typer.BadParameter("Give FILE or --text, not both.")
        source = file or STDIN
        # As from a forgotten FILE in a script, or the redirect of a command that failed.
        if text is None and not (text := read_text(source)):
            raise InvalidArgument(f"{name_of(source)} is empty. To pin no text, give -m ''.")
        given = {"name": name, "text": text, "base": base or None, "me": me}
        fields = {field: value for field, value in given.items() if value is not None}
        calls.run_verb(Invocation(operation, verb, fields, as_json))

    @commands.add("doc cat", "swb doc cat plan > PLAN.md")
    def cat(
        name: Name,
        version: Annotated[str | None, typer.Option(help="An older one, such as 2.")] = None,
        exact: Annotated[
            bool, typer.Option("--exact", help="In an agent's shell, print a harness's tags too.")
        ] = False,
    ) -> None:
        """Print a document's text and nothing else."""
        where = {"me": calls.me(), "cwd": calls.caller().cwd or None}
        document = calls.call("doc_get", name=name, version=version, **where)
        if document.text is None:
            raise NotFound(f"Version {document.version} is a deletion. Choose an earlier one.")
        if document.conflict and not version:
            raise Conflict(f"{document.warning} `--version` prints one of them.")
        # The text may be on its way to a file, so it is refused and never altered.
        if not exact and imitates_harness(document.text) and not calls.is_person():
            raise Conflict(
                f"{document.doc} holds a tag that a harness could take for its own. Read it with "
                "`swb doc get`, or add --exact to save it to a file."
            )
        text = without_controls(document.text) if sys.stdout.isatty() else document.text
        sys.stdout.buffer.write(text.encode())
