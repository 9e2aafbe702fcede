"""A peer-to-peer switchboard for coding agents."""

__version__ = "0.2.0"
