"""Starting and stopping agentd."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil

from swb.machine import state
from swb.machine.scratch import wait_until
from swb.protocol.errors import DaemonFailed


@contextmanager
def stopped_afterwards(host):
    """For a daemon that a client starts, which is not our child."""
    try:
        yield host
    finally:
        if pid := state.running_pid(host.state_dir):
            os.kill(pid, signal.SIGKILL)


def daemons_of(host):
    log = str(host.state_dir.resolve() / "agentd.log")

    def is_ours(process):
        try:
            return log in (file.path for file in process.open_files())
        except psutil.Error:
            return False

    processes = psutil.process_iter(["cmdline"])
    return [p.pid for p in processes if "serve" in (p.info["cmdline"] or ()) and is_ours(p)]


def test_racing_clients_start_one_daemon_and_none_after_down(mesh):
    with stopped_afterwards(mesh.add("raced")) as host, ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: host.swb("peers"), range(4)))
        assert [(r.returncode, json.loads(r.stdout)["peers"]) for r in results] == [(0, [])] * 4
        wait_until(lambda: daemons_of(host) == [state.running_pid(host.state_dir)], "one daemon")
        second = host.swb("serve")
        assert second.returncode == 1 and "already running" in second.stderr
        assert host.swb("down").returncode == 0
        refused = host.swb("peers")
        assert refused.returncode == 1 and "swb up" in refused.stderr
        assert state.running_pid(host.state_dir) is None


def test_a_daemon_that_a_session_starts_gets_none_of_its_harness_s_variables(mesh):
    secrets = ["CLAUDE_CODE_MESSAGING_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "CODEX_API_KEY"]
    with stopped_afterwards(mesh.add("started")) as host:
        assert host.swb("peers", PIP_QUIET="1", **dict.fromkeys(secrets, "dummy")).returncode == 0
        inherited = psutil.Process(state.running_pid(host.state_dir)).environ().keys()
    assert "PIP_QUIET" in inherited and inherited.isdisjoint(secrets)


def test_sigterm_stops_it_cleanly_with_a_long_poll_open(mesh):
    host = mesh.add("x" * 60).start()  # The name makes the path too long for a Unix socket.
    (host.state_dir / "agentd.sock").resolve(strict=True)
    with ThreadPoolExecutor() as pool:
        polling = pool.submit(host.call, "inbox", me="operator", wait_seconds=55)
        host.call("peers")
        assert host.stop() == 0
        assert isinstance(polling.exception(), DaemonFailed)
    assert not (host.state_dir / "agentd.sock").is_symlink()


def test_a_newer_database_is_refused_untouched(mesh):
    host = mesh.add("newer")
    host.state_dir.mkdir()
    with closing(sqlite3.connect(host.state_dir / "swb.db")) as db:
        db.executescript("CREATE TABLE future (x); PRAGMA user_version = 999")
    before = (host.state_dir / "swb.db").read_bytes()
    for verb in ("serve", "peers"):
        result = host.swb(verb)
        assert result.returncode == 1 and "format 999" in result.stderr
        assert "Traceback" not in result.stderr
    assert (host.state_dir / "swb.db").read_bytes() == before


def test_a_launcher_that_states_identity_works_over_tcp(mesh):
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        api, metrics = (f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second))
    script = f"""
        SWB_LISTEN={api} SWB_METRICS_LISTEN={metrics} swb serve &
        trap "kill $!" EXIT
        set -e
        curl -fs --retry 40 --retry-delay 1 --retry-connrefused -o /dev/null http://{metrics}/metrics
        export SWB_BROKER_URL=http://{api} SWB_PROC_START=any-opaque-stamp
        SWB_SESSION_PID=900001 swb hook claude SessionStart <<< '{{"session_id": "one"}}'
        SWB_SESSION_PID=900002 swb hook codex SessionStart <<< '{{"session_id": "two"}}'
        SWB_AGENT_ID=claude:box:900001:one swb send codex:box:900002:two none <<< "tests are green"
        SWB_AGENT_ID=codex:box:900002:two swb inbox
    """
    result = subprocess.run(["bash", "-c", script], env=mesh.add("box").env, capture_output=True)
    assert result.returncode == 0, result.stderr
    (message,) = json.loads(result.stdout.splitlines()[-1])["messages"]
    assert (message["from"], message["body"]) == ("claude:box:900001:one", "tests are green")
