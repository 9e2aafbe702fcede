"""Full-text search over mail, rooms, documents and tasks."""

from swb.features.search import shapes
from swb.features.search.feature import Search
from swb.features.search.indexer import Indexer

FEATURES = (Indexer, Search)

__all__ = ["FEATURES", "shapes"]
