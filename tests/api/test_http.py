"""REST, MCP and the event stream, and what they do with bad input."""

import asyncio
import json
import time

import httpx2
import pytest
from mcp import Client as McpClient
from mcp import MCPError
from mcp.client.streamable_http import streamable_http_client

from swb.bench.measure import Caller
from swb.client import Client
from swb.thin.connection import Connection
from tests.helpers import event_count, over_tcp

VALID = b'"from": "operator", "to": "operator"'


@pytest.mark.parametrize(
    ("body", "status", "code", "mentions"),
    [
        (b"{" + VALID, 400, "invalid_json", "JSON"),
        (b'{%s, "body": "\xff"}' % VALID, 400, "invalid_json", "UTF-8"),
        (b'{%s, "body": "\\ud800"}' % VALID, 400, "invalid_json", "JSON"),
        (b"[]", 400, "invalid_argument", "object"),
        (b"{%s}" % VALID, 400, "invalid_argument", "`body`"),
        (b'{%s, "body": 5}' % VALID, 400, "invalid_argument", "`body`"),
        (b'{%s, "bdoy": "x"}' % VALID, 400, "invalid_argument", "Closest match: 'body'"),
        (b'{%s, "body": "x", "ticket": "ENG-7\\n"}' % VALID, 400, "invalid_argument", "#123"),
        (b'{%s, "body": "x", "msg_id": "12"}' % VALID, 400, "invalid_argument", "ULID"),
        (b'{%s, "body": "x", "ttl_hours": 337}' % VALID, 400, "invalid_argument", "ttl_hours"),
        (
            b'{%s, "body": "x", "operator_directed": true}' % VALID,
            400,
            "invalid_argument",
            "ruling",
        ),
        (b'{%s, "body": "x", "artifacts": ["a", "a"]}' % VALID, 400, "invalid_argument", "twice"),
        (b'{%s, "artifacts": %s}' % (VALID, b"[" * 500_000), 400, "invalid_argument", "artifacts"),
        (b'{%s, "body": "%s"}' % (VALID, b"x" * 9_000_000), 413, "too_large", "8,388,608"),
    ],
    ids=lambda value: None if not isinstance(value, bytes) else "body",
)
def test_bad_input_gets_its_typed_error_and_stores_nothing(solo, body, status, code, mentions):
    before = event_count(solo)
    answered, answer = solo.request("POST", "/v1/send", body)
    error = json.loads(answer)
    assert (answered, error["code"]) == (status, code)
    assert mentions in error["error"]
    assert event_count(solo) == before


def test_tcp_needs_the_token_and_a_known_host_and_origin(solo):
    token = {"Authorization": f"Bearer {solo.token}"}

    def status(path="/v1/peers?all=true&limit=1", **headers):
        return over_tcp(solo, "GET", path, **headers)[0]

    assert status(**token) == status(Origin="http://localhost:3000", **token) == 200
    assert status() == status(Authorization="Bearer wröng") == status("/nowhere") == 401
    assert status(Host="evil.example", **token) == 403
    for origin in ("https://evil.example", "null", "http://localhost.evil.example", "http://["):
        assert status(Origin=origin, **token) == 403
    assert status("/healthz") == 200
    assert status("/v1/send", **token) == 405
    assert "/v1/peers" in over_tcp(solo, "GET", "/v1/peer", **token)[1]["error"]
    assert (
        solo.state_dir.stat().st_mode & 0o777,
        (solo.state_dir / "token").stat().st_mode & 0o777,
    ) == (0o700, 0o600)


@pytest.mark.parametrize(("mode", "revision"), [("legacy", "2025-11-25"), ("auto", "2026-07-28")])
async def test_the_official_mcp_client_registers_sends_reads_and_acks(solo, mode, revision):
    headers = {"Authorization": f"Bearer {solo.token}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
        McpClient(streamable_http_client(f"{solo.url}/mcp", http_client=http), mode=mode) as mcp,
    ):

        async def call(name, **arguments):
            result = await mcp.call_tool(name, arguments)
            assert result.is_error == ("code" in result.structured_content)
            return json.loads(result.content[0].text)

        assert mcp.protocol_version == revision
        tools = {tool.name for tool in (await mcp.list_tools()).tools}
        assert {"register", "peers", "send", "inbox", "ack"} <= tools
        assert not {"invite", "join", "host_remove"} & tools
        me = (await call("register", harness="sdk", session_id=mode, pid=0))["agent_id"]
        assert me in [peer["agent_id"] for peer in (await call("peers", me=me))["peers"]]
        sent = await call("send", **{"from": me}, to=me, body="to myself")
        assert [m["body"] for m in (await call("inbox", me=me))["messages"]] == ["to myself"]
        assert (await call("ack", me=me, msg_id=sent["msg_id"]))["state"] == "acked"
        assert (await call("inbox", me=me, limit=0))["code"] == "invalid_argument"
        with pytest.raises(MCPError, match="no tool 'invite'"):
            await call("invite")


async def test_the_event_stream_resumes_across_a_restart_without_gaps_or_repeats(mesh):
    host = mesh.add("restarting").start()

    def send(body):
        host.call("send", from_="operator", to="operator", body=body)

    send("before")
    seen = []
    async with Client(host.env, autostart=False) as client, asyncio.timeout(60):
        async for change in client.events(after=0):
            if change["kind"] == "mail.sent":
                seen.append(change["event"]["envelope"]["body"])
                if seen == ["before"]:
                    send("live")
                elif seen == ["before", "live"]:
                    host.kill()
                    host.start()
                    send("after")
                else:
                    break
    assert seen == ["before", "live", "after"]


def test_the_socket_answers_alike_however_requests_are_framed(solo):
    def post(body, *headers):
        lines = ["POST /v1/status HTTP/1.1", "Host: localhost", *headers, "", body]
        return "\r\n".join(lines).encode()

    msg_id = solo.call("send", from_="operator", to="operator", body="framed")["msg_id"]
    body = json.dumps({"msg_id": msg_id})
    plain = post(body, f"content-length: {len(body)}", "Accept: */*")
    chunked = post(f"{len(body):x}\r\n{body}\r\n0\r\n\r\n", "Transfer-Encoding: chunked")
    for writes, answers in [
        ([plain, plain], 2),
        ([plain + plain], 2),
        ([plain[:9], plain[9:]], 1),
        ([plain[:-5], plain[-5:]], 1),
        ([plain, chunked, plain], 3),
    ]:
        connection = Connection(solo.env, timeout_s=30)
        for data in writes:
            connection.socket.sendall(data)
            time.sleep(0.01)
        for _ in range(answers):
            status, answer = connection.response()
            assert (status, json.loads(answer)["msg_id"]) == (200, msg_id)
        connection.close()


def test_a_request_behind_a_long_poll_is_answered_after_it(solo):
    caller, me = Caller(solo), solo.register("pipelining")
    caller.start("inbox", me=me, wait_seconds=0.2)
    time.sleep(0.05)
    caller.start("hosts")
    assert (caller.finish()["messages"], len(caller.finish()["hosts"])) == ([], 1)
