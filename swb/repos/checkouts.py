"""Which checkout a path is in. `Disk` asks git and may block for ever; `Memory` does neither."""

# Paths are plain text here, because pathlib is too slow for what runs before every edit.
# ruff: noqa: PTH110, PTH112, PTH118, PTH119, PTH120

import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

from msgspec import Struct

from swb.protocol import secrets
from swb.protocol.errors import InvalidArgument
from swb.repos import folders, git
from swb.repos.addresses import repo_name
from swb.repos.cache import FileCache, Watch, file_version
from swb.repos.clones import Clone, read_clone
from swb.system.environment import has_meshes
from swb.system.meshes import Meshes

_ALLOW_ACCESS = (
    "Allow it in System Settings, under Privacy & Security, Files and Folders."
    if sys.platform == "darwin"
    else "Check the folder's permissions and its disk."
)


class Checkout(Struct, frozen=True):
    """What is logged of a session's working tree."""

    root: str
    """The top folder, with symbolic links resolved."""
    repo: str
    """One address of its repository: `github.com/acme/api`, or a path if there's no remote."""
    name: str
    """The last part of `repo`, as in `api:src/**`."""
    branch: str
    """The branch, the short commit id if HEAD is detached, or empty in a jj workspace."""


class Location(NamedTuple):
    checkout: Checkout
    inside: str  # The path from the checkout's root. Empty for the root itself.
    ignores_case: bool = False
    outer: "Location | None" = None  # For a submodule: where its root is in the superproject.


class Unreadable(InvalidArgument):
    def __init__(self, folder: str, cause: str) -> None:
        super().__init__(f"agentd can't read {folders.loggable(folder)}: {secrets.mask(cause)}")
        self.folder = folder

    @classmethod
    def blocked(cls, folder: str) -> "Unreadable":
        return cls(folder, f"the folder or git doesn't answer. {_ALLOW_ACCESS}")


class OtherMesh(Unreadable):
    """Nothing about another mesh's folder may reach this one's log, or its hosts."""

    def __init__(self, folder: str, mesh: str) -> None:
        InvalidArgument.__init__(
            self,
            f"{folders.loggable(folder)} belongs to the mesh {mesh}, and this is another. Start a "
            "new session or shell there, or move the folder to this mesh with `swb mesh assign`.",
        )
        self.folder = folder


class Files(Protocol):
    def locate(self, path: str) -> Location | None:
        """In the innermost checkout that holds an absolute path, which need not exist yet."""

    def exists(self, path: str) -> bool: ...

    def is_folder(self, path: str) -> bool: ...

    def version(self, path: str) -> object:
        """Differs after any write to a file."""


class _Tree(NamedTuple):
    root: str
    common: str
    branch: str
    ignores_case: bool
    is_submodule: bool


