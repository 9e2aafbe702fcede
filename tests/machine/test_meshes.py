"""One machine in two meshes. Each test works in folders whose names must stay in one of them."""

import asyncio
import json
import os
import subprocess
import sys
from itertools import count

import pytest

from swb.client import Client
from swb.machine.scratch import Host, wait_until
from swb.protocol.errors import SwbError
from swb.system.meshes import Meshes
from tests.helpers import files_holding

_serial = count(1)


class Machine:
    def __init__(self, root):
        self.home = root / "home"
        self.default, self.team = (self._host(root, name) for name in ("swb", "swb.team"))
        self.env = {k: v for k, v in self.default.env.items() if k != "SWB_STATE_DIR"}
        (self.home / "work").mkdir()
        (self.home / ".local/share/swb").mkdir(parents=True)
        (self.home / ".local/share/swb/meshes").write_text(f"team\t{self.home}/work\n")

    def _host(self, root, folder):
        host = Host("laptop", root)
        host.state_dir, host.log = self.home / ".local/state" / folder, root / f"{folder}.log"
        host.env["SWB_STATE_DIR"] = str(host.state_dir)
        host.launch()
        return host

    def repo(self, inside):
        folder = self.home / inside / f"project-{next(_serial)}-x"
        self.git(self.home, "init", "-q", folder)
        self.git(folder, "remote", "add", "origin", f"https://example.com/acme/{folder.name}")
        return folder

    def git(self, cwd, *args):
        who = ["-c", "user.name=swb", "-c", "user.email=swb@example.com"]
        subprocess.run(["git", *who, *args], cwd=cwd, env=self.env, check=True)

    def swb(self, cwd, *args, stdin="", **env):
        command, env = [sys.executable, "-m", "swb", *args], self.env | env
        return subprocess.run(
            command, cwd=cwd, env=env, input=stdin, capture_output=True, text=True
        )


class Session:
    def __init__(self, machine, folder, **env):
        number = next(_serial)
        self.machine, self.id = machine, f"session-{number}-x"
        self.env = {"SWB_HARNESS_PID": str(5_000_000 + number), **env}
        self.hook(folder, "SessionStart", source="startup")

    def hook(self, folder, event, run_in=None, **fields):
        payload = json.dumps({"session_id": self.id, "cwd": str(folder), **fields})
        done = self.machine.swb(
            run_in or folder, "hook", "claude", event, stdin=payload, **self.env
        )
        return done.stdout

    def shell(self, folder, *args):
        return self.machine.swb(folder, *args, CLAUDE_CODE_SESSION_ID=self.id)

    def entry(self, host):
        peers = host.call("peers", all=True)["peers"]
        return next((peer for peer in peers if peer["agent_id"].endswith(self.id)), None)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("m").resolve())
    try:
        machine.default.start(), machine.team.start()
        yield machine
    finally:
        machine.default.stop(), machine.team.stop()
    assert "Traceback" not in machine.default.log.read_text() + machine.team.log.read_text()


@pytest.mark.parametrize("own", ["team", "default"])
def test_a_session_that_wanders_stays_in_its_mesh_and_tells_it_nothing(machine, own):
    ours, theirs = machine.team, machine.default
    here, there = machine.repo("work"), machine.repo("private")
    if own == "default":
        ours, theirs, here, there = theirs, ours, there, here
    mail, title = f"from-afar-{own}", f"a full command in {own}"  # The meshes are shared.
    session = Session(machine, here)
    assert session.entry(ours)["project"] == here.name

    session.hook(there, "UserPromptSubmit", prompt="hello")
    edit = {"tool_name": "Write", "tool_input": {"file_path": str(there / "a.py")}}
    assert session.hook(there, "PreToolUse", **edit) == ""
    (there / "a.py").touch()
    ours.call("send", from_="operator", to=here.name, body="for-this-mesh")
    assert "for-this-mesh" in session.hook(there, "PostToolUse")
    assert "You are" in session.hook(there, "SessionStart", source="compact")
    assert session.shell(there, "send", "operator", "-m", mail).returncode == 0
    assert json.loads(session.shell(there, "peers").stdout)["mesh"] == own
    refused = session.shell(there, "claim", "./a.py")
    assert refused.returncode == 3 and "belongs to the mesh" in refused.stdout + refused.stderr
    assert session.shell(there, "task", "create", title, "--json").returncode == 0

    assert session.entry(ours)["project"] == here.name
    assert files_holding(ours.state_dir, mail)
    assert not files_holding(ours.state_dir, there.name)
    for word in (session.id, here.name, mail, title):
        assert not files_holding(theirs.state_dir, word)


