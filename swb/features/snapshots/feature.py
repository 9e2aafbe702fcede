"""Holds the one `Store`, whose caches every snapshot shares, and knows the clones on each host."""

from functools import cached_property

from swb.features.sessions import Checkouts, Repositories
from swb.node import Feature, Node
from swb.repos.clones import Clone
from swb.repos.store import Store


class Snapshots(Feature):
    def setup(self, node: Node) -> None:
        self._relatives = node.feature(Repositories).relatives
        self._checkouts = node.feature(Checkouts)

    @cached_property
    def store(self) -> Store:
        """Its methods block, so call them with `node.world.in_thread`."""
        return Store(self.node.settings.state_dir / "snapshots")

    async def clones_of(self, repo: str) -> list[str]:
        """The git folders in which sessions of this host have worked on a repository."""
        folders = [clone.folder for clone in self._clones(self.node.host, repo)]
        return [folder for folder in folders if await self._checkouts.if_own(folder)]

    def _clones(self, host: str, repo: str) -> list[Clone]:
        found = [
            clone
            for (holder, _), clone in self._relatives.clones.items()
            if holder == host and self._relatives.are_one(repo, clone.repo)
        ]
        return sorted(found, key=lambda clone: (clone.repo != repo, clone.folder))
