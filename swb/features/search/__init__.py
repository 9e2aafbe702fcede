"""Full-text search over mail, rooms, documents and tasks."""

from swb.features.search.feature import Search
from swb.features.search.indexer import Indexer
from swb.node.feature import Feature

FEATURES: list[type[Feature]] = [Indexer, Search]

__all__ = ["FEATURES", "Indexer", "Search"]
