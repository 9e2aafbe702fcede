"""A client that hangs up during a long poll is given nothing, whatever it sent last."""

import json
import socket
import subprocess
from urllib.parse import urlsplit

import pytest

from swb.machine.scratch import SWB, wait_until
from swb.protocol.limits import REQUEST_BYTES
from swb.thin.channel import DRAIN_S
from tests.helpers import over_tcp

STATELESS = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}
NEXT_REQUEST = b"POST /v1/hosts HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}"


def post(path, fields, *headers):
    body = json.dumps(fields)
    head = [f"POST {path} HTTP/1.1", "Host: localhost", "Content-Type: application/json", *headers]
    return "\r\n".join([*head, f"Content-Length: {len(body)}", "", body]).encode()


@pytest.fixture(scope="module", autouse=True)
def mcp_is_loaded(solo):
    """Otherwise a client would hang up while the SDK loads, before its call had begun."""
    headers = {"Content-Type": "application/json", "Accept": "application/json"}
    over_tcp(solo, "POST", "/mcp", b"{}", Authorization=f"Bearer {solo.token}", **headers)


def start_taking(host, way, me):
    take = {"me": me, "wait_seconds": 55}
    if way == "socket":
        client = socket.socket(socket.AF_UNIX)
        client.connect(str(host.state_dir / "agentd.sock"))
        request = post("/v1/task_take", take)
    else:
        client = socket.create_connection(("127.0.0.1", urlsplit(host.url).port))
        headers = [f"Authorization: Bearer {host.token}", "Accept: application/json"]
        params = {"name": "task_take", "arguments": take}
        if way == "stateless mcp":
            params["_meta"] = STATELESS
            headers += ["MCP-Protocol-Version: 2026-07-28", "Mcp-Method: tools/call"]
            headers += ["Mcp-Name: task_take"]
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        path, fields = {"tcp": ("/v1/task_take", take), "mcp batch": ("/mcp", [call])}.get(
            way, ("/mcp", call)
        )
        request = post(path, fields, *headers)
    client.settimeout(20)
    client.sendall(request)
    return client


@pytest.mark.parametrize("last_words", [b"\r\n", NEXT_REQUEST[:20], NEXT_REQUEST], ids=len)
@pytest.mark.parametrize("way", ["socket", "tcp", "mcp", "mcp batch", "stateless mcp"])
def test_a_task_goes_to_a_client_that_is_still_there(solo, way, last_words):
    tag = f"{way.replace(' ', '-')}-{len(last_words)}"
    gone, present = (solo.register(f"{n}-{tag}", capabilities=[tag]) for n in ("gone", "present"))

    with start_taking(solo, way, gone) as client:
        solo.call("hosts")  # So that agentd reads the two writes apart.
        client.sendall(last_words)
        solo.call("hosts")
        client.shutdown(socket.SHUT_WR)
        assert client.recv(1) == b""
    task_id = solo.call("task_create", me="operator", title="Work", required_all=[tag])["task_id"]
    taken = wait_until(lambda: solo.call("task_take", me=present)["task"], "the task", 20)
    assert taken["task_id"] == task_id


def test_what_is_sent_behind_a_long_poll_is_not_kept_without_limit(solo):
    with start_taking(solo, "socket", solo.register("flooding")) as client:
        solo.call("hosts")
        with pytest.raises(ConnectionError):
            client.sendall(b"\r\n" * 2 * REQUEST_BYTES)


def test_a_channel_whose_client_has_closed_both_pipes_takes_nothing(solo):
    env = solo.env | {"SWB_AGENT_ID": solo.register("left", capabilities=["piped"])}
    params = {"name": "task_take", "arguments": {"wait_seconds": 55}}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*SWB, "channel"], env=env, **pipes) as channel:
        print(json.dumps({"id": 1, "method": "tools/call", "params": params}), file=channel.stdin)
        channel.stdout.close()
        channel.stdin.close()
        assert channel.wait(DRAIN_S / 2) == 0
