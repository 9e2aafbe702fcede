"""Keeps a session to itself. Every call that is known to come from one passes through here.

The channel, the command line and an agent's token know their session. An operation then runs with
that session as `me`, and shows it what its `Viewer` sees. `for_tokens.py` limits a token further.
"""

from typing import Any

from msgspec.structs import replace

from swb.features.sessions import Mailbox, Sessions
from swb.node import Node, Request
from swb.node.operations import Operation
from swb.protocol.errors import Forbidden

# An operation with no `me` can't tell who asks, so it is the operator's unless it is listed here.
# These give no mail, post, document or task.
FOR_ANY_CALLER = frozenset({
    "register", "whoami", "diagnose", "hosts", "team_list", "storage", "storage_acknowledge",
    "invite", "join", "host_remove", "host_leave", "task_resume",
})  # fmt: skip


def with_caller(op: Operation, fields: dict[str, Any], session: Mailbox | None) -> dict[str, Any]:
    """A session that is known need not name itself."""
    return {op.caller_field: session.agent_id, **fields} if session and op.caller_field else fields


def as_session(node: Node, op: Operation, request: Request, session: Mailbox) -> Request:
    """The request as `session` may make it."""
    if session.is_operator or op.name in FOR_ANY_CALLER:
        return request
    sessions = node.feature(Sessions)
    if op.caller_field is None:
        if "caller" in op.fields:  # It works out for itself who is asking.
            return request
        raise Forbidden(
            f"`{op.name}` is for the operator, and you are {sessions.directory.label(session)}. "
            "Ask your user to run it in a shell of their own."
        )
    field = op.fields[op.caller_field].name
    changes = {"reader": session.agent_id} if "reader" in op.fields else {}
    if (named := getattr(request, field)) is None:
        changes[field] = session.agent_id
    elif named != session.agent_id:
        _check_same(sessions, session, sessions.directory.own(named))
    return replace(request, **changes)


def _check_same(sessions: Sessions, session: Mailbox, named: Mailbox) -> None:
    if named.id != session.id and not _are_one_script(sessions, session, named):
        label = sessions.directory.label
        raise Forbidden(
            f"You are {label(session)}, and can't act or read as {label(named)}. "
            "Leave out `me` and `from`. To learn what another session knows, write to it."
        )


def _are_one_script(sessions: Sessions, one: Mailbox, other: Mailbox) -> bool:
    """A script may register several sessions under its own pid, and then be any of them."""
    presences = map(sessions.liveness.presence, (one, other))
    has_hooks = any(presence and presence.activity for presence in presences)
    is_one_process = one.process and (one.pid, one.process) == (other.pid, other.process)
    return bool(is_one_process) and not has_hooks
