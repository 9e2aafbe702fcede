"""`swb claims`, with the `--check` that a git pre-commit hook runs."""

import os
import subprocess
from pathlib import Path
from typing import Annotated

import typer

from swb.api.verbs import Commands, JsonFlag
from swb.cli import calls
from swb.features.claims.shapes import EXIT_CLAIMED, EXIT_EXCLUSIVE
from swb.protocol.errors import InvalidArgument


def add(commands: Commands) -> None:
    @commands.add("claims", "swb claims --check")
    def claims(
        paths: Annotated[
            list[Path] | None,
            typer.Argument(metavar="PATH", help="What --check checks.", show_default=False),
        ] = None,
        check: Annotated[
            bool,
            typer.Option(
                "--check",
                help="Look for other sessions' claims on the paths, or on the staged files. "
                f"Exit {EXIT_EXCLUSIVE} if one is exclusive, and {EXIT_CLAIMED} for any other.",
            ),
        ] = False,
        subject: Annotated[str | None, typer.Option(help="Only those that overlap this.")] = None,
        holder: Annotated[str | None, typer.Option(help="Only this session's.")] = None,
        finished: Annotated[
            bool, typer.Option("--all", help="Include those that finished in the last 7 days.")
        ] = False,
        limit: Annotated[int | None, typer.Option(help="At most this many.")] = None,
        cursor: Annotated[str | None, typer.Option(help="The last answer's next_cursor.")] = None,
        me: Annotated[str | None, typer.Option(help="Act as this session.")] = None,
        as_json: JsonFlag = False,
    ) -> None:
        """List who has claimed what, or check files against the claims."""
        if paths and not check:
            raise typer.BadParameter("Add --check, or filter with --subject.", param_hint="PATH")
        fields = {
            "files": [str(path) for path in paths or _staged_files()] if check else None,
            "subject": subject,
            "holder": holder,
            "all": finished,
            "limit": limit,
            "cursor": cursor,
        }
        given = {name: value for name, value in fields.items() if value is not None}
        listing = calls.call("claims", me=me or calls.me(), cwd=str(Path.cwd()), **given)
        # git runs its hooks on the user's terminal, and a clean commit should say nothing there.
        if listing.claims or not check or not calls.screen(as_json).columns:
            calls.show(listing, as_json)
        if check and listing.claims:
            exclusive = any(claim.exclusive for claim in listing.claims)
            raise typer.Exit(EXIT_EXCLUSIVE if exclusive else EXIT_CLAIMED)


def _staged_files() -> list[Path]:
    root = Path(_git("rev-parse", "--show-toplevel").removesuffix("\n"))
    # Without renames, a moved file is listed under both its names.
    names = _git("-C", str(root), "diff", "--cached", "--name-only", "--no-renames", "-z")
    return [root / name for name in names.split("\0") if name]


def _git(*arguments: str) -> str:
    remedy = "Run it in a git checkout, or name the paths to check."
    # This runs without approval and outside Codex's sandbox, so the repository may name no program.
    command = ["git", "-c", "core.fsmonitor=", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, check=False)
    except OSError as error:
        raise InvalidArgument(f"git can't be run: {error}. {remedy}") from None
    if done.returncode:
        raise InvalidArgument(f"git says: {os.fsdecode(done.stderr).strip()}. {remedy}")
    return done.stdout.decode(errors="replace")
