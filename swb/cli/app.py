"""Puts the command line together."""

import sys

import typer

from swb.catalog import OPERATIONS
from swb.cli import (
    ask,
    backup,
    calls,
    claims,
    doctor,
    documents,
    install,
    serve,
    service,
    showcase,
    tasks,
    ui,
    watch,
    worker,
)
from swb.protocol.errors import SwbError
from swb.verbs import render
from swb.verbs.tree import Commands

# Each has an `add(commands)` for what is more than one operation.
MODULES = [
    showcase,
    service,
    serve,
    install,
    doctor,
    backup,
    watch,
    ui,
    claims,
    documents,
    tasks,
    worker,
    ask,
]


def build() -> typer.Typer:
    commands = Commands(
        typer.Typer(
            name="swb",
            help="A peer-to-peer switchboard for coding agents.",
            epilog="Example: swb demo",
            no_args_is_help=True,
            rich_markup_mode=None,
            pretty_exceptions_enable=False,
        )
    )
    commands.add_verbs(OPERATIONS.values(), calls.run_verb)
    for module in MODULES:
        module.add(commands)
    return commands.build()


def run() -> int:
    try:
        build()(prog_name="swb")
    except SwbError as error:
        return calls.emit(render.failed(error, calls.screen("--json" in sys.argv)))
    return 0
