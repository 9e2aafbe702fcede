"""Measures myriapod's scheduler and swb's in alternating rounds, and prints the ratios.

    python -m tests.peers.myriapod

It needs Linux, and `myriapod` (0.2.0, from PyPI) on PATH, which it runs with no network. Both sides
count from the first task's creation to the last one's end, with 500 in flight. myriapod does that
in one process's memory, and swb over its socket with every step synced to disk.
"""

import os
import re
import statistics
import subprocess

from swb.bench import tasks
from swb.machine.scratch import Mesh
from tests.peers.hcom import ISOLATE

ROUNDS = {1000: 7, 10_000: 3}


def myriapod(count, home):
    options = f"-n {count} -c {tasks.IN_FLIGHT} --delay 0 --jitter 0".split()
    env = {"PATH": os.environ["PATH"], "HOME": str(home)}
    command = [*ISOLATE, "myriapod", "bench", *options]
    output = subprocess.check_output(command, env=env, text=True, stderr=subprocess.STDOUT)
    return float(re.search(r"([\d,]+) tasks/s", output)[1].replace(",", ""))


def main():
    with Mesh() as mesh:
        host = mesh.add("alone").start()
        for count, rounds in ROUNDS.items():
            rates = []
            for _ in range(rounds):
                ours = tasks.schedule(host, count)
                host.call("search", query="no-op")  # Lets indexing end before the other side runs.
                rates.append((ours, myriapod(count, host.home)))
            ours, theirs = map(statistics.median, zip(*rates, strict=True))
            print(f"{count:,}: swb {ours:,.0f}/s, myriapod {theirs:,.0f}/s, {ours / theirs:.2f}x")


if __name__ == "__main__":
    main()
