"""Picks the mesh for a hook, a channel or a command, on a machine that is in several.

A session belongs to the mesh of the folder that it started in. It may have changed folder since,
so each agentd is asked whether the caller is a session of its own. None of them logs the question.
"""

import posix

from swb.system.environment import SESSION_VARIABLES, harness_prefixes, state_dir
from swb.system.meshes import Meshes
from swb.thin.connection import Connection, NoDaemon, NotRunning, broker, connect_or_start, describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

ANSWER_S = 1
# What an agentd says of a caller: it is a session of this mesh, a session that started somewhere
# unknown, or something that goes by its folder, such as a person or a session that is starting.
OURS, UNKNOWN, BY_FOLDER = "ours", "unknown", "by-folder"
_SLOW, _DOWN, _NEVER_RAN = "slow", "down", "never-ran"


def choose(
    environ: "Mapping[str, str]",
    args: "list[str] | None" = None,
    payload: "bytes | None" = None,
    *,
    will_start: bool = False,
) -> "dict[str, str]":
    """The variable that selects the mesh, or nothing if `environ` leaves no choice.

    `args` are a hook's or a channel's. `will_start` says that the caller starts a missing agentd.
    """
    is_chosen = any(environ.get(name, "").strip() for name in ("SWB_STATE_DIR", "SWB_MESH"))
    try:
        if is_chosen or not (meshes := Meshes(environ)).are_several or broker(environ):
            return {}
        chosen = meshes.of(folder := posix.getcwd())
    except OSError as error:
        raise NoDaemon(f"Can't tell which mesh to use: {error}. Name one with --mesh.") from None
    marks = (*SESSION_VARIABLES, *harness_prefixes())
    if args is None and not any(name.startswith(marks) for name in environ):
        return {"SWB_MESH": chosen}
    question, verdicts = describe(args or [], environ, payload), {}
    for name in dict.fromkeys([chosen, *meshes.names]):
        verdicts[name], reported = _ask({**environ, "SWB_MESH": name}, question)
        if verdicts[name] == OURS:
            return {"SWB_MESH": name}
        if reported and reported != folder:  # Some harnesses run hooks in a folder of their own.
            import os.path

            chosen = meshes.of(os.path.realpath(folder := reported))
    silent = [name for name in verdicts if verdicts[name] in (_SLOW, _DOWN) and name != chosen]
    if silent and will_start and verdicts[chosen] in (_SLOW, _DOWN, _NEVER_RAN):
        # Only an agentd can tell a person, who goes by folder, from another mesh's session.
        connect_or_start({**environ, "SWB_MESH": chosen}).close()
        return choose(environ, args, payload)
    if silent and verdicts[chosen] in (UNKNOWN, _SLOW):
        raise NoDaemon(
            f"This session may belong to the mesh {silent[0]}, whose agentd doesn't answer. "
            f"Run `swb --mesh {silent[0]} up`."
        )
    return {"SWB_MESH": chosen}


def _ask(environ: "Mapping[str, str]", question: bytes) -> "tuple[str, str]":
    """One mesh's verdict, and the folder that a hook's payload names."""
    try:
        connection = Connection(environ, ANSWER_S)
        try:
            status, answer = connection.request("POST", "/thin/recognize", question)
        finally:
            connection.close()
    except NotRunning:
        has_run = posix.access(f"{state_dir(environ)}/key", posix.F_OK)
        return _DOWN if has_run else _NEVER_RAN, ""
    except NoDaemon:
        return _SLOW, ""
    if status != 200:
        return _SLOW, ""
    verdict, _, folder = answer.decode().partition("\0")
    return verdict, folder
