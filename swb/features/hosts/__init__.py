"""Inviting, joining, listing and removing hosts."""

from swb.features.hosts import shapes
from swb.features.hosts.feature import Hosts

FEATURES = (Hosts,)

__all__ = ["FEATURES", "Hosts", "shapes"]
