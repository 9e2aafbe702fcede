import plistlib
import stat
import subprocess
import sys
from dataclasses import replace

import pytest

from swb.machine.scratch import wait_until
from swb.machine.service import Detached, Service, launchd_plist, systemd_unit
from swb.protocol.errors import SwbError
from tests.netns import require

AWKWARD = 'a "b" \\ 100% $HOME ; \n[Service]'
REPORT = "import os, time; print(os.getpid(), os.environ['WORD'], flush=True); time.sleep(120)"


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    service = Service("probe", "A probe", [sys.executable, "-c", REPORT], tmp_path, {"WORD": "one"})
    yield service
    Detached().remove(service)


def starts(service):
    return service.log_path.read_text().split()[1::2]


def test_a_detached_service_restarts_only_when_its_definition_changes(service):
    manager = Detached()
    manager.start(service)
    manager.start(service)
    wait_until(lambda: starts(service))
    manager.start(replace(service, environment={"WORD": "two"}))
    wait_until(lambda: "two" in starts(service))
    assert starts(service) == ["one", "two"]

    manager.stop(service)
    assert manager.is_installed(service) and not manager.is_running(service)
    manager.remove(service)
    assert not manager.is_installed(service)


def test_a_definition_may_hold_keys_so_it_is_private(service):
    Detached().start(service)
    assert stat.S_IMODE((service.folder / "probe.service").stat().st_mode) == 0o600


def test_a_reused_pid_is_left_alone(service):
    with subprocess.Popen(["sleep", "120"]) as bystander:
        (service.folder / "probe.pid").write_text(f"{bystander.pid} 1.00")
        Detached().stop(service)
        assert bystander.poll() is None
        bystander.kill()


def test_systemd_reads_awkward_words_back_unchanged(service):
    require("systemd-analyze")
    awkward = replace(service, environment={"WORD": AWKWARD})
    unit = service.folder / "awkward.service"
    unit.write_text(systemd_unit(awkward))
    verdict = subprocess.run(
        ["systemd-analyze", "--user", "verify", unit],
        env={"XDG_RUNTIME_DIR": str(service.folder), "SYSTEMD_LOG_LEVEL": "debug"},
        capture_output=True,
        text=True,
    )
    assert verdict.returncode == 0, verdict.stderr
    assert f"Environment: WORD={AWKWARD}\n" in verdict.stdout


def test_the_launchd_agent_holds_awkward_words_unchanged(service):
    agent = plistlib.loads(launchd_plist(replace(service, command=["/bin/echo", AWKWARD])))
    assert agent["ProgramArguments"] == ["/bin/echo", AWKWARD]


def test_a_name_cannot_leave_the_unit_folder(service):
    with pytest.raises(SwbError, match="can't name a service"):
        replace(service, name="../evil")
