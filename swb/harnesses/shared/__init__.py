"""Hooks, identity, delivery and waking for any harness. Start with `harness.py`."""
