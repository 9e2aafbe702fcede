"""The flags of `swb ask`. `ask_terminal` does the rest, and is imported only when it is needed."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from swb.api.verbs import Commands, JsonFlag
from swb.planner.shapes import Limits


class ModeChoice(StrEnum):
    auto = "auto"
    direct = "direct"
    plan = "plan"


def _limit(name: str, help_text: str, metavar: str = "N") -> Any:
    default = getattr(Limits(), name)
    return typer.Option(
        help=help_text, metavar=metavar, show_default=bool(default) and str(default)
    )


def _prompt(role: str) -> Any:
    return typer.Option(help=f"Replace the {role}'s prompt with this file's text.", metavar="FILE")


def add(commands: Commands) -> None:
    @commands.add("ask", "swb ask --simulate 'Compare three ways to store sessions'")
    def ask(
        goal: Annotated[str | None, typer.Argument(help="Or - for standard input.")] = None,
        mode: Annotated[
            ModeChoice | None,
            typer.Option(help="One worker, or a plan.", show_default="auto", case_sensitive=False),
        ] = None,
        worker: Annotated[
            list[str] | None,
            typer.Option(help="Start this model here, and use no other worker.", metavar="MODEL"),
        ] = None,
        simulate: Annotated[
            bool,
            typer.Option("--simulate", help="Use a stand-in for the models: no keys, no cost."),
        ] = False,
        review: Annotated[
            bool, typer.Option("--review", help="Check each answer, and send it back at most once.")
        ] = False,
        output: Annotated[
            list[Path] | None,
            typer.Option("--output", "-o", help="Write a .md, .pdf or .pptx file.", metavar="FILE"),
        ] = None,
        on: Annotated[
            str | None, typer.Option(help="Let this host's planner run it.", metavar="HOST")
        ] = None,
        detach: Annotated[
            bool, typer.Option("--detach", help="With --on: print the run's id, and don't wait.")
        ] = False,
        resume: Annotated[
            str | None, typer.Option(help="Go on with a run, or fetch its answer.", metavar="ID")
        ] = None,
        max_cost: Annotated[float | None, _limit("max_cost", "In US dollars.", "USD")] = None,
        max_tokens: Annotated[int | None, _limit("max_tokens", "Input and output.")] = None,
        max_tasks: Annotated[int | None, _limit("max_tasks", "Steps in the plan.")] = None,
        max_depth: Annotated[int | None, _limit("max_depth", "Levels in its tree.")] = None,
        max_turns: Annotated[int | None, _limit("max_turns", "Calls to the planner.")] = None,
        max_output_tokens: Annotated[
            int | None, _limit("max_output_tokens", "Each call's.")
        ] = None,
        parallel: Annotated[int | None, _limit("parallel", "Calls at once.")] = None,
        stall_seconds: Annotated[
            float | None, _limit("stall_seconds", "Stop if no worker works for this long.")
        ] = None,
        price: Annotated[
            list[str] | None,
            typer.Option(help="Dollars for a million tokens.", metavar="MODEL=INPUT,OUTPUT"),
        ] = None,
        planner_prompt: Annotated[Path | None, _prompt("planner")] = None,
        worker_prompt: Annotated[Path | None, _prompt("worker")] = None,
        reviewer_prompt: Annotated[Path | None, _prompt("reviewer")] = None,
        as_json: JsonFlag = False,
    ) -> None:
        """Get a finished answer from the mesh's workers, planned if the goal calls for it."""
        flags = dict(locals())
        from swb.cli import ask_terminal

        limits = {name: flags[name] for name in Limits.__struct_fields__ if flags[name] is not None}
        files = {"planner": planner_prompt, "worker": worker_prompt, "reviewer": reviewer_prompt}
        prompts = {role: ask_terminal.read(path) for role, path in files.items() if path}
        chosen = {name: flags[name] for name in ("mode", "review", "simulate", "on")}
        chosen |= {"workers": worker, "prices": ask_terminal.prices(price or [])}
        chosen |= {"limits": limits, "prompts": prompts}
        changes = {name: value for name, value in chosen.items() if value}
        if (goal is None) == (resume is None):
            raise typer.BadParameter("give a GOAL, in quotes, or --resume ID")
        if goal == "-":
            goal = ask_terminal.read(None)
        raise typer.Exit(ask_terminal.run(goal, resume, changes, output or [], detach, as_json))
