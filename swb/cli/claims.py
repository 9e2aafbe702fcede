"""`swb claims`, with the `--check` that a git pre-commit hook runs."""

from pathlib import Path

import typer

from swb.api.verbs import Commands, Invocation, argument, flag
from swb.catalog import OPERATIONS
from swb.cli import calls
from swb.features.claims.shapes import EXIT_CLAIMED, EXIT_EXCLUSIVE
from swb.protocol.errors import InvalidArgument
from swb.repos import git


def add(commands: Commands) -> None:
    @commands.extend(OPERATIONS["claims"], sample="--check")
    def claims(
        invocation: Invocation,
        paths: list[Path] | None = argument("What --check checks.", "PATH"),
        check: bool = flag(
            "--check",
            "Look for other sessions' claims on the paths, or on the staged files. "
            f"Exit {EXIT_EXCLUSIVE} if one is exclusive, and {EXIT_CLAIMED} for any other.",
        ),
    ) -> None:
        """List who has claimed what, or check files against the claims."""
        if paths and not check:
            raise typer.BadParameter("Add --check, or filter with --subject.", param_hint="PATH")
        if check:
            invocation.fields["files"] = [str(path) for path in paths or _staged_files()]
        listing = calls.perform(invocation)
        # git runs its hooks on the user's terminal, and a clean commit should say nothing there.
        if listing.claims or not check or not calls.screen(invocation.json).columns:
            calls.show(listing, invocation.json)
        if check and listing.claims:
            exclusive = any(claim.exclusive for claim in listing.claims)
            raise typer.Exit(EXIT_EXCLUSIVE if exclusive else EXIT_CLAIMED)


def _staged_files() -> list[Path]:
    try:
        return git.staged_files(Path())
    except InvalidArgument as error:
        raise InvalidArgument(f"{error} Run it in a git checkout, or name the paths.") from None
