"""What the roster says of a session follows what the session does."""

import json
import sqlite3
from contextlib import closing

import pytest

from swb.machine.scratch import wait_until
from tests.harnesses.fakes import Hooks
from tests.repos.repositories import add_submodule, commit, git, make_repo


def wait_listed(host, agent_id, **wanted):
    def is_listed():
        (peer,) = [each for each in host.call("peers")["peers"] if each["agent_id"] == agent_id]
        return {key: peer.get(key) for key in wanted} == wanted

    wait_until(is_listed, f"the roster to say {wanted}")


@pytest.mark.long
def test_an_idle_sessions_checkout_is_followed_and_then_nothing_is_logged(mesh, tmp_path):
    host = mesh.add("solo").start()
    root, plain = make_repo(tmp_path / "api"), tmp_path / "plain"
    plain.mkdir()
    moved, other = (host.register(each.name, cwd=str(each)) for each in (root, plain))
    git(root, "switch", "-c", "login")
    git(root, "remote", "set-url", "origin", "example.com:acme/shop")
    wait_listed(host, moved, project="shop", branch="login")

    before = len(logged(host))
    git(plain, "init", "-b", "main")
    wait_listed(host, other, project="plain", branch="main")
    git(plain, "switch", "-c", "later")
    wait_listed(host, other, branch="later")
    assert logged(host)[before:] == ["repo.seen", "mailbox.bound", "mailbox.bound"]


def logged(host):
    host.call("heartbeat", me="operator", summary="")  # Answered once earlier writes are stored.
    with closing(sqlite3.connect(f"file:{host.state_dir}/swb.db?mode=ro", uri=True)) as db:
        return [json.loads(body)["kind"] for (body,) in db.execute("SELECT body FROM events")]


def test_a_session_is_followed_to_another_checkout_and_model(solo, tmp_path):
    root = commit(make_repo(tmp_path / "api"))
    session = Hooks(solo, cwd=root)
    git(root, "worktree", "add", "-b", "fix", root / ".claude/worktrees/fix")
    session.run("UserPromptSubmit", cwd=f"{root}/.claude/worktrees/fix", model="second")
    wait_listed(solo, session.id, project="api", branch="fix", model="second")
    web = make_repo(tmp_path / "web", "example.com:acme/web")
    session.run("Stop", cwd=str(web))
    wait_listed(solo, session.id, project="web", branch="main", model="second")
    assert solo.call("claim", me=session.id, subject="a.py")["subject"] == "web:a.py"


def test_a_step_into_a_subfolder_or_by_a_subagent_is_no_move(solo, tmp_path):
    root = make_repo(tmp_path / "shop", "example.com:acme/shop")
    add_submodule(root, commit(make_repo(tmp_path / "lib", None)), "vendor/lib")
    session = Hooks(solo, cwd=root)
    elsewhere = str(make_repo(tmp_path / "elsewhere"))
    session.run("PostToolUse", cwd=elsewhere, model="small", agent_id="helper")
    for folder in ("vendor", "vendor/lib"):
        session.run("Stop", cwd=f"{root}/{folder}", model=folder)
        wait_listed(solo, session.id, project="shop", model=folder)
        assert solo.call("claim", me=session.id, subject="a.py")["subject"] == "shop:a.py"


@pytest.mark.parametrize(
    ("folder", "name"),
    [("図書館", "tushuguan"), ("時計", "shiji"), ("Проект", "proekt"), ("cafe\u0301", "cafe")],
)
def test_a_session_is_named_after_its_project_in_any_script(solo, tmp_path, folder, name):
    fields = {"harness": "claude", "session_id": name, "pid": 0}
    root = make_repo(tmp_path / folder, None)
    assert solo.call("register", cwd=str(root), **fields)["name"] == name
    sent = solo.call("send", from_="operator", to=folder, body="hello")
    assert sent["recipient_name"] == f"{name}@solo"
    assert [peer["name"] for peer in solo.call("peers", project=folder)["peers"]] == [name]
