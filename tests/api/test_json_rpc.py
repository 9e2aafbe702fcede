"""What JSON-RPC and MCP require of a server, asked of both `swb channel` and `/mcp`."""

import http.client
import json
import subprocess
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from swb.machine.scratch import SWB


def request(call_id, method, params=None):
    message = {"jsonrpc": "2.0", "id": call_id, "method": method}
    return message if params is None else message | {"params": params}


def notification(method, params=None):
    return {key: value for key, value in request(0, method, params).items() if key != "id"}


class Channel:
    def __init__(self, process):
        self._process = process

    def write(self, message):
        print(json.dumps(message), file=self._process.stdin, flush=True)

    def read(self):
        return json.loads(self._process.stdout.readline())

    def ask(self, message):
        self.write(message)
        return self.read()

    def ignores(self, message):
        self.write(message)
        return self.ask(request("next", "ping"))["id"] == "next"


class Http:
    def __init__(self, host):
        self._host = host

    def post(self, message, **more):
        headers = {"Authorization": f"Bearer {self._host.token}", "Accept": "application/json"}
        headers |= {"Content-Type": "application/json", **more}
        with closing(http.client.HTTPConnection(urlsplit(self._host.url).netloc)) as connection:
            connection.request("POST", "/mcp", json.dumps(message), headers)
            response = connection.getresponse()
            return response.status, response.read()

    def ask(self, message):
        return json.loads(self.post(message)[1])

    def ignores(self, message):
        return self.post(message) == (202, b"")


@pytest.fixture(scope="module")
def channel(solo):
    env = solo.env | {"SWB_AGENT_ID": solo.register("caller")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*SWB, "channel"], env=env, **pipes) as process:
        yield Channel(process)


@pytest.fixture(params=["channel", "http"])
def server(request, solo, channel):
    return channel if request.param == "channel" else Http(solo)


def outcomes(answers):
    return sorted((str(a["id"]), a.get("error", {}).get("code", 0)) for a in answers)


def test_a_batch_gets_one_array_with_an_answer_for_each_request(server):
    hello = {"protocolVersion": "2025-03-26", "capabilities": {}}
    hello["clientInfo"] = {"name": "test", "version": "1"}
    assert server.ask(request(0, "initialize", hello))["result"]["protocolVersion"] == "2025-03-26"
    batch = [request(1, "tools/list"), notification("notifications/roots/list_changed")]
    batch += [request("1", "ping"), request(2, "tools/call", {"name": "peers"})]
    batch += [request(3, "nothing/such"), 7, [request(4, "ping")]]
    answers = server.ask(batch)
    invalid = ("None", -32600)
    assert outcomes(answers) == [("1", 0), ("1", 0), ("2", 0), ("3", -32601), invalid, invalid]
    [called] = [answer["result"] for answer in answers if answer["id"] == 2]
    assert "peers" in json.loads(called["content"][0]["text"])


def test_an_empty_batch_gets_one_error(server):
    assert outcomes([server.ask([])]) == [("None", -32600)]


@pytest.mark.parametrize(
    "message",
    [
        [notification("notifications/roots/list_changed")] * 2,
        notification("notifications/cancelled", {"requestId": [1]}),
        notification("nothing/such"),
        {"jsonrpc": "2.0", "id": 9, "result": {}},
        {"jsonrpc": "2.0", "id": 9, "error": {"code": -32601, "message": "No."}},
    ],
)
def test_notifications_and_responses_get_no_answer(server, message):
    assert server.ignores(message)


@pytest.mark.parametrize(
    ("message", "codes"),
    [
        (request(5, "tools/call", ["peers"]), {-32600, -32602}),
        (request(5, "ping", []), {-32600, -32602}),
        (request(5, "ping", "text"), {-32600}),
        (request(5, "ping") | {"jsonrpc": "1.0"}, {-32600}),
        (request(5, 12), {-32600}),
        (request(5, "initialize", {"clientInfo": "me"}), {-32602}),
        (request(5, "notifications/initialized"), {-32601}),
        (request(5, "tools/list", {"cursor": "made up"}), {-32602}),
        (request(5, "tools/call", {}), {-32602}),
        (request(5, "tools/call", {"name": 5}), {-32602}),
        (request(5, "tools/call", {"name": "peers", "arguments": [1]}), {-32602}),
        (request(5, "tools/call", {"name": "hook", "arguments": "text"}), {-32602}),
        (request(5, "tools/call", {"name": "hook", "_meta": "text"}), {-32602}),
    ],
)
def test_a_bad_request_gets_an_error_with_its_own_id(server, message, codes):
    answer = server.ask(message)
    assert answer["id"] == 5 and answer["error"]["code"] in codes


@pytest.mark.parametrize("call_id", [None, True, 1.5, [1], {}])
def test_an_id_must_be_a_string_or_an_integer(server, call_id):
    assert outcomes([server.ask(request(call_id, "ping"))]) == [("None", -32600)]


def test_an_unknown_tool_is_a_protocol_error_and_a_bad_argument_is_the_tools(server):
    error = server.ask(request(6, "tools/call", {"name": "pears"}))["error"]
    assert error["code"] == -32602 and "Closest match: 'peers'" in error["message"]
    call = {"name": "peers", "arguments": {"limit": "many"}}
    assert server.ask(request(7, "tools/call", call))["result"]["isError"]


def test_a_revision_that_has_no_batches_gets_none_over_http(solo):
    status, _ = Http(solo).post([request(1, "ping")], **{"MCP-Protocol-Version": "2025-06-18"})
    assert status == 400


def test_a_cancelled_call_leaves_its_batch_and_an_id_in_use_is_refused(channel):
    wait = request("wait", "tools/call", {"name": "inbox", "arguments": {"wait_seconds": 55}})
    channel.write([wait, request(8, "ping")])
    assert outcomes([channel.ask(wait)]) == [("wait", -32600)]
    cancel = notification("notifications/cancelled", {"requestId": "wait"})
    assert outcomes(channel.ask(cancel)) == [("8", 0)]


def test_a_notification_with_bad_params_gets_no_answer(channel):
    assert channel.ignores(notification("notifications/cancelled", [1]))
