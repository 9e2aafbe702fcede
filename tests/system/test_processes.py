import os

import psutil
import pytest

from swb.machine import service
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


@pytest.fixture(params=["linux", "macos"])
def step_clock(request, monkeypatch):
    """Gives psutil the start times of one system, and a clock that the test can set."""
    first_boot = boot = 1_700_000_000.0

    def on_linux(process, monotonic=False):
        return 500.0 if monotonic else 500.0 + boot

    def on_macos(process, monotonic=False):
        # As in psutil's `adjust_proc_create_time`, which adds a step of either sign.
        return first_boot + 500 + (0 if monotonic else abs(first_boot - boot))

    def step(seconds):
        nonlocal boot
        boot += seconds

    create_time = on_linux if request.param == "linux" else on_macos
    monkeypatch.setattr(type(psutil.Process()._proc), "create_time", create_time)
    monkeypatch.setattr(psutil, "boot_time", lambda: boot)
    monkeypatch.setattr(psutil, "LINUX", request.param == "linux")
    return step


@pytest.mark.parametrize("seconds", [-2, 2, -5 * 3600])
def test_setting_the_clock_makes_no_process_pass_for_another(step_clock, seconds):
    pid = os.getpid()
    stored_by_release = (1_700_000_500.0, 500.0)
    started, in_pid_file = processes.started(pid), service._started(pid)
    step_clock(seconds)
    assert processes.is_running(pid, started) and processes.is_running(pid, stored_by_release)
    assert service._started(pid) == in_pid_file
    assert not processes.is_running(pid, (started[0] + seconds, started[1] - seconds))
