"""Long trials of real daemons. CI runs them briefly.

python -m tests.faults.ordeals kill --rounds 200
python -m tests.faults.ordeals soak --minutes 10
"""

import argparse
import signal
import time
from random import Random

import psutil

from swb.machine.scratch import Mesh, wait_linked
from tests.faults.load import Load
from tests.helpers import wait_to_agree


def kill_and_freeze(mesh, rounds, seed=0):
    random = Random(seed)
    hosts = mesh.joined("alpha", "bravo", "charlie", SWB_SEND_BURST="0")
    with Load(hosts) as load:
        for number in range(rounds):
            time.sleep(random.uniform(0.05, 0.3))
            victims = random.sample(hosts, random.choice([1, 1, 1, 2]))
            for victim in victims:
                victim.process.send_signal(signal.SIGSTOP)
            if number % 2:
                # Now and then for long enough that its links are given up.
                time.sleep(12 if number % 50 == 49 else random.uniform(0.1, 0.6))
            for victim in victims:
                if number % 2 == 0 or random.random() < 0.3:
                    victim.kill()
                    victim.launch()
                else:
                    victim.process.send_signal(signal.SIGCONT)
            for victim in victims:
                victim.start()
    wait_linked(*hosts)
    wait_to_agree(*hosts)
    return load.answered


def soak(mesh, minutes):
    """Yields each host's megabytes and descriptors, ten times."""
    hosts = mesh.joined("alpha", "bravo", "charlie", SWB_SEND_BURST="0")
    processes = [psutil.Process(host.process.pid) for host in hosts]
    with Load(hosts, pause_s=0.01) as load:
        for _ in range(10):
            time.sleep(minutes * 6)
            yield load.answered, [(p.memory_info().rss / 1e6, p.num_fds()) for p in processes]


def main():
    parser = argparse.ArgumentParser("python -m tests.faults.ordeals", description=__doc__)
    parser.add_argument("ordeal", choices=["kill", "soak"])
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--minutes", type=float, default=10)
    args = parser.parse_args()
    with Mesh() as mesh:
        if args.ordeal == "kill":
            answered = kill_and_freeze(mesh, args.rounds)
            print(f"{args.rounds} rounds: {answered:,} answered sends, each read once and in order")
            return
        samples = []
        for answered, usage in soak(mesh, args.minutes):
            print(f"{answered:>8,} sends:", *(f"{mb:5.1f} MB {fds} fds;" for mb, fds in usage))
            samples.append(usage)
    # The first fifth fills SQLite's caches.
    for (early_mb, early_fds), (late_mb, late_fds) in zip(samples[2], samples[-1], strict=True):
        assert late_mb < early_mb + 3 and late_fds < early_fds + 5, "not flat"


if __name__ == "__main__":
    main()
