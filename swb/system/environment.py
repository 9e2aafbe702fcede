"""What swb reads from the environment. The thin client uses it, so it imports nothing."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping


def state_dir(environ: "Mapping[str, str]") -> str:
    folder = environ.get("SWB_STATE_DIR", "").strip() or "~/.local/state/swb"
    if folder.startswith("~/") and environ.get("HOME"):
        return environ["HOME"] + folder[1:]
    if folder.startswith("~"):
        import os.path

        return os.path.expanduser(folder)
    return folder
