import argparse
import signal
import sys
import time
import traceback
from collections import Counter

from tests import simulator
from tests.simulator.simulation import simulate


def main():
    parser = argparse.ArgumentParser("python -m tests.simulator", description=simulator.__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds")
    parser.add_argument("--hosts", type=int, help="the mesh's size, in place of the seed's")
    parser.add_argument("--only", action="append", help="a workload, such as mail or faults")
    parser.add_argument("--trace", action="store_true", help="print every step")
    parser.add_argument("--stop", action="store_true", help="stop at the first failure")
    args = parser.parse_args()
    started, fired, failed = time.monotonic(), Counter(), []
    signal.signal(signal.SIGVTALRM, lambda *_: sys.exit(f"Seed {seed} hangs."))
    for seed in range(args.first, args.first + args.seeds):
        if not args.hosts:
            signal.setitimer(signal.ITIMER_VIRTUAL, 60)  # So that a seed that hangs fails.
        try:
            sim = simulate(seed, size=args.hosts, only=args.only, trace=args.trace)
            fired += sim.fired
            if args.seeds == 1:
                print(f"digest {sim.digest.hexdigest()}")
        except Exception as error:
            failed.append(seed)
            traceback.print_exception(error, limit=None if args.seeds == 1 else -2)
            if args.stop:
                break
    print(", ".join(f"{fault}: {count}" for fault, count in sorted(fired.items())))
    print(f"{args.seeds} seeds in {time.monotonic() - started:.0f} s; failed: {failed or 'none'}")
    return bool(failed)


sys.exit(main())
