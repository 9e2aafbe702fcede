"""Which mesh a folder belongs to, on a machine that is in several.

Each mesh has a state folder and an agentd of its own. Hooks use this, so keep its imports cheap.
"""

# ruff: noqa: PTH118, PTH123

import posix

from swb.system.environment import DEFAULT_MESH, assignments_file, mesh_state_dir

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# In a linked worktree of git, or a second workspace of jj, these name the first working tree.
_LINKS = (("", "/.git", "gitdir: "), ("/.jj", "/repo", ""))


class Meshes:
    """The file has a line for each assignment: a mesh's name, a tab and a folder.

    A line with no folder keeps a mesh that has none.
    """

    def __init__(self, environ: "Mapping[str, str]") -> None:
        self._environ = environ
        self.names = [DEFAULT_MESH]
        self.assigned: dict[str, str] = {}  # By folder.
        try:
            with open(assignments_file(environ), "rb") as file:
                text = file.read().decode(errors="surrogateescape").removeprefix("\ufeff")
        except (FileNotFoundError, NotADirectoryError):
            return  # Any other error must stop the caller, which would pick the wrong mesh.
        for line in text.split("\n"):
            name, _, folder = line.removesuffix("\r").partition("\t")
            if name.strip():
                self.assign(name.strip().lower(), folder.rstrip("/"))

    @property
    def are_several(self) -> bool:
        return len(self.names) > 1

    def assign(self, name: str, folder: str) -> None:
        if name not in self.names:
            self.names.append(name)
        if folder:
            self.assigned[folder] = name

    def remove(self, name: str) -> None:
        self.names.remove(name)
        self.assigned = {path: mesh for path, mesh in self.assigned.items() if mesh != name}

    def folders(self, name: str) -> "list[str]":
        return sorted(folder for folder, mesh in self.assigned.items() if mesh == name)

    def text(self) -> str:
        lines = [f"{name}\n" for name in self.names[1:] if not self.folders(name)]
        return "".join(lines + [f"{name}\t{path}\n" for path, name in self.assigned.items()])

    def state_dir(self, name: str) -> str:
        return mesh_state_dir(self._environ, name)

    def with_state_dir(self, folder: str) -> str:
        """A state folder of the user's own choosing stands in for the default mesh."""
        return self._by_state_dir().get(_identity(folder), DEFAULT_MESH)

    def label(self, state_dir: str) -> "str | None":
        """What to call a mesh, if there is another to tell it from."""
        return self._by_state_dir().get(_identity(state_dir)) if self.are_several else None

    def is_listed(self, state_dir: str) -> bool:
        return _identity(state_dir) in self._by_state_dir()

    def other_than(self, state_dir: str, path: str) -> "str | None":
        """The mesh of a path, unless it is the one with that state folder."""
        return None if (mesh := self.of(path)) == self.with_state_dir(state_dir) else mesh

    def _by_state_dir(self) -> "dict[object, str]":
        return {_identity(self.state_dir(name)): name for name in self.names}

    def no_such(self, name: str) -> str:
        return (
            f"No mesh is called {name!r}. This machine has {', '.join(self.names)}. "
            "`swb mesh assign NAME` adds one."
        )

    def of(self, path: str) -> str:
        """`path` is absolute, with its links resolved. The nearest assigned folder decides."""
        # swb keeps working trees of its own in a mesh's state folder.
        by_state_dir = self._by_state_dir()
        for folder in _upwards(path) if self.are_several else ():
            for each in [folder, *_upwards(_linked_to(folder))]:
                if mesh := self.assigned.get(each) or by_state_dir.get(_identity(each)):
                    return mesh
        return DEFAULT_MESH


def _identity(folder: str) -> object:
    """The same however the folder is spelled: a home or a state folder may be behind a link."""
    try:
        facts = posix.stat(folder)
    except (OSError, ValueError):
        return folder
    return facts.st_dev, facts.st_ino


def _upwards(path: str) -> "list[str]":
    parts = path.rstrip("/").split("/")
    return ["/".join(parts[:count]) for count in range(len(parts), 1, -1)]


def _linked_to(folder: str) -> str:
    """git is not asked: that would double a hook's time, and each file holds only a path."""
    for inside, name, prefix in _LINKS:
        try:
            with open(f"{folder}{inside}{name}", "rb") as file:
                link = file.read(4096).decode(errors="surrogateescape").strip()
        except (OSError, ValueError):
            continue
        if link and link.startswith(prefix) and "\0" not in link:
            import os.path

            return os.path.realpath(os.path.join(folder + inside, link.removeprefix(prefix)))
    return ""