def test_a_hook_that_is_run_elsewhere_goes_by_its_payload(machine):
    session = Session(machine, machine.repo("private"))
    session.id += "-next"
    session.env["SWB_HARNESS_PID"] += "0"
    session.hook(machine.repo("work"), "SessionStart", run_in=machine.home)
    assert session.entry(machine.team) and not session.entry(machine.default)


def test_wiring_that_names_the_wrong_mesh_joins_none(machine):
    folder = machine.repo("private")
    session = Session(machine, folder, SWB_STATE_DIR=str(machine.team.state_dir))
    assert not session.entry(machine.team) and not session.entry(machine.default)
    failure = machine.team.state_dir / "hook-failure"
    assert "belongs to the mesh default" in failure.read_text()
    failure.unlink()
    assert not files_holding(machine.team.state_dir, folder.name)


def test_a_script_in_another_meshs_folder_is_registered_without_it(machine):
    folder = machine.repo("private")
    me = machine.team.register("nightly", harness="script", cwd=str(folder))
    with pytest.raises(SwbError, match="belongs to the mesh default"):
        machine.team.call("claim", me=me, subject=str(folder / "a.py"))
    assert not files_holding(machine.team.state_dir, folder.name)


def test_a_person_goes_by_folder_unless_they_name_a_mesh(machine, monkeypatch):
    def mesh(cwd, *args, **env):
        return json.loads(machine.swb(cwd, *args, "peers", **env).stdout)["mesh"]

    async def of_the_client():
        async with Client(machine.env) as client:
            return (await client.call("peers"))["mesh"]

    work = machine.repo("work")
    assert (mesh(work), mesh(machine.home)) == ("team", "default")
    assert mesh(work, CLAUDE_CONFIG_DIR="/nowhere") == "team"
    assert mesh(machine.home, "--mesh", "Team") == mesh(machine.home, SWB_MESH="team") == "team"
    assert mesh(work, "--mesh=default") == "default"
    assert mesh(work, SWB_STATE_DIR=str(machine.default.state_dir)) == "default"
    mistyped = machine.swb(work, "--mesh", "teem", "peers")
    assert mistyped.returncode == 2 and "This machine has default, team" in mistyped.stderr
    monkeypatch.chdir(work)
    assert asyncio.run(of_the_client()) == "team"
    assert machine.team.call("overview")["mesh"] == "team"


def test_a_terminal_is_told_which_mesh_answers(machine):
    ours, terminal = os.openpty()
    command = [sys.executable, "-m", "swb", "peers"]
    subprocess.run(command, cwd=machine.home / "work", env=machine.env, stderr=terminal, check=True)
    assert os.read(ours, 100) == b"Mesh: team\r\n"
    os.close(ours), os.close(terminal)


def test_a_worktree_follows_its_clone(machine):
    clone, linked = machine.repo("work"), machine.home / "elsewhere"
    machine.git(clone, "commit", "-q", "--allow-empty", "-m", "Start")
    machine.git(clone, "worktree", "add", "-q", linked)
    session = Session(machine, linked)
    wait_until(lambda: session.entry(machine.team).get("project") == clone.name)


def test_while_its_agentd_is_down_a_session_does_not_turn_to_another(machine):
    session, work = Session(machine, machine.repo("private")), machine.repo("work")
    machine.default.stop()
    try:
        session.hook(work, "UserPromptSubmit", prompt="hello")
        assert "swb --mesh default up" in session.shell(work, "peers").stderr
        assert not session.entry(machine.team)
        assert Session(machine, work).entry(machine.team)
        assert machine.swb(work, "peers", CLAUDE_CONFIG_DIR="/nowhere").returncode == 0
    finally:
        machine.default.start()


@pytest.mark.parametrize("saved", ["{}", "\ufeff{}", "\r\n{}\r\n\r\n"])
def test_the_nearest_assignment_decides(tmp_path, saved):
    lines = ["Team\t/src/", "default\t/src/mine", "club\t/src/mine/a b", "empty"]
    (tmp_path / ".local/share/swb").mkdir(parents=True)
    text = saved.format(("\r\n" if "\r" in saved else "\n").join(lines))
    (tmp_path / ".local/share/swb/meshes").write_bytes(text.encode())
    (tmp_path / "second/.jj").mkdir(parents=True)
    (tmp_path / "second/.jj/repo").write_text("/src/api/.jj/repo")
    meshes = Meshes({"HOME": str(tmp_path)})
    assert meshes.names == ["default", "team", "club", "empty"]
    expected = {
        "/src": "team",
        "/src/api/x": "team",
        "/src2": "default",
        "/src/mine/x": "default",
        "/src/mine/a b/c": "club",
        "/": "default",
        f"{tmp_path}/second/lib": "team",
        f"{tmp_path}/.local/state/swb.club/worktrees/a": "club",
    }
    assert {path: meshes.of(path) for path in expected} == expected
