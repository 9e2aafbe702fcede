"""The help of `swb run`. The thin client runs the command itself."""

import typer

from swb.api.verbs import Commands, option
from swb.thin import run as thin


def add(commands: Commands) -> None:
    @commands.add(
        "run",
        "swb run --on server --get 'dist/*' -- make test",
        context_settings={"allow_interspersed_args": False},
    )
    def run(
        command: list[str] = typer.Argument(help="The program and its arguments, with no shell."),
        on: str = typer.Option(help="A host that has run `swb allow`.", metavar="HOST"),
        get: list[str] | None = option("Files to bring back afterwards. Repeatable.", "GLOB"),
    ) -> None:
        """Run a command on another host, in a copy of this working tree.

        Its input, output and exit code pass through. 125 means that swb itself failed.
        """
        raise typer.Exit(thin.run(on, get or [], command))
