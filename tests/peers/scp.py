"""Times `swb send --attach` and scp over a warm ssh, in turns, and prints their rates.

    python -m tests.peers.scp [--megabytes 500] [--rounds 7]

It needs Linux and `sshd`, and runs in namespaces with only loopback.
"""

import argparse
import filecmp
import os
import statistics
import subprocess

from swb.bench import attachments
from swb.bench.measure import timed_ms
from swb.machine.scratch import Mesh
from tests.peers.ssh import isolate, warm_ssh


def compare(laptop, server, ssh, megabytes, rounds):
    file, copy = attachments.make(laptop, megabytes * attachments.MB), ssh.home / "copy"

    def scp_ms(*then):
        def work():
            subprocess.run(["scp", "-q", *ssh.options, file, f"{ssh.HOST}:copy"], check=True)
            if then:
                subprocess.run([*ssh.command, ssh.HOST, *then], check=True)

        took_ms = timed_ms(work)
        assert filecmp.cmp(file, copy, shallow=False)
        copy.unlink()
        return took_ms

    tools = {
        "swb send --attach": lambda: attachments.send_ms(laptop, server, file),
        "scp": scp_ms,
        "scp, then sync": lambda: scp_ms("sync", "copy"),
    }
    samples = {name: [] for name in tools}
    for _ in range(rounds):
        for name, tool in tools.items():
            os.sync()
            samples[name].append(tool())
    ours_ms = statistics.median(samples["swb send --attach"])
    print(f"{f'{megabytes} MB':<20}{'s':>8}{'MB/s':>8}{'swb is':>9}")
    for name, times in samples.items():
        ms = statistics.median(times)
        print(f"{name:<20}{ms / 1000:>8.2f}{megabytes / ms * 1000:>8.0f}{ms / ours_ms:>8.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.peers.scp", description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    isolate()
    with Mesh() as mesh, warm_ssh(mesh.folder / "ssh") as ssh:
        compare(*mesh.joined("laptop", "server"), ssh, args.megabytes, args.rounds)
