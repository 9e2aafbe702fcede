"""Real harnesses, wired once, on a machine that lets a colleague in on one project."""

import json

import pytest

from tests.harnesses.programs import PROGRAMS
from tests.harnesses.sandbox import until
from tests.helpers import files_holding
from tests.mock_models import Call, Reply


def swb(account, *args):
    return json.loads(account.run("swb", *args).stdout)


@pytest.mark.long
@pytest.mark.parametrize("harness", PROGRAMS)
def test_a_session_in_an_assigned_folder_is_in_that_mesh_alone(desks, harness):
    desk, colleague = desks("alpha"), desks("bravo")
    program, account, models = desk.install(harness), desk.account, desk.models
    colleague.host.start()
    assert swb(account, "mesh", "assign", "team")["meshes"][1]["folders"] == [str(account.project)]
    (private := account.project / "private").mkdir()
    swb(account, "mesh", "assign", "default", "private")
    colleague.host.call("join", code=swb(account, "invite")["code"])

    terminal = desk.open(harness)
    send = "swb send operator@bravo -m from-afar"
    call = program.shell(f"cd private && {send}")
    if harness == "codex":  # It would run both commands in its sandbox.
        call = Call("exec_command", {"cmd": send, "workdir": str(private)})
    models.script(Reply(calls=[call]))
    terminal.submit("start work")
    assert "You are project@alpha" in models.wait_for("start work").text
    (mail,) = colleague.host.call("inbox", me="operator", wait_seconds=55)["messages"]
    assert mail["body"] == "from-afar" and mail["from"].startswith(f"{harness}:alpha:")

    colleague.session(activity="idle", project="project")
    models.script(program.replying("through the tool"))
    asker = colleague.host.register("asker", harness="script")
    colleague.host.call("send", from_=asker, to="project", body="are you there?")
    if not colleague.session()["wakeable"]:
        terminal.submit("go on")
    (answer,) = colleague.host.call("inbox", me=asker, wait_seconds=55)["messages"]
    assert answer["body"] == "through the tool"

    assert desk.roster() == []
    for word in (mail["from"].split(":")[3], str(account.project), "from-afar"):
        assert not files_holding(desk.host.state_dir, word)


@pytest.mark.long
def test_one_codex_server_has_threads_of_two_meshes(desk):
    desk.install("codex")
    account, private = desk.account, desk.account.home / "private"
    swb(account, "mesh", "assign", "team")
    desk.open("codex")
    until(lambda: swb(account, "peers")["peers"], "the thread did not join the team's mesh")
    private.mkdir()
    trust = f'\n[projects."{private}"]\ntrust_level = "trusted"\n'
    account.write(".codex/config.toml", desk.read(".codex/config.toml") + trust)
    terminal = desk.open("codex", *PROGRAMS["codex"].interactive, "--cd", str(private))
    assert "You are private@alpha" in desk.prompt(terminal, "start work").text
    assert [peer["name"] for peer in desk.roster()] == ["private"]
    assert [peer["name"] for peer in swb(account, "peers")["peers"]] == ["project"]
    assert not files_holding(account.home / ".local/state/swb.team", str(private))


def test_assigning_and_removing(desk):
    desk.host.start()
    account, project = desk.account, str(desk.account.project)
    (account.project / "src").mkdir()
    made = json.loads(account.run("env", "-C", "src", "swb", "mesh", "assign", "Team").stdout)
    assert [(m["name"], m["folders"]) for m in made["meshes"]] == [
        ("default", []),
        ("team", [project]),
    ]
    assert "ok   mesh: team" in desk.doctor()
    assert swb(account, "hosts")["hosts"][0]["id"] != desk.host.call("hosts")["hosts"][0]["id"]
    for wrong, why in [(["a/b"], "not a mesh's name"), (["team", "nowhere"], "no folder")]:
        refused = account.run("swb", "mesh", "assign", *wrong, check=False)
        assert refused.returncode == 3 and why in refused.stdout + refused.stderr

    # Wiring is for every mesh, wherever it is done.
    account.run("swb", "--mesh", "team", "install", "gemini")
    assert "swb.team" not in desk.read(".local/share/swb/bin/swb")

    assert swb(account, "mesh", "assign", "default", "src")["meshes"][0]["folders"]
    (account.project / "src").rmdir()
    assert f"FAIL mesh: {project}/src is gone" in desk.doctor()
    assert swb(account, "mesh", "assign", "default", "src")["notes"] == []
    everything = swb(account, "uninstall", "--all", "--dry-run")
    assert everything["data"][:2] == [str(desk.host.state_dir), f"{desk.host.state_dir}.team"]

    removed = swb(account, "mesh", "remove", "team")
    assert removed["data"] == [f"{desk.host.state_dir}.team"]
    assert not (account.home / ".local/state/swb.team/agentd.sock").exists()
    assert "mesh" not in swb(account, "peers")
