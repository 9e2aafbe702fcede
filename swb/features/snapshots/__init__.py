"""This host's snapshots of working trees, for the features that move work."""

from swb.features.snapshots.feature import Snapshots

FEATURES = (Snapshots,)

__all__ = ["FEATURES", "Snapshots"]
