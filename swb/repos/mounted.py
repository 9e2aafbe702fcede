"""A checkout as an agent on another machine, or in a container, may ask about it.

Its paths are text that the agent chose, so none is taken for a path here. Which repository it is in
was settled when its token was made.
"""

# ruff: noqa: PTH112, PTH118

import os
import posixpath

from msgspec import Struct
from msgspec.structs import replace

from swb.repos.cache import file_version
from swb.repos.checkouts import Checkout, Location


class Mount(Struct, frozen=True):
    """It serves as `Files`. Only if it is mounted does it look at the disk, and only inside."""

    root: str  # Stands for the checkout's top folder. It is no path, so nothing can open it.
    checkout: Checkout | None  # This host's.
    mounted_at: str | None = None  # Where the agent has those same files.

    @property
    def logged(self) -> Checkout | None:
        """The checkout for the agent's mailbox. The agent's branch is not known."""
        return self.checkout and replace(self.checkout, root=self.root, branch="")

    def folder(self, theirs: str | None) -> str:
        """A folder of the agent's, as one below `root`. Any that is outside counts as the top."""
        return posixpath.join(self.root, self._inside(theirs or "") or "").rstrip("/")

    def locate(self, path: str) -> Location | None:
        checkout, inside = self.logged, self._inside(path)
        return Location(checkout, inside) if checkout and inside is not None else None

    def exists(self, path: str) -> bool:
        return self.version(path) is not None

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(self._here(path) or "")

    def version(self, path: str) -> object:
        return file_version(here) if (here := self._here(path)) else None

    def _inside(self, path: str) -> str | None:
        path = posixpath.normpath(path)
        for top in filter(None, (self.root, self.mounted_at)):
            if path == top or path.startswith(f"{top.rstrip('/')}/"):
                return path[len(top) :].lstrip("/")
        return None

    def _here(self, path: str) -> str | None:
        inside = self._inside(path)
        if not (self.checkout and self.mounted_at) or inside is None or "\0" in inside:
            return None
        # The agent can make a link that leads anywhere.
        top = os.path.realpath(self.checkout.root)
        real = os.path.realpath(os.path.join(top, inside))
        return real if os.path.commonpath([top, real]) == top else None
