"""No route lets a secret into the log, and only the operator can overrule that."""

import json
import os
import re
import shutil
import subprocess
import sys
import uuid

import msgspec
import pytest
from msgspec import inspect as types
from ulid import ULID

from swb.catalog import OPERATIONS
from swb.machine.scratch import SWB, wait_until
from swb.node.operations import plain_type
from swb.protocol.errors import HoldsSecret, NotFound, SwbError
from swb.thin.connection import describe
from tests.conftest import checked_mesh
from tests.harnesses.fakes import Hooks
from tests.helpers import files_holding, wait_to_agree
from tests.protocol import keys
from tests.repos.repositories import git
from tests.workers.helpers import post, reaches


@pytest.fixture(scope="module")
def hosts():
    with checked_mesh() as mesh:
        yield mesh.joined("alpha", "bravo", SWB_A2A_LISTEN="127.0.0.1:0")


@pytest.fixture
def alpha(hosts):
    return hosts[0]


@pytest.fixture
def me(alpha):
    return alpha.register(f"s{uuid.uuid4().hex[:8]}")


@pytest.fixture
def key(hosts):
    """A key that must be in no file of any host when the test ends."""
    key = keys.github()
    yield key
    wait_to_agree(*hosts)
    for host in hosts:
        assert files_holding(host.state_dir, key[4:]) == []
        assert key not in host.log.read_text()


def refusal(host, operation, /, **fields):
    with pytest.raises(HoldsSecret) as refused:
        host.call(operation, **fields)
    return str(refused.value)


def code_in(text):
    return re.search(r"swb secret allow (\w+)", text)[1]


def allowed(host, operation, **fields):
    """Run an operation as its sender would once the operator has overruled its refusal."""
    code = code_in(refusal(host, operation, **fields))
    host.call("secret_allow", code=code, caller={"pid": os.getpid()})
    return host.call(operation, **fields)


def test_a_refusal_gives_the_kind_the_place_and_the_remedy(alpha, me, key):
    body = f"Here:\n  TOKEN={key}\n{keys.aws()}"
    said = refusal(alpha, "send", from_=me, to="operator", body=body)
    assert "GitHub token in `body`, at line 2, column 9, and 1 more" in said
    assert "name the file or variable" in said and code_in(said)
    assert key[4:10] not in said


def test_every_text_field_of_every_write_is_checked(alpha, me, key):
    required = {"me": me, "from": me, "pid": 0, "harness": "script", "caller": {}}
    required |= {"msg_id": str(ULID()), "thread_id": str(ULID()), "tasks": [{"title": "t"}]}
    checked = set()
    unlogged = ("join", "start", "move")
    for op in (op for op in OPERATIONS.values() if not op.read_only and op.name not in unlogged):
        fields = {
            name: required.get(name, "a") for name, item in op.fields.items() if item.required
        }
        for name in op.fields.keys() - {"me", "from", "reader", "cwd"}:
            kind = plain_type(op.fields[name])
            value = {types.ListType: [key], types.DictType: {"a": key}}.get(type(kind), key)
            try:
                request = op.from_fields(fields | {name: value})
            except SwbError:
                continue  # The field can't hold such a text.
            assert f"`{name}" in refusal(alpha, op.name, **msgspec.to_builtins(request))
            checked.add(f"{op.name}.{name}")
    assert checked >= {
        *("send.body", "send.artifacts", "reply.body", "doc_put.text", "doc_put.name"),
        *("claim.subject", "handoff.note", "heartbeat.summary", "register.name", "team_add.model"),
        *("room_create.about", "task_create.options", "task_update.result", "task_cancel.note"),
    }


def test_an_invite_is_a_secret(alpha, me):
    code = alpha.call("invite")["code"]
    assert "swb invite in `body`" in refusal(alpha, "send", from_=me, to="operator", body=code)


def test_a_key_at_the_end_of_a_long_document_is_refused(alpha, me, key):
    text = "A line of text.\n" * 60_000 + key
    assert "line 60001, column 1" in refusal(alpha, "doc_put", me=me, name="long", text=text)


