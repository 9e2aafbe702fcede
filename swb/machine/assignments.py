"""Changes which mesh a folder is assigned to, and finds assignments that can't work."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from swb.harnesses.install.installer import Installer
from swb.protocol.errors import Conflict, InvalidArgument, NotFound
from swb.repos import folders
from swb.system import files
from swb.system.environment import DEFAULT_MESH, assignments_file
from swb.system.meshes import Meshes

_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,31}")


def checked_name(name: str) -> str:
    if os.environ.get("SWB_STATE_DIR", "").strip():
        raise Conflict(
            "SWB_STATE_DIR is set, and overrides every assignment. Unset it. To keep that folder "
            f"for the default mesh, make {Meshes(os.environ).state_dir(DEFAULT_MESH)} a link to it."
        )
    if not _NAME.fullmatch(name := name.strip().lower()):
        raise InvalidArgument(
            f"{name!r} is not a mesh's name. Use up to 32 letters, digits, '_' and '-', as in "
            "`swb mesh assign team ~/src/api`."
        )
    return name


def checked_folder(given: Path | None) -> str:
    """With none given: the first working tree of this repository, or else this folder."""
    path = Path(folders.true_path(str((given or Path()).expanduser().resolve())))
    if not path.is_dir() and str(path) not in Meshes(os.environ).assigned:
        raise NotFound(f"There is no folder {path}. Clone or make it first.")
    # A home folder that is kept in git is not the repository of all that lies in it.
    around = [each for each in (path, *path.parents) if not Path.home().is_relative_to(each)]
    for each in () if given else around:
        if git_folder := folders.git_folder_of(str(each)):
            first = Path(folders.worktree_of(folders.common_folder(git_folder)))
            path = each if ".git" in first.parts else first  # A submodule's is in its parent's.
            break
    if path == path.parent or not str(path).isprintable():
        raise InvalidArgument(f"{str(path)!r} can't be assigned. Name a project's folder.")
    return str(path)


def assign(name: str, folder: str) -> None:
    meshes = Meshes(os.environ)
    meshes.assigned.pop(folder, None)
    if name != DEFAULT_MESH or (meshes.of(folder) != DEFAULT_MESH and Path(folder).is_dir()):
        meshes.assign(name, folder)
    _save(meshes)


def removable(name: str) -> str:
    if (name := checked_name(name)) not in (meshes := Meshes(os.environ)).names:
        raise NotFound(meshes.no_such(name))
    if name == DEFAULT_MESH:
        raise InvalidArgument("The default mesh stays. `swb --mesh default hosts leave` leaves it.")
    return name


def remove(name: str) -> None:
    meshes = Meshes(os.environ)
    meshes.remove(name)
    _save(meshes)


def _save(meshes: Meshes) -> None:
    path = Path(assignments_file(os.environ))
    if meshes.are_several:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, os.fsencode(meshes.text()))
    else:
        path.unlink(missing_ok=True)


def problems() -> Iterator[tuple[str, str]]:
    """Each with its remedy."""
    if not (meshes := Meshes(os.environ)).are_several:
        return
    for folder, name in meshes.assigned.items():
        if not Path(folder).is_dir():
            forget = shlex.join(["swb", "mesh", "assign", DEFAULT_MESH, folder])
            yield (
                f"{folder} is gone",
                f"If it has moved, run `swb mesh assign {name}` where it is now. Then `{forget}`.",
            )
    installer = Installer(Path(meshes.state_dir(DEFAULT_MESH)))
    for harness in installer.choose([]):
        if installer.other_mesh(harness) or installer.is_pinned(harness):
            yield (
                f"{harness.title} is wired to one state folder, so its sessions in another mesh's "
                "folders join none",
                f"Run `swb install {harness.name}`.",
            )
