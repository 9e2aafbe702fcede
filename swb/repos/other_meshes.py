"""Keeps a working tree from carrying a folder inside it that is assigned to another mesh."""

import os

from swb.protocol.errors import Forbidden
from swb.repos import folders, git
from swb.system.meshes import Meshes

_LIST = ("ls-files", "-z", "--stage", "--others", "--exclude-standard")
_SUBMODULE = "160000 "


def require_none_in(root: str, state_dir: str) -> None:
    """Leaving it out would not do, since its files may be in the history too. This blocks."""
    meshes = Meshes(os.environ)
    if not meshes.are_several or not (git_folder := folders.git_folder_of(root)):
        return
    # A linked worktree has the same files as the clone in which the folder was assigned.
    clone = folders.worktree_of(folders.common_folder(git_folder))
    own = meshes.with_state_dir(state_dir)
    paths = [
        ":(literal)" + folder.removeprefix(f"{top}/")
        for folder, mesh in meshes.assigned.items()
        for top in (root, clone)
        if mesh != own and folder.startswith(f"{top}/")
    ]
    listed = git.ask(git_folder, *_LIST, "--", *paths, tree=root) if paths else ""
    if any(entry and not entry.startswith(_SUBMODULE) for entry in listed.split("\0")):
        # It isn't named, since a failure may be told to another host, or by mail.
        raise Forbidden(
            "This checkout holds a folder of another mesh, so swb sends none of it. `swb mesh` "
            "shows which. Put the whole checkout in one mesh, or have git ignore that folder."
        )
