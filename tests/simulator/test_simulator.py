import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulator.faults import EXPECTED
from tests.simulator.simulation import simulate

PER_TEST = 50
FIRST_SEEDS = [0, *(pytest.param(first, marks=pytest.mark.long) for first in (50, 100, 150))]


@pytest.mark.parametrize("first", FIRST_SEEDS)
def test_seeds_heal_with_every_promise_kept_and_every_fault_fired(first):
    fired = sum((simulate(seed).fired for seed in range(first, first + PER_TEST)), Counter())
    assert [fault for fault in EXPECTED if not fired[fault]] == []


@pytest.mark.parametrize("seed", [1112, 5262])
def test_a_host_copes_with_a_damaged_record_of_a_member_or_a_session(seed):
    assert simulate(seed).fired["damaged page"]


@pytest.mark.long
def test_twenty_hosts():
    assert len(simulate(1, size=20).members) >= 19


def test_a_seed_replays_exactly():
    def digest(seed, hash_seed):
        return subprocess.run(
            [sys.executable, "-m", "tests.simulator", "--first", str(seed)],
            env={**os.environ, "PYTHONHASHSEED": hash_seed},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            check=True,
        ).stdout.splitlines()[0]

    assert digest(7, "1") == digest(7, "2") != digest(8, "1")
