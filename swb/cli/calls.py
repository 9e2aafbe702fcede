"""How commands call agentd and print what it says."""

import os
import shutil
import sys
from contextlib import suppress
from typing import Any, TypeVar

import typer
from msgspec import json

from swb.api import render
from swb.api.verbs import Invocation
from swb.catalog import OPERATIONS
from swb.features.sessions import OPERATOR
from swb.node import Answer, Block
from swb.protocol.caller import Caller, ThinRequest
from swb.protocol.errors import DaemonFailed, SwbError, error_from_json
from swb.thin import connection
from swb.thin.connection import MAX_STDIN_BYTES

A = TypeVar("A", bound=Answer)


def call(name: str, /, **fields: Any) -> Any:
    """Run an operation, starting agentd if need be, and give its typed answer."""
    op = OPERATIONS[name]
    return post(f"/v1/{name}", json.encode(op.from_fields(fields)), op.answer)


def post(path: str, body: bytes, kind: type[A]) -> A:
    try:
        daemon = connection.connect_or_start(os.environ)
        status, answer = daemon.request("POST", path, body)
        daemon.close()
        if status != 200:
            raise error_from_json(json.decode(answer))
        return json.decode(answer, type=kind)
    except connection.NoDaemon as error:
        raise DaemonFailed(str(error)) from None
    except ValueError as error:
        raise DaemonFailed(f"agentd's answer can't be read: {error}. Run `swb doctor`.") from None


def caller() -> Caller:
    return ThinRequest.parse(connection.describe([], os.environ, None)).caller


def me() -> str:
    """The agent id of the session that this shell belongs to."""
    return str(call("whoami", caller=caller()).agent_id)


def is_person() -> bool:
    """False in an agent's shell, and when agentd can't say. Asking never starts agentd."""
    with suppress(connection.NoDaemon, SwbError):
        connection.Connection(os.environ).close()
        return me().startswith(f"{OPERATOR}:")
    return False


def screen(as_json: bool = False) -> render.Screen:
    if as_json or not sys.stdout.isatty():
        return render.Screen(0)
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return render.Screen(shutil.get_terminal_size().columns, colour=not plain)


def say(*blocks: Block) -> None:
    """Print text for a person, with no colour if it is piped."""
    target = screen() if sys.stdout.isatty() else render.Screen(200, colour=False)
    emit(render.Outcome(0, render.draw(blocks, target)))


def emit(outcome: render.Outcome) -> int:
    if outcome.depends_on_reader and not is_person():
        outcome = outcome.for_model()
    sys.stdout.flush()
    sys.stdout.buffer.write(outcome.stdout.encode(errors="replace"))
    sys.stdout.flush()
    sys.stderr.buffer.write(outcome.stderr.encode(errors="replace"))
    return outcome.exit_code


def show(answer: Answer, as_json: bool = False) -> None:
    """Print an answer, and exit with its code if that isn't 0."""
    if code := emit(render.answered(answer, screen(as_json))):
        raise typer.Exit(code)


def run_verb(invocation: Invocation) -> None:
    if invocation.needs_stdin:
        invocation.give_stdin(sys.stdin.buffer.read(MAX_STDIN_BYTES + 1))
    fields = invocation.completed(caller(), me() if invocation.needs_identity else None)
    show(call(invocation.operation.name, **fields), invocation.json)
