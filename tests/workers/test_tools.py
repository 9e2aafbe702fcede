"""A model's tools, and the real bubblewrap sandbox that they run in."""

import json
import shutil
import sys

import pytest

pytest.importorskip("pydantic_ai", reason="needs the models extra")

from aiohttp import web
from aiohttp.test_utils import RawTestServer

from swb.protocol.errors import SwbError
from swb.workers import tools
from swb.workers.backend import CutOff, Job
from swb.workers.model import ModelBackend
from swb.workers.sandbox import Sandbox
from tests.mock_models import Call, Reply

needs_bwrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bwrap on PATH")
MCP_SERVER = """
import json, os, sys
results = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "keys", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "count", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": f"keys seen: {sorted(os.environ)}"}]},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = results.get(request["method"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "secret.txt").write_text("top secret")
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
async def page():
    async def serve(request):
        return web.Response(text="<h1>Herons</h1>", content_type="text/html")

    async with RawTestServer(serve) as server:
        yield str(server.make_url("/"))


@pytest.fixture
def use(models, folder):
    """Have the model call one tool, and return what it is told."""

    async def use(tool, *, toolsets=None, network=False, **arguments):
        groups = ["read", "write", "shell", *([] if tool != "web_fetch" else ["fetch"])]
        toolsets = toolsets or [tools.built_in(groups, Sandbox(folder, network=network))]
        backend = ModelBackend("openai-chat:gpt-4o", toolsets=toolsets)
        models.script(Reply(calls=[Call(tool, arguments)]), Reply("done"))
        async with backend.opened():
            assert await backend.run(Job("work")) == "done"
        return models.requests[-1].messages[-1]["content"]

    return use


@pytest.mark.parametrize(
    ("groups", "offered"),
    [
        ([], []),
        (["read"], ["read_file", "list_files"]),
        (["fetch", "search"], ["web_fetch", "duckduckgo_search"]),
    ],
)
async def test_only_the_named_tools_are_offered(models, folder, groups, offered):
    toolset = tools.built_in(groups, Sandbox(folder))
    await ModelBackend("openai-chat:gpt-4o", toolsets=[toolset]).run(Job("work"))
    assert sorted(models.requests[0].tools) == sorted(offered)


@needs_bwrap
async def test_files_and_commands_share_the_work_folder(use, folder):
    await use("write_file", path="-src/a b.txt", content="één\r\ntwo\r\n")
    await use("edit_file", path="-src/a b.txt", old="two", new="2")
    assert (folder / "-src/a b.txt").read_bytes() == "één\r\n2\r\n".encode()
    assert await use("read_file", path="-src/a b.txt", first_line=2) == "2\r\n"
    assert await use("list_files") == "-src/\n"
    assert await use("shell", command="ls ./-src; echo no >&2; exit 3") == "a b.txt\nno\n\n[exit 3]"
    assert "occurs 0 times" in await use("edit_file", path="-src/a b.txt", old="x", new="y")


@needs_bwrap
async def test_the_sandbox_refuses_a_read_outside_its_folder(use, folder):
    secret = folder.parent / "secret.txt"
    (folder / "link").symlink_to(secret)
    for path in (str(secret), "../secret.txt", "link"):
        assert "No such file" in await use("read_file", path=path)
        assert "No such file" in await use("shell", command=f"cat {path}")


@needs_bwrap
async def test_the_sandbox_cannot_write_outside_its_folder_or_to_gits_files(use, folder):
    (folder / ".git").mkdir()
    for path in ("../new.txt", ".git/config"):
        assert "Read-only" in await use("write_file", path=path, content="x")


@needs_bwrap
async def test_the_sandbox_sees_none_of_the_workers_keys(use):
    seen = await use("shell", command="env; cat /proc/[0-9]*/environ | tr '\\0' ' '")
    assert "HOME=/tmp" in seen
    assert "key-for" not in seen


@needs_bwrap
async def test_the_sandbox_has_no_network_unless_granted(use, models):
    dial = f"bash -c 'exec 3<>/dev/tcp/127.0.0.1/{models.url.rpartition(':')[2]}'"
    assert "refused" in await use("shell", command=dial)
    assert await use("shell", command=dial, network=True) == "\n[exit 0]"


@needs_bwrap
async def test_a_slow_or_endless_command_is_stopped(use):
    assert "Stopped after 1 s" in await use("shell", command="sleep 600", timeout_seconds=1)
    told = await use("shell", command="yes")
    assert told.endswith("[stopped: too much output]")
    assert len(told) < tools.MAX_SHOWN_BYTES + 100


async def test_a_work_folder_that_holds_private_files_is_refused(folder):
    with pytest.raises(SwbError, match="would show"):
        await Sandbox(folder.parent, private=[folder.parent / "secret.txt"]).check()


async def test_fetch_reads_a_page_at_a_private_address_only_if_granted(use, page):
    assert "private" in (await use("web_fetch", url=page)).lower()
    assert "Herons" in await use("web_fetch", url=page, network=True)


@needs_bwrap
async def test_rounds_of_tool_calls_are_limited(models, folder):
    models.respond = lambda request: Reply(calls=[Call("list_files")])
    toolset = tools.built_in(["read"], Sandbox(folder))
    job = Job("work")
    with pytest.raises(CutOff, match="3 rounds"):
        await ModelBackend("openai-chat:gpt-4o", toolsets=[toolset], max_rounds=3).run(job)
    assert len(models.requests) == len(job.usage) == 3


async def test_mcp_servers_come_from_a_standard_file_and_get_no_keys(use, tmp_path, monkeypatch):
    monkeypatch.setenv("APP_MODE", "${NOT_EXPANDED}")
    server = {"command": sys.executable, "args": ["-c", MCP_SERVER], "env": {"GIVEN": "1"}}
    config = tmp_path / "mcp.json"
    config.write_text(json.dumps({"mcpServers": {"keys": server}}), "utf-8-sig")
    told = await use("keys_count", toolsets=tools.mcp_servers(config, ["APP_*"]))
    assert "GIVEN" in told and "APP_MODE" in told and "NO_PROXY" in told
    assert "API_KEY" not in told


async def test_a_broken_mcp_file_or_server_is_named_at_the_start(models, tmp_path):
    config = tmp_path / "mcp.json"
    config.write_text("{")
    with pytest.raises(SwbError, match=r"mcp\.json"):
        tools.mcp_servers(config)
    config.write_text(json.dumps({"mcpServers": {"absent": {"command": "/no/such/server"}}}))
    backend = ModelBackend("openai-chat:gpt-4o", toolsets=tools.mcp_servers(config))
    with pytest.raises(SwbError, match="absent"):
        async with backend.opened():
            pass
