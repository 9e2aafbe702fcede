"""Measures hcom and swb in alternating rounds, and prints the ratios.

    python -m tests.peers.hcom [--rounds 3] [--body-bytes 200]

It needs Linux, and `hcom` (0.7.31, from PyPI) and `mosquitto` on PATH. It runs in namespaces with
only loopback, because hcom otherwise checks for updates and relays through public brokers.
"""

import argparse
import json
import os
import pty
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from swb.bench import hooks, mail
from swb.bench.measure import Scale, latency, process_ms
from swb.machine.scratch import wait_until

ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc"]
BROKER_PORT = 18830
SAMPLES = 40

# The start of swb's row, hcom's row, and how many times better swb aims to be.
COMPARISONS = [
    ("send to a waiting receiver, one host", "one host", 5),
    ("send to a waiting receiver, two hosts", "two hosts", 20),
    ("p99 send to a waiting receiver, two hosts", "p99 two hosts", 10),
    ("channel", "two hosts", 12),
    ("durable sends", "sends", None),
    ("hook with no process", "hook", 4),
    ("command hook", "hook", None),
    ("swb send", "send command", None),
]

STAND_IN = """#!/bin/sh
[ "$1" = --version ] && { echo '2.1.358 (Claude Code)'; exit; }
env -0 > "$HOME/launched.part" && mv "$HOME/launched.part" "$HOME/launched" && exec sleep 3600
"""


class Device:
    def __init__(self, home, *names):
        self.home = home
        (home / ".hcom/.tmp/flags").mkdir(parents=True)
        (home / ".hcom/.tmp/flags/update_check").touch()
        path = f"{home}{os.pathsep}{os.environ['PATH']}"
        self.env = {"PATH": path, "HOME": str(home), "HCOM_DIR": f"{home}/.hcom", "TERM": "xterm"}
        for name in names:
            self.run("start", "--as", name)

    def run(self, *args):
        options = {"env": self.env, "cwd": self.home, "stdin": subprocess.DEVNULL}
        return subprocess.check_output(["hcom", *args], text=True, **options)

    def sending(self, sender, to, body):
        return ["hcom", "send", "--name", sender, f"@{to}", "--quiet", "--", body]

    def deliveries(self, target, to, body):
        samples = []
        for _ in range(SAMPLES):
            listen = ["hcom", "listen", "--name", "bobby", "--json", "--timeout", "15"]
            with subprocess.Popen(listen, env=target.env, stdout=subprocess.PIPE) as listener:
                time.sleep(0.1)
                started = time.perf_counter()
                with subprocess.Popen(self.sending("alice", to, body), env=self.env):
                    assert json.loads(listener.stdout.readline())["text"] == body
                    samples.append((time.perf_counter() - started) * 1000)
        return latency("", samples)

    def hooked_environment(self):
        """hcom's hooks work only in a harness that it launched, so it launches a stand-in."""
        (self.home / "claude").write_text(STAND_IN)
        (self.home / "claude").chmod(0o755)
        self._terminal, inner = pty.openpty()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], inner)
        subprocess.Popen(["hcom", "claude", "--go"], env=self.env, cwd=self.home, **streams)
        wait_until((self.home / "launched").exists, "hcom to launch the stand-in")
        entries = (self.home / "launched").read_text().rstrip("\0").split("\0")
        return {**dict(entry.split("=", 1) for entry in entries), "CLAUDECODE": "1"}


def hcom_round(folder, body):
    found = {}
    alone = Device(folder / "alone", "alice", "bobby")
    found["one host"] = alone.deliveries(alone, "bobby", body).value
    send = alone.sending("alice", "bobby", body)
    found["send command"] = statistics.median(process_ms(send, alone.env) for _ in range(SAMPLES))
    started = time.perf_counter()
    with ThreadPoolExecutor(mail.SENDERS) as pool:
        count = len(list(pool.map(lambda _: process_ms(send, alone.env), range(480))))
    found["sends"] = count / (time.perf_counter() - started)

    hooked = Device(folder / "hooked")
    env = hooked.hooked_environment()
    payload = {"session_id": "one", "cwd": str(folder), "transcript_path": "", "source": "startup"}
    process_ms(["hcom", "sessionstart"], env, json.dumps(payload).encode())
    stdin = json.dumps({**payload, "tool_name": "Bash", "tool_input": {}}).encode()
    hooked.run("send", "--from", "bench", "--", "Is this hook really working?")
    assert b"really working" in subprocess.check_output(["hcom", "post"], env=env, input=stdin)
    found["hook"] = statistics.median(
        process_ms(["hcom", "post"], env, stdin) for _ in range(SAMPLES)
    )

    here, there = Device(folder / "here", "alice"), Device(folder / "there", "bobby")
    offer = here.run("relay", "new", "--broker", f"mqtt://127.0.0.1:{BROKER_PORT}")
    there.run("relay", "connect", re.search(r"relay connect (\S+)", offer)[1])
    remote = wait_until(lambda: re.search(r"bobby:\w+", here.run("list", "--json")), "the relay")[0]
    relayed = here.deliveries(there, remote, body)
    for device in (here, there):
        device.run("relay", "off")
        device.run("relay", "daemon", "stop")
    return {**found, "two hosts": relayed.value, "p99 two hosts": relayed.p99}


def swb_round(scale):
    rows = [*mail.run(scale), *hooks.run(scale)]
    return {row.name: row.value for row in rows} | {f"p99 {row.name}": row.p99 for row in rows}


def compare(rounds, scale):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    ours, theirs = [], []
    with tempfile.TemporaryDirectory(prefix="swb-") as folder:
        config = Path(folder, "mosquitto.conf")
        config.write_text(f"listener {BROKER_PORT} 127.0.0.1\nallow_anonymous true\nuser root\n")
        subprocess.Popen(["mosquitto", "-c", config], stderr=subprocess.DEVNULL)
        for number in range(rounds):
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
            theirs.append(hcom_round(Path(folder, str(number)), scale.body))
            ours.append(swb_round(scale))
    print(f"{'work (ms, or sends a second)':<62}{'swb':>9}{'hcom':>9}{'swb is':>9}{'aim':>6}")
    for start, their_name, aim in COMPARISONS:
        name = next(name for name in ours[0] if name.startswith(start))
        we = statistics.median(each[name] for each in ours)
        they = statistics.median(each[their_name] for each in theirs)
        better = we / they if their_name == "sends" else they / we
        print(f"{name:<62}{we:>9.2f}{they:>9.2f}{better:>8.1f}x{f'{aim}x' if aim else '':>6}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.peers.hcom", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--body-bytes", type=int, default=200)
    args = parser.parse_args()
    if os.getpid() != 1:  # As process 1 of a namespace, whatever we started ends with us.
        command = [*ISOLATE, sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        sys.exit(subprocess.run(command, env={"PATH": os.environ["PATH"]}).returncode)
    compare(args.rounds, Scale(body_bytes=args.body_bytes))
