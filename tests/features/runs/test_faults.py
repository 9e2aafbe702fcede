"""Runs whose link is cut, or whose daemons die."""

import os
import shutil
import signal
import threading

import psutil
import pytest

from swb.machine.scratch import join, wait_linked, wait_until
from tests.features.runs.conftest import Project, allow, finish, wait_ended
from tests.mesh.conftest import row, site, start  # noqa: F401

pytestmark = pytest.mark.long


@pytest.fixture
def relayed(site):  # noqa: F811
    """Killing the relay cuts the only way between the other two."""
    laptop, relay, server = start(*site.lan("laptop", "relay", "server", SWB_DISCOVERY="off"))
    laptop.net.cut(server.net)
    join(laptop, relay)
    server.call("join", code=relay.call("invite")["code"])
    wait_until(
        lambda: len(laptop.call("hosts")["hosts"]) == 3 and row(laptop, "server")["connected"]
    )
    allow(server, laptop)
    return Project(laptop), relay, server


def test_cuts_lose_no_input_or_output_and_run_nothing_twice(relayed, tmp_path):
    project, relay, server = relayed
    # The first cut comes in the middle of the tree.
    (project.root / "large").write_bytes(large := os.urandom(40_000_000))
    client = project.start(f"echo ran >> {tmp_path}/log; cat large -")
    wait_until(lambda: any(server.state_dir.glob("runs/swb-*/file")), "the tree to start arriving")
    relay.kill(), relay.start()
    data, received = os.urandom(30_000_000), b""
    threading.Thread(target=lambda: (client.stdin.write(data), client.stdin.close())).start()
    for _ in range(3):
        received += client.stdout.read(20_000_000)
        relay.kill()
        relay.start()
    assert received + client.stdout.read() == large + data
    assert client.wait(60) == 0 and (tmp_path / "log").read_text() == "ran\n"


def test_what_happens_during_a_cut_is_learned_after_it(relayed, tmp_path):
    project, relay, _ = relayed
    script = f"echo $$; until [ -e {tmp_path}/go ]; do sleep 0.02; done; echo late | tee x; exit 9"
    ends = project.start("--get", "x", script, bufsize=0)
    ending_pid = int(ends.stdout.readline())
    left, left_pid = project.hold()
    relay.kill()
    wait_until(lambda: not row(project.laptop, "server")["connected"])
    (tmp_path / "go").touch()
    wait_ended(ending_pid)
    left.send_signal(signal.SIGINT)
    assert left.wait(60) == 130 and b"will be ended" in left.stderr.read()
    assert psutil.pid_exists(left_pid)
    relay.start()
    assert finish(ends) == (9, b"late\n", b"") and (project.root / "x").exists()
    wait_ended(left_pid)


def test_the_death_of_either_daemon_ends_the_command_and_is_reported(mesh, tmp_path):
    laptop, server = mesh.joined("laptop", "server")
    allow(server, laptop)
    project = Project(laptop)
    for host, said in [(server, b"was not run again"), (laptop, b"agentd on this host stopped")]:
        client, pid = project.hold(first=f"echo ran >> {tmp_path}/{host.name}; echo mess > a.txt")
        host.kill(), host.start()
        assert client.wait(60) == 125 and said in client.stderr.read()
        wait_ended(pid)
        assert (tmp_path / host.name).read_text() == "ran\n"
        wait_linked(laptop, server)
        assert project.output("cat a.txt") == "one\n"
    server.stop()
    wait_until(lambda: not row(laptop, "server")["connected"])
    code, _, errors = project.run("true")
    assert code == 125 and b"nothing was run" in errors


def test_a_command_that_ignores_ctrl_c_is_ended_anyway(project):
    (once, once_pid), (twice, twice_pid) = (
        project.hold(first="trap 'echo no' INT", then="while :; do sleep 1; done") for _ in "12"
    )
    for client in (once, twice):
        client.send_signal(signal.SIGINT)
    assert twice.stdout.readline() == b"no\n"
    twice.send_signal(signal.SIGINT)
    assert (twice.wait(60), once.wait(60)) == (130, 143)
    wait_ended(once_pid), wait_ended(twice_pid)


def test_memory_stays_flat_under_a_reader_that_lags(project, pair):
    daemons = [psutil.Process(host.process.pid) for host in pair]
    project.output("true")
    before = [each.memory_info().rss for each in daemons]
    client, size, growth = project.start(["head", "-c", "300000000", "/dev/zero"]), 0, 0
    while data := client.stdout.read(1_000_000):
        size += len(data)
        now = [each.memory_info().rss for each in daemons]
        growth = max(growth, *(after - was for after, was in zip(now, before, strict=True)))
    assert size == 300_000_000 and growth < 40_000_000


def test_copies_are_bounded_and_lost_ones_are_made_again(mesh):
    laptop, server = mesh.joined("laptop", "server", SWB_RUN_COPIES="2")
    allow(server, laptop)
    projects = [Project(laptop) for _ in range(3)]
    copies = [each.output("mkdir -p build/d; chmod 500 build; pwd").strip() for each in projects]
    wait_until(lambda: [os.path.exists(copy) for copy in copies] == [False, True, True])  # noqa: PTH110

    server.stop()
    os.utime(f"{copies[1]}/..", (0, 0))
    wait_linked(laptop, server.start())
    wait_until(lambda: len(list(server.state_dir.glob("runs/copies/*"))) == 1)

    # The laptop still believes that the server holds its tree.
    server.stop()
    shutil.rmtree(server.state_dir / "snapshots")
    wait_linked(laptop, server.start())
    projects[2].write({"a.txt": "again\n"})
    assert projects[2].output("cat a.txt src/b.txt") == "again\ntwo\n"


def test_a_full_disk_there_is_reported_in_the_middle_of_the_tree(mesh):
    laptop, server = mesh.add("laptop"), mesh.add("server")
    (runs := server.state_dir / "runs").mkdir(parents=True)
    script = 'mount -t tmpfs -o size=2m small "$0" && exec "$@"'
    server.command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        runs,
        *server.command,
    ]
    join(*start(laptop, server))
    allow(server, laptop)
    project = Project(laptop)
    (project.root / "large").write_bytes(os.urandom(20_000_000))
    code, _, errors = project.run("true")
    assert code == 125 and b"On server" in errors and b"No space left" in errors
    (project.root / "large").unlink()
    assert project.output("cat a.txt") == "one\n"
