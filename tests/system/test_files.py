"""Each lock is of the kind that released versions take, so old and new exclude each other."""

import subprocess
import sys

import pytest

from swb.machine import backup, state
from swb.workers.folder import WorkerFolder

TAKE = """
import fcntl, sys
getattr(fcntl, sys.argv[1])(open(sys.argv[2], "a"), fcntl.LOCK_EX | fcntl.LOCK_NB)
"""


@pytest.mark.parametrize(
    ("hold", "kind", "name"),
    [
        (state.locked, "lockf", "agentd.lock"),
        (lambda folder: state.locked_database(folder / "db"), "lockf", "db.lock"),
        (lambda folder: backup.sole_follower(folder / "db"), "flock", "db.follow"),
        (lambda folder: WorkerFolder(folder, "w").locked(), "flock", "workers/worker-w/lock"),
    ],
)
def test_another_process_gets_a_lock_only_once_it_is_released(tmp_path, hold, kind, name):
    def is_free():
        command = [sys.executable, "-c", TAKE, kind, tmp_path / name]
        return subprocess.run(command, capture_output=True).returncode == 0

    with hold(tmp_path):
        assert not is_free()
    assert is_free()
