"""Inviting, joining, listing and removing hosts, their powers, and the state of this one's data."""

from swb.features.hosts import shapes
from swb.features.hosts.feature import Hosts
from swb.features.hosts.powers import Powers
from swb.features.hosts.shapes import HOW_TO_ACKNOWLEDGE, HOW_TO_MEND, StorageReport
from swb.features.hosts.storage import Storage

FEATURES = (Powers, Hosts, Storage)

__all__ = [
    "FEATURES",
    "HOW_TO_ACKNOWLEDGE",
    "HOW_TO_MEND",
    "Hosts",
    "Powers",
    "Storage",
    "StorageReport",
    "shapes",
]
