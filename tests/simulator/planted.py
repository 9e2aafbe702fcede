"""Plants bugs, one at a time, in a copy of the source, to show that the simulator catches them.

python -m tests.simulator.planted [WORDS OF ONE BUG]
"""

import shutil
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from tests.simulator.simulation import workloads

ROOT = Path(__file__).parents[2]
SEEDS = 300

# What the bug is, the file, the right code, the wrong code, and for a rare one the workloads to
# run alone. Workloads add theirs in PLANTED.
BUGS = [
    (
        "a write is answered before its commit",
        "swb/node/writer.py",
        "            await self._commit()\n",
        "            [_answer(*outcome) for outcome in batch]\n            await self._commit()\n",
    ),
    (
        "a restart reuses the host's stream",
        "swb/log/store.py",
        "base32(self.world.random_bytes(5))",
        "base32(bytes(5))",
    ),
    (
        "a record is stored over a gap",
        "swb/log/store.py",
        "if not all(self.holds(stream, seq) for stream, seq in earlier.items()):",
        "if False:",
    ),
    (
        "a receipt can lower a message's state",
        "swb/features/mail/inboxes.py",
        'keep_highest(self.db, "receipts", by="turn, step", turn=turn, **row)',
        'self.db.execute("REPLACE INTO receipts VALUES (:topic, :mailbox, :turn, :step)", '
        'row | {"turn": turn})',
    ),
    (
        "a host that adopts a floor keeps what was pruned",
        "swb/log/pruning.py",
        "doomed += [row[:2] for row in held if row[2:] not in survivors]",
        "held.fetchall()",
    ),
    (
        "a member that hears of a removal logs no cut",
        "swb/mesh/members.py",
        "self._log.append(Cut(host, heads))",
        "pass",
    ),
]
for name in workloads():
    BUGS += getattr(import_module(f"tests.simulator.{name}"), "PLANTED", [])


def first_failure(path, right, wrong, *only):
    with tempfile.TemporaryDirectory(prefix="swb-planted-") as copy:
        for folder in ("swb", "tests"):
            ignored = shutil.ignore_patterns("node_modules", "__pycache__")
            shutil.copytree(ROOT / folder, Path(copy, folder), ignore=ignored)
        source = Path(copy, path).read_text()
        assert source.count(right) == 1, f"{path} has changed; update this bug"
        Path(copy, path).write_text(source.replace(right, wrong))
        command = [sys.executable, "-m", "tests.simulator", f"--seeds={SEEDS}", "--stop"]
        command += [f"--only={name}" for name in only]
        run = subprocess.run(command, cwd=copy, capture_output=True, text=True)
    if not run.returncode:
        return None
    *_, reason, _replay = run.stderr.splitlines()
    return f"{run.stdout.split('failed: ')[-1].strip()} {reason[:60]} ... {reason[-50:]}"


if __name__ == "__main__":
    missed = 0
    for bug, *change in [each for each in BUGS if " ".join(sys.argv[1:]) in each[0]]:
        failure = first_failure(*change)
        missed += not failure
        print(f"{bug}: {f'caught by seed {failure}' if failure else 'MISSED'}", flush=True)
    sys.exit(missed)
