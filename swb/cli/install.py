"""`swb install`, `uninstall`, `hook` and `channel`."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import typer
from msgspec import Struct

from swb import settings
from swb.api.verbs import Commands, JsonFlag
from swb.cli import calls
from swb.harnesses.install import Installer
from swb.harnesses.install.wiring import WIRINGS
from swb.node.operations import Answer
from swb.protocol.view import Block, Line
from swb.settings import Settings

Names = Annotated[
    list[str] | None,
    typer.Argument(metavar="[HARNESS]...", help=f"{', '.join(WIRINGS)}. Default: those found."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the diff and change nothing.")]


class Visited(Struct, omit_defaults=True):
    harness: str
    outcome: str
    changed: list[str] = []
    problems: list[str] = []
    still_to_do: str = ""
    diff: str = ""


class Report(Answer):
    harnesses: list[Visited]

    def view(self) -> Iterable[Block]:
        if not self.harnesses:
            yield f"Found no harness. Install one, or name it: {', '.join(WIRINGS)}."
        for each in self.harnesses:
            yield Line(f"{WIRINGS[each.harness].title}: {each.outcome}", "bold")
            for line in each.diff.splitlines():
                yield Line(line, {"+": "green", "-": "red"}.get(line[:1], "dim"))
            yield from (Line(f"  {path}", "dim") for path in each.changed if not each.diff)
            yield from (Line(f"  {problem}", "red") for problem in each.problems)
            if each.still_to_do:
                yield Line(f"  Still to do: {each.still_to_do}", "yellow")

    def exit_code(self) -> int:
        return 3 if any(each.problems for each in self.harnesses) else 0


def visit(
    chosen: Settings, names: Sequence[str], *, remove: bool = False, dry_run: bool = False
) -> Report:
    installer, report = Installer(chosen.state_dir), Report([])
    for wiring in installer.choose(names):
        changes, problems = installer.plan(wiring, remove=remove)
        visited = Visited(wiring.name, "", [], problems)
        for change in changes:
            try:
                if not dry_run:
                    installer.apply(change, remove=remove)
            except OSError as error:
                problems.append(f"{change.path} can't be written ({error}). Correct that.")
                break
            visited.changed.append(str(change.path))
        done = "unwired" if remove else "wired"
        if problems:
            visited.outcome = f"not {done}"
        elif not changes:
            visited.outcome = "nothing to remove" if remove else "wired already"
        else:
            visited.outcome = f"would be {done}" if dry_run else done
        if dry_run:
            visited.diff = "\n".join(change.diff() for change in changes)
        if not (remove or problems):
            visited.still_to_do = wiring.still_to_do
        report.harnesses.append(visited)
    return report


def wire(chosen: Settings) -> None:
    """Wire the harnesses on this machine, and say what was done.

    Moving one from another mesh would show its sessions to other people, so that takes `install`.
    """
    installer = Installer(chosen.state_dir)
    found = {wiring.name: installer.other_mesh(wiring) for wiring in installer.choose([])}
    free = [name for name, other in found.items() if not other]
    if free or not found:
        calls.say(*visit(chosen, free).view())
    for name, other in found.items():
        if other:
            move = f"To move it to this one, run `swb install {name}`."
            calls.say(f"{WIRINGS[name].title}: stays wired to the mesh in {other}. {move}")


def add(commands: Commands) -> None:
    @commands.add("install", "swb install claude codex --dry-run")
    def install(names: Names = None, dry_run: DryRun = False, as_json: JsonFlag = False) -> None:
        """Wire hooks, the MCP server and a skill into coding harnesses."""
        calls.show(visit(settings.load(), names or [], dry_run=dry_run), as_json)

    @commands.add("uninstall", "swb uninstall codex")
    def uninstall(names: Names = None, dry_run: DryRun = False, as_json: JsonFlag = False) -> None:
        """Take out of coding harnesses exactly what `install` put in."""
        calls.show(visit(settings.load(), names or [], remove=True, dry_run=dry_run), as_json)

    # The entry point runs these two without loading typer. They are here for their help.

    @commands.add("hook", "swb hook claude SessionStart < payload.json")
    def hook(harness: str, event: str) -> None:
        """Answer a harness's hook, whose payload is on standard input. Always exits 0."""

    @commands.add("channel", "swb channel claude")
    def channel(harness: Annotated[str, typer.Argument()] = "") -> None:
        """Serve one session's MCP tools on standard input and output."""
