"""Runs real hosts (sync core, SQLite store, features) on virtual time, under seeded faults.

python -m tests.simulator --seeds 10000      # many seeds
python -m tests.simulator --first 42 --trace # replay one, and print each step
"""