def test_nested_values_and_their_keys_are_checked(alpha, me, key):
    tasks = [{"title": "a"}, {"title": "b", "options": {"env": [{"token": key}]}}]
    assert "`tasks[1].options.env[0].token`" in refusal(alpha, "task_graph", me=me, tasks=tasks)
    said = refusal(alpha, "task_create", me=me, title="t", options={key: {"a": key}})
    assert "`options`" in said and key not in said
    deep = json.loads('{"a":' * 900 + json.dumps(key) + "}" * 900)
    assert len(refusal(alpha, "task_create", me=me, title="t", options=deep)) < 1000


def test_every_interface_refuses(alpha, me, key):
    import httpx

    for command in (["send", "operator"], ["doc", "put", "notes"]):
        done = alpha.swb(*command, stdin=key, SWB_AGENT_ID=me)
        assert done.returncode == 3 and "GitHub token" in done.stderr
        assert key not in done.stdout + done.stderr

    message = {"to": "operator", "body": key}
    call = json.dumps({"name": "send", "arguments": message}).encode()
    thin = describe(["claude", "", ""], {"SWB_AGENT_ID": me}, call)
    assert b"holds_secret" in alpha.request("POST", "/thin/channel/call", thin)[1]

    def answer(url, token, body, **headers):
        headers |= {"Authorization": f"Bearer {token}", "Accept": "application/json, */*"}
        return httpx.post(url, json=body, headers=headers, timeout=60, trust_env=False).text

    message["from"], rpc = me, {"jsonrpc": "2.0", "id": 1}
    assert "holds_secret" in answer(f"{alpha.url}/v1/send", alpha.token, message)
    tool = rpc | {"method": "tools/call", "params": {"name": "send", "arguments": message}}
    assert "holds_secret" in answer(f"{alpha.url}/mcp", alpha.token, tool)

    port, token = ((alpha.state_dir / n).read_text().strip() for n in ("a2a.port", "a2a-token"))
    asked = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": f"{'word ' * 18}{key}"}]}
    rpc |= {"method": "SendMessage", "params": {"message": asked}}
    said = answer(f"http://127.0.0.1:{port}/a2a", token, rpc, **{"A2A-Version": "1.0"})
    assert "GitHub token" in said and key not in said


def test_a_read_is_not_checked(alpha, key):
    assert alpha.call("search", query=key)["hits"] == []


@pytest.mark.parametrize(
    "remote",
    ["https://me:{}@git.test/a/b", "hg::https://me:{}@git.test/b", "https://git.test/{}/b"],
)
def test_a_remote_a_branch_and_a_folder_that_swb_reads_are_masked(alpha, key, tmp_path, remote):
    for folder in (tmp_path / "work", tmp_path / key):
        folder.mkdir()
        git(folder, "init", "-b", f"fix-{key}")
        git(folder, "remote", "add", "origin", remote.format(key))
        hooks = Hooks(alpha, cwd=folder)
        hooks.run("UserPromptSubmit", prompt="go", model=key)
        alpha.call("claim", me=hooks.id, subject=f"f{uuid.uuid4().hex}.py", cwd=str(folder))
        alpha.register(f"s{uuid.uuid4().hex[:8]}", cwd=str(folder))
        if folder.name == "work":
            hooks.wait_to_be(branch="fix-[masked: GitHub token]")


def test_a_teammates_failure_to_start_is_masked(hosts, alpha):
    key, config = keys.github(), alpha.state_dir / "config.toml"
    config.write_text(f'[workers.broken]\nexec = "cat"\nenv_file = "/{key}"')
    alpha.call("team_create", me="operator", team="one")
    with pytest.raises(SwbError, match=r"Can't read /\[masked: GitHub token\]"):
        alpha.call("team_add", me="operator", name="kid", profile="broken")
    wait_to_agree(*hosts)
    assert files_holding(alpha.state_dir, key) == ["config.toml", "workers/kid.log"]
    assert files_holding(hosts[1].state_dir, key) == []


def test_the_operator_allows_one_senders_secrets_and_no_others(hosts, alpha, me):
    message = {"to": "operator", "body": keys.github()}
    done = alpha.swb("secret", "allow", code_in(refusal(alpha, "send", from_=me, **message)))
    assert json.loads(done.stdout)["sender"] == me
    assert alpha.call("send", from_=me, **message)["body"] == message["body"]
    wait_until(lambda: files_holding(hosts[1].state_dir, message["body"]))
    refusal(alpha, "send", from_=alpha.register("bystander"), **message)
    refusal(alpha, "send", from_=me, to="operator", body=f"{message['body']} {keys.aws()}")
    with pytest.raises(NotFound, match="send the text again"):
        alpha.call("secret_allow", code="ZZZZZZ", caller={"pid": os.getpid()})


