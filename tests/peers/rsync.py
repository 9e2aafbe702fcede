"""Times `swb run` and rsync with a command over a warm ssh, in turns, and prints the ratio.

    python -m tests.peers.rsync [--rounds 20] TREE...

Each tree is a folder of source, which is copied and committed. Three of its files change before
each turn. It needs Linux, `rsync` and `sshd`, and runs in namespaces with only loopback.
"""

import argparse
import shlex
import shutil
import subprocess
from pathlib import Path

from swb.bench import remote
from swb.bench.measure import latency, timed_ms
from swb.machine.scratch import Mesh
from swb.repos import git
from tests.peers.ssh import isolate, warm_ssh


def compare(laptop, ssh, source, rounds):
    tree = remote.commit_all(shutil.copytree(source, laptop.home / source.name, symlinks=True))
    names = git.run(tree, "ls-files", "-z").split("\0")[:-1]
    sources = [tree / name for name in names if name.endswith(".c")]
    changed = [sources[0], sources[len(sources) // 2], sources[-1]]
    shell, there = shlex.join(ssh.command), shlex.quote(source.name)
    script = (
        "git ls-files -z -co --exclude-standard | "
        f"rsync -a --from0 --files-from=- -e {shlex.quote(shell)} . {ssh.HOST}:{there} && "
        f"{shell} {ssh.HOST} cd {there} '&&' true"
    )

    def rsync_ms():
        options = {"cwd": tree, "env": laptop.env, "stdin": subprocess.DEVNULL, "check": True}
        return timed_ms(subprocess.run, ["sh", "-c", script], **options)

    def swb_ms():
        return remote.run_ms(laptop, tree, "true")

    samples = {swb_ms: [], rsync_ms: []}
    report(f"{len(names):,} files, first time", swb_ms(), rsync_ms())
    for _ in range(rounds):
        for tool, times in samples.items():
            remote.edit(changed)
            times.append(tool())
    for path in changed:
        assert (ssh.home / path.relative_to(laptop.home)).read_bytes() == path.read_bytes()
    remote.check_arrived(laptop, tree, changed)
    medians = (latency("", times).value for times in samples.values())
    report(f"{len(names):,} files, 3 changed", *medians)


def report(work, ours_ms, theirs_ms):
    print(f"{work:<28}{ours_ms:>10.0f}{theirs_ms:>10.0f}{theirs_ms / ours_ms:>9.1f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.peers.rsync", description=__doc__)
    parser.add_argument("trees", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    isolate()
    with Mesh() as mesh, warm_ssh(mesh.folder / "ssh") as ssh:
        laptop, _ = remote.allowed_pair(mesh)
        print(f"{'work (ms)':<28}{'swb':>10}{'rsync':>10}{'swb is':>10}")
        for tree in args.trees:
            compare(laptop, ssh, tree.resolve(), args.rounds)