class Disk:
    """Any thread may use it. For a checkout that it knows, it starts no process."""

    def __init__(
        self, recall: Callable[[str], Clone | None] = lambda _folder: None, state_dir: str = ""
    ) -> None:
        """`recall` gives what was last logged of the clone in a git folder."""
        self._recall, self._state_dir = recall, state_dir
        self._trees = FileCache(_read_tree)
        self._clones = FileCache(self._read_clone)
        self._lock = threading.Lock()
        self._stored_repos: dict[str, str] = {}  # By root, and then by git folder.
        self.unlogged: dict[str, Clone] = {}  # By git folder.
        self.roots: dict[str, Location] = {}  # The last that was seen of each working tree.

    def recall_checkout(self, checkout: Checkout, *, is_in_use: bool) -> None:
        """One from before agentd started. Its clone may never have been logged."""
        self.roots[checkout.root] = Location(checkout, "")
        if is_in_use:  # Otherwise its folder may hold another repository by now.
            self._stored_repos[checkout.root] = checkout.repo

    def mark_logged(self, clones: Iterable[Clone]) -> None:
        with self._lock:
            for clone in clones:
                if self.unlogged.get(clone.folder) == clone:
                    del self.unlogged[clone.folder]

    def locate(self, path: str, max_age_s: float | None = None) -> Location | None:
        """`max_age_s` catches up with what isn't watched, such as ssh's included files."""
        if not path.startswith("/") or "\0" in path:
            return None
        path = os.path.realpath(path)
        root = os.path.dirname(path)
        try:
            self.require_own(path)
            # A folder may be in this mesh while the checkout around it is not.
            if not (found := _root_above(path)) or self._other_mesh(found):
                return None
            root = found
            tree = self._trees.get(root, max_age_s)
            if stored := self._stored_repos.pop(root, None):
                self._stored_repos[tree.common] = stored
            repo = self._clones.get(tree.common, max_age_s).repo
        except OSError as error:
            folder = os.path.dirname(error.filename or "") or root
            raise Unreadable(_denied(folder), f"{error.strerror}. {_ALLOW_ACCESS}") from None
        except git.GitFailed as error:
            raise Unreadable(root, str(error)) from None
        has_outer = tree.is_submodule and not self._other_mesh(os.path.dirname(tree.root))
        outer = self.locate(os.path.dirname(tree.root)) if has_outer else None
        if outer:
            outer = outer._replace(inside=os.path.join(outer.inside, os.path.basename(tree.root)))
        checkout = Checkout(tree.root, repo, repo_name(repo), tree.branch)
        self.roots[root] = Location(checkout, "", tree.ignores_case, outer)
        return Location(checkout, folders.loggable(path[len(root) + 1 :]), tree.ignores_case, outer)

    def exists(self, path: str) -> bool:
        return os.path.lexists(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def version(self, path: str) -> object:
        return file_version(path)

    def require_own(self, path: str) -> None:
        if mesh := self._other_mesh(path):
            raise OtherMesh(path, mesh)

    def _other_mesh(self, path: str) -> str | None:
        if not has_meshes(os.environ):
            return None
        path = folders.true_path(os.path.realpath(path))
        return Meshes(os.environ).other_than(self._state_dir, path)

    def _read_clone(self, folder: str, watch: Watch) -> Clone:
        key = folders.loggable(folder)
        before = self.unlogged.get(key) or self._recall(key)
        if before is None and folder in self._stored_repos:
            before = Clone(key, self._stored_repos[folder])
        if (clone := read_clone(folder, before, watch)) != self._recall(
            key
        ) or key in self.unlogged:
            with self._lock:
                self.unlogged[key] = clone
        return clone


class Memory:
    """Stands in for a disk that can't be read, with the checkouts that were seen on it before."""

    def __init__(self, roots: Mapping[str, Location], trouble: Unreadable) -> None:
        self._roots, self._trouble = roots, trouble

    def locate(self, path: str) -> Location | None:
        root = path = os.path.normpath(path)
        while root not in self._roots:
            if not (root := root.rpartition("/")[0]):
                raise self._trouble
        return self._roots[root]._replace(inside=path[len(root) + 1 :])

    def exists(self, path: str) -> bool:
        return False

    def is_folder(self, path: str) -> bool:
        return False

    def version(self, path: str) -> object:
        return None


def _root_above(path: str) -> str | None:
    while path not in ("", "/"):
        if folders.git_folder_of(path):
            return path
        path = path.rpartition("/")[0]
    return None


def _denied(path: str) -> str:
    """The folder at which a path stops being readable, which all the files in it have in common."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def _read_tree(root: str, watch: Watch) -> _Tree:
    if not (git_folder := folders.git_folder_of(root)):
        raise git.GitFailed("its repository has just been removed.")
    watch(f"{git_folder}/HEAD" if os.path.isdir(git_folder) else git_folder)
    own = folders.own_folder(git_folder)
    # A jj workspace is on no branch. The HEAD of its git folder is another workspace's.
    branch = _branch(own, watch) if git_folder == f"{root}/.git" else ""
    root = folders.true_path(root)
    common, ignores_case = folders.common_folder(own), folders.ignores_case(root)
    return _Tree(folders.loggable(root), common, branch, ignores_case, _is_submodule(root, watch))


def _branch(git_folder: str, watch: Watch) -> str:
    watch(f"{git_folder}/HEAD")
    if os.path.isdir(f"{git_folder}/reftable"):  # Then the file HEAD never changes.
        watch(f"{git_folder}/reftable/tables.list")
    if ref := git.ask(git_folder, "symbolic-ref", "--quiet", "HEAD"):
        return folders.loggable(ref.strip().removeprefix("refs/heads/"))
    return git.ask(git_folder, "rev-parse", "--quiet", "--verify", "HEAD")[:7]


def _is_submodule(root: str, watch: Watch) -> bool:
    """A checkout may also merely lie in another, as in a home folder that is kept in git."""
    try:
        outer = _root_above(os.path.dirname(root))
    except PermissionError:  # Such as another user's.
        return False
    if not outer:
        return False
    watch(f"{outer}/.gitmodules")
    if not (
        os.path.exists(f"{outer}/.gitmodules") and (git_folder := folders.git_folder_of(outer))
    ):
        return False
    inside = root[len(outer) + 1 :]
    listed = git.ask(git_folder, "ls-files", "--stage", "-z", f":(literal){inside}", tree=outer)
    return listed.startswith("160000 ")
