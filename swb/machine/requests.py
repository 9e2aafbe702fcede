"""One blocking request to agentd, from a command or a scratch host."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from msgspec import json

from swb.protocol.errors import DaemonFailed, error_from_json
from swb.thin.connection import Connection, NoDaemon


def ask(
    connect: Callable[[], Connection], method: str, path: str, body: object = None, kind: Any = Any
) -> Any:
    """Send `body` as JSON, and decode the answer as `kind`. Any failure is an `SwbError`."""
    try:
        with closing(connect()) as connection:
            status, answer = connection.request(method, path, json.encode(body) if body else b"")
    except NoDaemon as error:
        raise DaemonFailed(str(error)) from None
    return decoded(connection, status, answer, kind)


def decoded(connection: Connection, status: int, answer: bytes, kind: Any) -> Any:
    try:
        if status != 200:
            raise error_from_json(json.decode(answer))
        return json.decode(answer, type=kind)
    except (ValueError, KeyError, TypeError) as error:
        problem = f"What answers at {connection.where} is not this version's agentd ({error})."
        raise DaemonFailed(problem) from None
