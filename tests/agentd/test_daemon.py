"""Starting and stopping agentd, its settings, and the command line."""

import json
import os
import pty
import signal
import socket
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import pytest

from swb import settings
from swb.catalog import OPERATIONS
from swb.machine import state
from swb.machine.scratch import SWB, wait_until
from swb.protocol.errors import DaemonFailed, InvalidArgument
from swb.thin.command import THIN_VERBS


@contextmanager
def stopped_afterwards(host):
    """For a daemon that a client starts, which is not our child."""
    try:
        yield host
    finally:
        if pid := state.running_pid(host.state_dir):
            os.kill(pid, signal.SIGKILL)


def daemons_of(host):
    def is_ours(process):
        try:
            return process.environ().get("SWB_STATE_DIR") == str(host.state_dir)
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


def test_exit_codes_tell_usage_from_refusal(solo):
    assert solo.swb("send").returncode == solo.swb("inbox", "--wait", "soon").returncode == 2
    refused = solo.swb("send", "nobody", "-m", "hello")
    assert (refused.returncode, json.loads(refused.stdout)["code"]) == (3, "unknown_recipient")
    assert solo.swb("hosts", "remove", "nowhere").returncode == 3
    assert solo.swb("peers", SWB_BROKER_URL=solo.url, SWB_TOKEN="wrong").returncode == 3


def test_standard_input_as_editors_save_it_is_sent_clean_and_other_bytes_are_refused(solo):
    def send(stdin):
        command = [*SWB, "send", "operator"]
        return json.loads(
            subprocess.run(command, input=stdin, env=solo.env, capture_output=True).stdout
        )

    assert send(b"\xef\xbb\xbfline one\r\nline two\r\n")["body"] == "line one\nline two"
    assert "UTF-8" in send("é".encode("latin-1"))["error"]


def test_a_terminal_gets_a_table_in_which_peers_text_is_only_text(solo):
    solo.register("painter", summary="[red]markup[/red] \x1b]0;title\x07")
    primary, secondary = pty.openpty()
    subprocess.run([*SWB, "peers"], env={**solo.env, "NO_COLOR": "1"}, stdout=secondary, check=True)
    output = os.read(primary, 65536).decode()
    os.close(primary)
    os.close(secondary)
    assert "SESSION" in output and "painter@solo" in output and "[red]markup[/red]" in output
    assert "\x1b" not in output and "\x07" not in output


def test_watch_prints_each_change_as_a_line_of_json(solo):
    solo.call("send", from_="operator", to="operator", body="watched")
    command = [*SWB, "watch", "--after", "0", "--kind", "mail.sent"]
    with subprocess.Popen(command, env=solo.env, stdout=subprocess.PIPE) as watch:
        try:
            bodies = (json.loads(line)["event"]["envelope"]["body"] for line in watch.stdout)
            assert "watched" in bodies
        finally:
            watch.terminate()


def test_the_thin_client_forwards_exactly_the_thin_verbs():
    assert {op.verb.words for op in OPERATIONS.values() if op.verb and op.verb.thin} == THIN_VERBS


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path):
    config = tmp_path / "config.toml"
    config.write_bytes(b'\xef\xbb\xbfhost = "file"\r\n\r\nSend-Burst = 7\r\nlisten = "off"\r\n')
    environ = {"SWB_STATE_DIR": str(tmp_path), "SWB_HOST": "env", "SWB_SEND_BURST": " 9 "}
    chosen = settings.load(environ, host="flag")
    assert (chosen.host, chosen.send_burst, chosen.listen) == ("flag", 9, "off")
    with pytest.raises(InvalidArgument, match="SWB_SEND_BURST"):
        settings.load({**environ, "SWB_SEND_BURST": "lots"})
    config.write_text("send_brust = 1")
    with pytest.raises(InvalidArgument, match="Closest match: 'send_burst'"):
        settings.load(environ)
