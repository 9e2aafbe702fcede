import plistlib
import re
import shutil
import stat
import subprocess
import sys
from dataclasses import replace

import pytest

from swb.machine import service as services
from swb.machine import units
from swb.machine.scratch import wait_until
from swb.machine.service import Detached, Launchd, Service, Systemd
from swb.protocol.errors import SwbError
from swb.system import launcher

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


@pytest.mark.parametrize("stamp", ["1.00", "{started}", "{started} another-boot"])
def test_a_reused_pid_is_left_alone_even_if_it_started_as_long_after_boot(service, stamp):
    with subprocess.Popen(["sleep", "120"]) as bystander:
        stamp = stamp.format(started=services._started(bystander.pid))
        (service.folder / "probe.pid").write_text(f"{bystander.pid} {stamp}")
        Detached().stop(service)
        assert bystander.poll() is None
        bystander.kill()


@pytest.fixture(params=[Systemd, Launchd])
def manager(request, service, monkeypatch):
    """It writes real files, but runs no commands: they would reach the real account."""
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)

    monkeypatch.setattr(services, "_run", lambda *words: "")
    return request.param()


def run_unit(unit, home):
    """As its manager would, with next to no environment."""
    if unit.suffix == ".plist":
        command = plistlib.loads(unit.read_bytes())["ProgramArguments"]
    else:
        words = re.search(r"ExecStart=(.*)", unit.read_text())[1].split()
        command = [word.replace("%h", str(home)) for word in words]
    env = {"HOME": str(home), "PATH": "/usr/bin:/bin"}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


def test_a_unit_names_nothing_of_this_machine_and_starts_its_service(manager, service):
    echo = ["sh", "-c", 'printf %s "$0$WORD"', AWKWARD]
    manager.start(replace(service, command=echo, environment={"WORD": AWKWARD}))
    unit = manager._path(service)
    assert not re.search(f"{service.folder}|python|WORD", unit.read_text())
    assert (run_unit(unit, service.folder) or service.log_path.read_text()) == 2 * AWKWARD
    assert stat.S_IMODE(units.definition_path("probe").stat().st_mode) == 0o600

    manager.remove(service)
    assert not unit.exists() and not launcher.folder().exists()


def test_machines_that_share_a_home_start_and_remove_their_services_apart(manager, service):
    manager.start(service)
    ours = units.definition_path("probe")
    shutil.copytree(ours.parent, ours.parent.with_name("services@other"))
    manager.remove(service)
    assert not manager.is_installed(service)
    assert run_unit(manager._path(service), service.folder) == "" and not service.log_path.exists()


def test_a_name_cannot_leave_the_unit_folder(service):
    with pytest.raises(SwbError, match="can't name a service"):
        replace(service, name="../evil")
