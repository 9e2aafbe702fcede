"""`swb install`, `uninstall`, `hook` and `channel`."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import typer
from msgspec import Struct

from swb import harnesses
from swb.api.verbs import Commands, JsonFlag
from swb.catalog import load_settings
from swb.cli import calls
from swb.harnesses.install.installer import Installer
from swb.node import Answer, Block, Line
from swb.settings import Settings
from swb.system.environment import harness_names

_NAMES_HELP = f"{', '.join(harness_names())}. Default: those found."
Names = Annotated[list[str] | None, typer.Argument(metavar="[HARNESS]...", help=_NAMES_HELP)]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the diff and change nothing.")]


class HarnessReport(Struct, omit_defaults=True):
    harness: str
    outcome: str
    changed: list[str] = []
    problems: list[str] = []
    still_to_do: str = ""
    diff: str = ""


class Report(Answer):
    harnesses: list[HarnessReport]

    def view(self) -> Iterable[Block]:
        if not self.harnesses:
            yield f"Found no harness. Install one, or name it: {', '.join(harness_names())}."
        for each in self.harnesses:
            yield Line(f"{harnesses.named(each.harness).title}: {each.outcome}", "bold")
            for line in each.diff.splitlines():
                yield Line(line, {"+": "green", "-": "red"}.get(line[:1], "dim"))
            yield from (Line(f"  {path}", "dim") for path in each.changed if not each.diff)
            yield from (Line(f"  {problem}", "red") for problem in each.problems)
            if each.still_to_do:
                yield Line(f"  Still to do: {each.still_to_do}", "yellow")

    def exit_code(self) -> int:
        return 3 if any(each.problems for each in self.harnesses) else 0


def apply(
    chosen: Settings, names: Sequence[str], *, remove: bool = False, dry_run: bool = False
) -> Report:
    installer, report = Installer(chosen.state_dir), Report([])
    for harness in installer.choose(names):
        changes, problems = installer.plan(harness, remove=remove)
        entry = HarnessReport(harness.name, "", [], problems)
        for change in changes:
            try:
                if not dry_run:
                    installer.apply(change, remove=remove)
            except OSError as error:
                problems.append(f"{change.path} can't be written ({error}). Correct that.")
                break
            entry.changed.append(str(change.path))
        done = "unwired" if remove else "wired"
        if problems:
            entry.outcome = f"not {done}"
        elif not changes:
            entry.outcome = "nothing to remove" if remove else "wired already"
        else:
            entry.outcome = f"would be {done}" if dry_run else done
        if dry_run:
            entry.diff = "\n".join(change.diff() for change in changes)
        if not (remove or problems):
            entry.still_to_do = harness.still_to_do
        report.harnesses.append(entry)
    return report


def wire(chosen: Settings) -> None:
    """Wire the harnesses on this machine, and say what was done.

    One that is wired to another mesh is left there: moving it would show its sessions to other
    people, so only `swb install` does that.
    """
    installer = Installer(chosen.state_dir)
    found = {harness.name: installer.other_mesh(harness) for harness in installer.choose([])}
    free = [name for name, other in found.items() if not other]
    if free or not found:
        calls.say(*apply(chosen, free).view())
    for name, other in found.items():
        if other:
            move = f"To move it to this one, run `swb install {name}`."
            calls.say(f"{harnesses.named(name).title}: stays wired to the mesh in {other}. {move}")


def add(commands: Commands) -> None:
    @commands.add("install", "swb install claude codex --dry-run")
    def install(names: Names = None, dry_run: DryRun = False, as_json: JsonFlag = False) -> None:
        """Wire hooks, the MCP server and a skill into coding harnesses."""
        calls.show(apply(load_settings(), names or [], dry_run=dry_run), as_json)

    @commands.add("uninstall", "swb uninstall codex")
    def uninstall(names: Names = None, dry_run: DryRun = False, as_json: JsonFlag = False) -> None:
        """Take out of coding harnesses exactly what `install` put in."""
        calls.show(apply(load_settings(), names or [], remove=True, dry_run=dry_run), as_json)

    # The entry point runs these two without loading typer. They are here for their help.

    @commands.add("hook", "swb hook claude SessionStart < payload.json")
    def hook(harness: str, event: str) -> None:
        """Answer a harness's hook, whose payload is on standard input. Always exits 0."""

    @commands.add("channel", "swb channel claude")
    def channel(harness: str = typer.Argument("")) -> None:
        """Serve one session's MCP tools on standard input and output."""
