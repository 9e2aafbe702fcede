"""One machine in two meshes. Each test works in folders whose names must stay in one of them."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from itertools import count

import msgspec
import pytest

from swb import settings
from swb.client import Client
from swb.features.attachments.opening import Bounds, open_file
from swb.features.hosts.shapes import Invitation
from swb.machine.agentd_service import end_agentd
from swb.machine.scratch import Host, wait_until
from swb.protocol.errors import SwbError
from swb.repos.snapshots import Held
from swb.repos.store import Store
from swb.system import variables
from swb.system.meshes import Meshes
from swb.thin import routing
from swb.thin.connection import NoDaemon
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
    assert json.loads(machine.swb(work, "peers", "--mesh", "default").stdout)["mesh"] == "default"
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
        session.hook(work, "SessionStart", source="compact")
        assert "swb --mesh default up" in session.shell(work, "peers").stderr
        assert not session.entry(machine.team)
        assert Session(machine, work).entry(machine.team)
        assert machine.swb(work, "peers", CLAUDE_CONFIG_DIR="/nowhere").returncode == 0
    finally:
        machine.default.start()


def test_nor_does_it_turn_to_one_that_is_slow_to_say_that_it_is_a_stranger(machine, monkeypatch):
    session = Session(machine, machine.repo("private"))
    monkeypatch.chdir(machine.repo("work"))
    payload = json.dumps({"session_id": session.id}).encode()
    machine.default.stop()
    machine.team.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(NoDaemon, match="may belong to the mesh default"):
            routing.choose(machine.env, ["claude", "Stop"], payload)
    finally:
        machine.team.process.send_signal(signal.SIGCONT)
        machine.default.start()


def test_while_both_are_down_a_session_does_not_join_the_one_that_it_starts(machine):
    session, work = Session(machine, machine.repo("private")), machine.repo("work")
    machine.default.stop(), machine.team.stop()
    try:
        assert "swb --mesh default up" in session.shell(work, "peers").stderr
        assert not session.entry(machine.team)
    finally:
        end_agentd(machine.team.state_dir)
        machine.default.launch(), machine.team.start(), machine.default.start()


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


def test_a_home_behind_a_link_has_the_same_meshes(tmp_path):
    (tmp_path / "real/.local/state/swb.team").mkdir(parents=True)
    (tmp_path / "real/.local/share/swb").mkdir(parents=True)
    (tmp_path / "real/.local/share/swb/meshes").write_text("team\n")
    (tmp_path / "home").symlink_to("real")
    meshes = Meshes({"HOME": f"{tmp_path}/home/"})
    assert meshes.of(f"{tmp_path}/real/.local/state/swb.team/snapshots/worktrees/a") == "team"
    assert meshes.label(f"{tmp_path}/home/.local/state/swb.team") == "team"


def test_a_database_named_in_the_shell_is_only_the_default_meshs(machine):
    environ = machine.env | {"SWB_DB_PATH": "/data/swb.db"}
    assert str(settings.load(environ).database) == "/data/swb.db"
    assert settings.load(environ | {"SWB_MESH": "team"}).database.parent == machine.team.state_dir


def test_an_invite_says_which_mesh_it_opens(machine):
    invite = json.loads(machine.swb(machine.home / "work", "invite").stdout)
    assert invite["mesh"] == "team" and "of the mesh team" in invite["warning"]
    assert "swb mesh assign team" in str(list(msgspec.convert(invite, Invitation).view()))
    assert machine.default.call("hosts")["mesh"] == "default"


def test_a_session_in_another_meshs_folder_must_name_the_mesh_to_invite_to(machine):
    session, work = Session(machine, machine.repo("private")), machine.repo("work")
    refused = session.shell(work, "invite")
    assert refused.returncode and "swb --mesh team invite" in refused.stderr


def test_the_option_wins_over_a_broker_and_a_text_is_not_an_option(machine):
    done = machine.swb(machine.home, "--mesh=team", "peers", SWB_BROKER_URL=machine.default.url)
    assert json.loads(done.stdout)["mesh"] == "team"
    sent = json.loads(machine.swb(machine.home / "work", "send", "operator", "-m", "--help").stdout)
    assert machine.team.call("status", msg_id=sent["msg_id"])


def test_a_teammate_is_not_started_in_another_meshs_folder(machine):
    folder, lead = machine.repo("private"), machine.team.register("lead")
    (machine.team.state_dir / "config.toml").write_text(f'[workers.w]\ndir = "{folder}"\n')
    machine.team.call("team_create", me=lead, team="crew")
    for given in ({"model": "ollama:none", "cwd": str(folder)}, {"profile": "w"}):
        with pytest.raises(SwbError, match=r"another mesh|belongs to the mesh"):
            machine.team.call("team_add", me=lead, name="helper", **given)
    (machine.team.state_dir / "config.toml").unlink()
    assert not files_holding(machine.team.state_dir, folder.name)


@pytest.fixture
def mixed(machine, monkeypatch):
    """A checkout of the team's, whose folder `own` is not."""
    monkeypatch.setenv("HOME", str(machine.home))
    root = machine.repo("work")
    (root / "own").mkdir()
    (root / "own/plan.txt").touch()
    with (machine.home / ".local/share/swb/meshes").open("a") as assignments:
        assignments.write(f"default\t{root}/own\n")
    return root


def test_a_session_attaches_no_file_of_another_meshs_folder(machine, mixed):
    with pytest.raises(SwbError, match="another mesh"):
        open_file("own/plan.txt", str(mixed), Bounds(str(mixed), str(machine.team.state_dir)))


def test_no_tree_is_sent_with_another_meshs_folder_in_it(machine, mixed, tmp_path):
    def check(root):
        source = Store(tmp_path / "store", private=machine.team.state_dir).source(root)
        source.pack(source.take(), Held(), tmp_path / "pack")

    with pytest.raises(SwbError, match="another mesh"):
        check(mixed)
    (mixed / ".gitignore").write_text("own\n")
    check(mixed)
    machine.git(mixed, "add", "--force", "own")
    machine.git(mixed, "commit", "-q", "-m", "Start")
    machine.git(mixed, "worktree", "add", "-q", linked := mixed.with_suffix(".linked"))
    for root in (mixed, linked):
        with pytest.raises(SwbError, match="another mesh"):
            check(root)


def test_a_command_that_outlives_its_run_pins_no_mesh(machine, monkeypatch):
    monkeypatch.setenv("HOME", str(machine.home))
    of_agentd = machine.team.env | {"SWB_MESH": "team"}
    given = variables.unpinned(of_agentd, str(machine.team.state_dir))
    assert not {"SWB_MESH", "SWB_STATE_DIR"} & set(given)
    assert variables.unpinned(of_agentd, "/srv/swb")["SWB_STATE_DIR"] == "/srv/swb"


def test_run_tells_a_token_why_not_in_words(machine):
    token = machine.team.call("token_create", name="box")
    assert token["mesh"] == "team"
    env = {"SWB_BROKER_URL": machine.team.url, "SWB_TOKEN": token["token"]}
    refused = machine.swb(machine.home, "run", "--on", "server", "true", **env)
    assert refused.returncode == 125
    assert refused.stderr.startswith("swb: An agent's token") and "`swb run`" in refused.stderr
