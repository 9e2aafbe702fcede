from swb.machine.scratch import wait_until
from swb.system import processes


def test_a_child_that_ignores_the_request_to_end_is_killed(tmp_path):
    log = tmp_path / "log"
    child = processes.start(["sh", "-c", "trap '' TERM; echo ready; exec sleep 600"], log)
    wait_until(lambda: "ready" in log.read_text())
    started = processes.started(child.pid)
    assert processes.is_running(child.pid, started)
    processes.end(child.pid, timeout_s=1)
    assert not processes.is_running(child.pid, started)
    child.wait()


def test_a_watchdog_acts_when_its_input_ends(tmp_path):
    (mess := tmp_path / "mess").touch()
    with processes.watchdog('read -r _; rm -- "$0"', str(mess)):
        assert mess.exists()
    assert not mess.exists()
