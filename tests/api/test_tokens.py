"""An agent's token acts as one session, by every route, and can do nothing else."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager, closing
from functools import partial

import httpx2
import pytest
from mcp import Client as McpClient
from mcp.client.streamable_http import streamable_http_client

from swb.api import for_tokens
from swb.catalog import OPERATIONS
from swb.client import Client
from swb.client.session import registered
from swb.features.tasks.shapes import Draft, PostGraph
from swb.machine import requests
from swb.machine.scratch import wait_until
from swb.protocol.errors import (
    Conflict,
    Forbidden,
    HoldsSecret,
    InvalidArgument,
    SwbError,
    Unauthorized,
)
from swb.thin import hook as thin_hook
from swb.thin.connection import Connection, process_space
from tests.features.rooms.conftest import Project, unique
from tests.helpers import files_holding, over_tcp, wait_for_state
from tests.repos.repositories import commit, git

INSIDE = "/workspaces/app"


class Holder:
    """A container: it has a token and a URL, and no state folder."""

    def __init__(self, host, project=None, name=None, **fields):
        self.host, self.name = host, name or unique("box")
        cwd = project and str(project.root)
        self.token = host.call("token_create", name=self.name, cwd=cwd, **fields)["token"]

    @property
    def env(self):
        nowhere = str(self.host.home / "nowhere")
        return {"SWB_BROKER_URL": self.host.url, "SWB_TOKEN": self.token, "SWB_STATE_DIR": nowhere}

    def __call__(self, operation, /, **fields):
        return requests.ask(partial(Connection, self.env), "POST", f"/v1/{operation}", fields)

    def hook(self, event, harness="claude", env=(), **payload):
        """It claims to run beside agentd."""
        fields = [f"arg={harness}", f"arg={event}", f"space={process_space()}", "stdin="]
        body = "\0".join([*(f"env={each}" for each in env), *fields]) + "\0\0"
        body += json.dumps({"session_id": "one", "cwd": INSIDE} | payload)
        with closing(Connection(self.env)) as connection:
            receipt, output = thin_hook.ask(connection, body.encode())
            thin_hook.confirm(connection, receipt)
        return output.decode()

    @asynccontextmanager
    async def mcp(self):
        headers = {"Authorization": f"Bearer {self.token}"}
        async with (
            httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
            McpClient(streamable_http_client(f"{self.host.url}/mcp", http_client=http)) as mcp,
        ):
            yield mcp

    @property
    def entry(self):
        peers = self.host.call("peers", all=True, limit=1000)["peers"]
        return next(peer for peer in peers if peer["name"] == self.name)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def box(solo, project):
    return Holder(solo, project, mounted_at=INSIDE)


async def test_every_interface_works_as_its_session(solo, project, box):
    peer = project.session(solo)
    peer("doc_put", name="plan", text="the plan")
    peer.send(box.name, "sent before its first call")
    assert box("inbox")["messages"][0]["body"] == "sent before its first call"
    box("send", to=peer.name, body="rest")
    assert solo.swb("send", peer.name, "-m", "thin", **box.env).returncode == 0
    assert solo.swb("doc", "cat", "plan", **box.env).stdout == "the plan"
    params = {"name": "send", "arguments": {"to": peer.name, "body": "channel"}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    solo.swb("channel", stdin=json.dumps(call), **box.env)
    async with box.mcp() as mcp:
        tools = {tool.name: tool.input_schema for tool in (await mcp.list_tools()).tools}
        assert "team_add" not in tools and "from" not in tools["send"]["properties"]
        assert not (await mcp.call_tool("send", {"to": peer.name, "body": "mcp"})).is_error
        assert (await mcp.call_tool("team_create", {"team": "t"})).is_error
        assert (await mcp.call_tool("inbox", {"me": peer.name})).is_error
    async with registered("any-name", environ=box.env) as session:
        await session.send(peer.name, "python")
        assert box.entry["state"] == "live"
    inbox = peer("inbox")
    assert [m["body"] for m in inbox["messages"]] == ["rest", "thin", "channel", "mcp", "python"]
    assert set(inbox["names"].values()) == {f"{box.name}@solo"}
    assert box.entry["project"] == project.name


def test_it_reaches_no_operation_or_route_that_is_not_listed(solo, box):
    closed = [f"/v1/{name}" for name in OPERATIONS.keys() - for_tokens.OPERATIONS.keys()]
    assert {"/v1/invite", "/v1/token_create", "/v1/team_add", "/v1/overview"} < set(closed)
    bearer = {"Authorization": f"Bearer {box.token}"}
    for path in [*closed, "/ui/link", "/ui/sign-out-all", "/thin/recognize"]:
        assert over_tcp(solo, "POST", path, "{}", **bearer)[0] == 403, path
    assert over_tcp(solo, "GET", "/metrics", **bearer)[0] == 403
    assert over_tcp(solo, "GET", "/v1/tokens", **bearer)[0] == 403
    # Nor may any other session's shell make or list one.
    assert solo.swb("token", "list", SWB_AGENT_ID=solo.register(unique("s"))).returncode == 3


def test_a_field_is_refused_until_it_is_listed_however_deep_it_lies(box):
    class DraftWithFiles(Draft):
        attach: list[str] = []

    graph = PostGraph([DraftWithFiles("a task", attach=["/etc/passwd"])], me="box")
    with pytest.raises(Forbidden, match="`attach` of `task_graph`"):
        for_tokens.request(OPERATIONS["task_graph"], graph, None, None)
    with pytest.raises(Forbidden, match="`replaces`"):
        box("register", harness="script", session_id="s", pid=0, replaces="operator")


def test_it_acts_and_reads_as_nobody_else(solo, project, box):
    victim = project.session(solo)
    harness, _, _, session_id = victim.id.split(":")
    solo.call("send", from_="operator", to=victim.name, body="confidential")
    for other in ("operator", victim.name, victim.id):
        for operation, fields in (("inbox", {}), ("end", {}), ("search", {"query": "a"})):
            with pytest.raises(Forbidden):
                box(operation, me=other, **fields)
    assert box("search?shell=operator", query="confidential")["hits"] == []
    assert box("whoami", caller={"env": {"SWB_AGENT_ID": victim.id}})["name"] == box.name
    assert box("register", harness=harness, session_id=session_id, pid=0)["name"] == box.name
    said = [f"SWB_AGENT_ID={victim.id}", f"SWB_SESSION_ID={session_id}"]
    for env in ([], said[:1], said[1:]):
        for event in ("SessionStart", "UserPromptSubmit", "SessionEnd"):
            assert "confidential" not in box.hook(
                event, env=env, session_id=session_id, prompt="hi"
            )
    params = {"name": "inbox", "arguments": {}, "_meta": {"sessionId": session_id}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    for command in (["inbox"], ["channel", "claude"]):
        done = solo.swb(*command, stdin=json.dumps(call), SWB_AGENT_ID=victim.id, **box.env)
        assert "next_after" in done.stdout and "confidential" not in done.stdout
    (unshown,) = victim.inbox(unshown=True)
    assert (unshown["body"], victim("heartbeat")["agent_id"]) == ("confidential", victim.id)


def test_its_hooks_bring_its_mail_and_each_new_session_takes_the_mailbox_over(solo, box):
    for harness, session_id in (("claude", "one"), ("codex", "two")):
        hook = partial(box.hook, harness=harness, session_id=session_id)
        assert f"You are {box.name}@solo" in hook(
            "SessionStart", env=[f"SWB_HARNESS_PID={len(harness)}"]
        )
        assert box.entry["harness"] == harness
        sent = solo.call("send", from_="operator", to=box.name, body=f"for {harness}")
        assert f"for {harness}" in hook("UserPromptSubmit", prompt="hi")
        wait_for_state(solo, sent["msg_id"], "shown")
    hook("SessionEnd")
    assert box.entry["state"] == "gone"


def test_its_name_is_fixed_and_no_other_session_gets_it(solo, project, box):
    with pytest.raises(InvalidArgument, match="fixes your name"):
        box("heartbeat", name=unique("other"))
    box("end")
    with pytest.raises(InvalidArgument, match="is taken"):
        project.session(solo, box.name)
    with pytest.raises(Conflict, match="Revoke it first"):
        Holder(solo, project, box.name.upper())


def test_no_folder_that_it_names_is_looked_at(solo, project, box, tmp_path):
    other, homeless = Project(tmp_path), Holder(solo)
    other.session(solo)("doc_put", name="secret", text="theirs")
    (project.root / "link").symlink_to(other.root)
    (project.root / "src").mkdir()
    there = str(other.root)
    for holder in (box, homeless):
        holder("register", harness="script", session_id="s", pid=0, cwd=there)
        holder.hook("SessionStart", cwd=there)
        holder.hook("UserPromptSubmit", cwd=there, prompt="hi")
        assert "secret" not in json.dumps(holder("docs", cwd=there, all=True))
        for subject in (f"{there}/a.py", f"{INSIDE}/../..{there}/a.py", f"../../..{there}/a.py"):
            with pytest.raises(InvalidArgument, match="in no git checkout"):
                holder("claim", subject=subject, cwd=there)
    assert (box.entry["project"], homeless.entry.get("project")) == (project.name, None)

    def claimed(holder, subject, cwd=INSIDE):
        return holder("claim", subject=subject, cwd=cwd)["subject"].removeprefix(project.name)

    assert claimed(box, "./src") == ":src/**"
    assert (
        claimed(box, "a.py", f"{INSIDE}/src") == claimed(box, f"{INSIDE}/src/a.py") == ":src/a.py"
    )
    # A folder gets `/**`, which would tell that it exists.
    assert claimed(box, "./link") == ":link"
    assert claimed(Holder(solo, project), "./src") == ":src"


def test_its_edits_are_checked_against_claims_and_told_to_others(solo, project, box):
    owner = project.session(solo)
    owner("claim", subject="./claimed.py", note="mid-rewrite")
    box.hook("SessionStart")
    box.hook("UserPromptSubmit", prompt="hi")
    edit = partial(box.hook, "PreToolUse", tool_name="Edit")
    assert "mid-rewrite" in edit(tool_input={"file_path": f"{INSIDE}/claimed.py"})
    (project.root / "claimed.py").write_text("edited")
    box.hook("PostToolUse")
    payload = {"session_id": "beside", "cwd": str(project.root), "tool_name": "Edit"}
    payload["tool_input"] = {"file_path": "claimed.py"}
    warned = solo.swb("hook", "claude", "PreToolUse", stdin=json.dumps(payload)).stdout
    assert f"{box.name}@solo edited" in warned


def test_a_handoff_to_it_or_from_it_touches_no_files_here(solo, project, box):
    peer = project.session(solo)
    (commit(project.root) / "draft.py").write_text("uncommitted")
    peer("claim", subject="ENG-9")
    offer = peer("handoff", claim_id="ENG-9", to=box.name)
    taken = box("claim", handoff_id=offer["handoff_id"])
    assert taken["outcome"] == "recorded" and not taken.get("work", {}).get("path")
    for each in (offer, box("handoff", claim_id="ENG-9", to=peer.name)):
        assert "work" not in each and "No code went" in each["warning"]
    assert len(git(project.root, "worktree", "list").splitlines()) == 1


async def test_revoking_ends_its_waits_its_session_and_its_claims(solo, project, box):
    box("claim", subject="ENG-77", exclusive=True)
    box.hook("SessionStart", harness="pi")
    peer = project.session(solo)

    async def over_mcp():
        async with box.mcp() as mcp:
            return await mcp.call_tool("send", {"to": peer.name, "body": "b", "wait_seconds": 55})

    async def follow(changes):
        async for _ in changes:
            pass

    async with Client(box.env) as client, aclosing(client.events(0)) as changes:
        await anext(changes)
        waits = [client.call("send", to=peer.name, body="a", wait_seconds=3600), follow(changes)]
        waits += [over_mcp(), asyncio.to_thread(box.hook, "Wait", "pi")]
        waiting = asyncio.gather(*waits, return_exceptions=True)
        is_waiting = lambda: len(peer.inbox()) == 2 and box.entry.get("activity")  # noqa: E731
        await asyncio.to_thread(wait_until, is_waiting)
        assert solo.swb("token", "revoke", box.name).returncode == 0
        rest, stream, mcp, hook = await asyncio.wait_for(waiting, 30)
    assert (type(rest), type(stream)) == (Unauthorized, Unauthorized)
    assert (isinstance(mcp, Exception) or mcp.is_error) and "revoked" in str(hook)
    with pytest.raises(Unauthorized, match="revoked"):
        box("peers")
    assert peer("claim", subject="ENG-77", exclusive=True)["outcome"] == "recorded"
    assert box.name not in json.dumps(solo.call("tokens"))


def test_a_new_token_of_the_same_name_has_the_mail_only_in_the_same_checkout(
    solo, project, box, tmp_path
):
    solo.call("send", from_="operator", to=box.name, body="kept")
    for place, bodies in ((project, ["kept"]), (Project(tmp_path), [])):
        solo.call("token_revoke", name=box.name)
        again = Holder(solo, place, box.name)
        assert [message["body"] for message in again("inbox")["messages"]] == bodies
    with pytest.raises(Unauthorized):
        box("inbox")


@pytest.mark.long
def test_it_is_stored_hashed_and_outlasts_a_restart_and_a_restore_revives_none(mesh, tmp_path):
    host = mesh.add("alpha").start()
    env_file, backup = tmp_path / "swb.env", str(tmp_path / "backup.db")
    created = host.swb("token", "create", "kept", "--env-file", str(env_file))
    secret = env_file.read_text().strip().removeprefix("SWB_TOKEN=")
    assert secret not in created.stdout and env_file.stat().st_mode & 0o777 == 0o600
    revoked = Holder(host)
    with pytest.raises(HoldsSecret):
        revoked("send", to="operator", body=f"mine is {secret}")
    assert host.swb("backup", backup).returncode == 0
    host.call("token_revoke", name=revoked.name)
    host.stop()
    for file in host.state_dir.glob("swb.db*"):
        file.unlink()
    assert host.swb("restore", backup).returncode == 0
    host.start()
    assert files_holding(host.state_dir, secret) == []
    assert over_tcp(host, "GET", "/v1/inbox", Authorization=f"Bearer {secret}")[0] == 200
    with pytest.raises(SwbError, match="revoked"):
        revoked("inbox")
    assert [row["name"] for row in host.call("tokens")["tokens"]] == ["kept"]
