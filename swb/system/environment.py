"""What swb reads from the environment. The thin client uses this, so keep its imports cheap."""

import posix

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# Prefixes of swb's own variables that say which session a process belongs to. A harness's are in
# its module, and `swb.harnesses.without_session` drops both.
SESSION_VARIABLES = ("SWB_AGENT_ID", "SWB_HARNESS", "SWB_SESSION_", "SWB_PROC_START", "SWB_TASK_ID")
_SECRET_WORDS = ("_KEY", "_TOKEN", "_SECRET", "_PASSWORD")
DEFAULT_MESH = "default"


def harness_names() -> "list[str]":
    """From the names of their modules, which the thin client has no time to import."""
    files = posix.listdir(__file__.rsplit("/", 2)[0] + "/harnesses")
    return sorted(file[:-3] for file in files if file.endswith(".py") and file[:-3].isalpha())


def harness_prefixes() -> "list[str]":
    """How the variables of each harness begin."""
    return [f"{name.upper()}_" for name in harness_names()]


def for_agentd(environ: "Mapping[str, str]") -> "list[str]":
    """The variables from which agentd works out a caller's session. None of them is a secret."""
    prefixes = ("SWB_", *harness_prefixes())
    names = [name for name in environ if name.startswith(prefixes)]
    return [name for name in names if not any(word in name for word in _SECRET_WORDS)]


def state_dir(environ: "Mapping[str, str]") -> str:
    if named := environ.get("SWB_STATE_DIR", "").strip():
        return _expanded(named, environ)
    return mesh_state_dir(environ, environ.get("SWB_MESH", "").strip().lower() or DEFAULT_MESH)


def mesh_state_dir(environ: "Mapping[str, str]", mesh: str) -> str:
    # Where machines share a home, all but the first have a folder of their own beside the usual.
    usual = usual_state_dir(environ)
    own = f"{usual}@{machine_name()}"
    default = own if posix.access(own, posix.F_OK) else usual
    return default if mesh == DEFAULT_MESH else f"{default}.{mesh}"


def assignments_file(environ: "Mapping[str, str]") -> str:
    """It says which folders are in which mesh. Machines that share a home share it too."""
    return _expanded("~/.local/share/swb/meshes", environ)


def has_meshes(environ: "Mapping[str, str]") -> bool:
    """False on most machines, whose hooks then load nothing to choose a mesh with."""
    return posix.access(assignments_file(environ), posix.F_OK)


def usual_state_dir(environ: "Mapping[str, str]") -> str:
    return _expanded("~/.local/state/swb", environ)


def machine_name() -> str:
    return posix.uname().nodename.partition(".")[0].replace("/", "-")


def _expanded(folder: str, environ: "Mapping[str, str]") -> str:
    if folder.startswith("~/") and environ.get("HOME"):
        return environ["HOME"] + folder[1:]
    if folder.startswith("~"):
        import os.path

        return os.path.expanduser(folder)
    return folder