# Registers a session, as this process or with none, then runs a command as its shell would.
HARNESS = """
import os, subprocess, sys
from swb.machine.requests import ask
from swb.thin.connection import Connection
session = {"harness": sys.argv[1], "session_id": str(os.getpid()), "pid": int(sys.argv[2])}
session["pid"] = session["pid"] and os.getpid()
ask(lambda: Connection(os.environ), "POST", "/v1/register", session)
sys.exit(subprocess.run(sys.argv[3:]).returncode)
"""


@pytest.mark.parametrize(
    ("harness", "env"),
    [("claude", {}), ("claude", {"SWB_AGENT_ID": "operator"}), ("opencode", {}), ("codex", {})],
)
def test_a_sessions_shell_cannot_allow_whatever_its_variables_say(
    alpha, me, key, tmp_path, harness, env
):
    code = code_in(refusal(alpha, "send", from_=me, to="operator", body=key))
    shell = [*SWB, "secret", "allow", code]
    if harness == "codex":  # Its shells descend from a server, and not from the session's process.
        shell = [shutil.copy("/bin/sh", tmp_path / "codex"), "-c", '"$@"; exit', "sh", *shell]
    command = [sys.executable, "-c", HARNESS, harness, str(int(harness != "codex")), *shell]
    done = subprocess.run(command, env=alpha.env | env, capture_output=True, text=True)
    assert done.returncode == 3 and "Only the operator" in done.stderr, done.stderr
    refusal(alpha, "send", from_=me, to="operator", body=key)


def test_no_tool_page_or_stated_session_can_allow(alpha, me, key):
    op = OPERATIONS["secret_allow"]
    assert not (op.mcp or op.tools or op.page)
    code = code_in(refusal(alpha, "send", from_="operator", to=me, body=key))
    ours = {"pid": os.getpid()}
    for caller in ({}, ours | {"env": {"SWB_AGENT_ID": me}}, ours | {"space": "a container"}):
        with pytest.raises(SwbError, match="Only the operator"):
            alpha.call("secret_allow", code=code, caller=caller)


def test_what_is_already_logged_can_be_retried_edited_and_handed_on(mesh):
    host, key = mesh.add("one").start(), keys.aws()
    me, heir = host.register("me"), host.register("heir")
    send = {"from_": me, "to": heir, "body": key, "msg_id": str(ULID())}
    create = {"me": me, "title": key, "task_id": str(ULID())}
    first = allowed(host, "send", **send)
    host.call("task_create", **create)
    host.call("doc_put", me=me, name="plan", text=key)
    host.call("claim", me=me, subject=f"keys/{key}", note=key)
    host.call("heartbeat", me=me, summary=key)
    host.stop()
    host.start()  # It has forgotten what the operator allowed.

    refusal(host, "send", **send | {"msg_id": str(ULID())})
    assert host.call("send", **send)["sent_at"] == first["sent_at"]
    host.call("heartbeat", me=me, summary=key)
    host.call("task_create", **create)
    host.call("task_update", me=heir, task_id=create["task_id"], status="failed", note="No.")
    wait_until(lambda: key in str(host.call("inbox", me=me)["messages"]), "swb's notice")
    host.call("task_retry", me=me, task_id=create["task_id"])
    host.call("doc_put", me=heir, name="plan", text=f"{key}\nand more")
    refusal(host, "doc_put", me=heir, name="plan", text=f"{key}\n{keys.aws()}")
    refusal(host, "doc_put", me=heir, name="other", text=key)
    offer = host.call("handoff", me=me, claim_id=f"keys/{key}", to=heir)
    host.call("claim", me=heir, handoff_id=offer["handoff_id"])
    host.call("release", me=heir, claim_id=f"keys/{key}")


def test_what_acts_as_a_worker_is_masked_and_not_refused(alpha, key):
    worker = alpha.register("older", "worker")
    task_id = post(alpha, "Tell", assigned_to="older")
    alpha.call("task_update", me=worker, task_id=task_id, status="completed", result=f"a {key} b")
    assert reaches(alpha, task_id)["result"] == "a [masked: GitHub token] b"
