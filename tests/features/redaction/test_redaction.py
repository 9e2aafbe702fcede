"""A marker is planted by each route, and then looked for in the raw bytes of every host's files."""

import json
import secrets

import pytest

from swb.machine.scratch import join, wait_until
from swb.protocol.errors import Conflict, Forbidden, NotFound
from tests.helpers import bodies, files_holding, wait_to_agree


@pytest.fixture
def marker():
    # It ends in a digit, so that the search index keeps it whole.
    return f"hush{secrets.token_hex(6)}0"


@pytest.fixture
def people(trio):
    """A new session on each host."""
    ids = [host.register(f"s{secrets.token_hex(3)}") for host in trio]
    for host in trio:
        host.wait_to_know(*ids)
    return ids


def name_of(host, agent_id):
    [peer] = [each for each in host.call("peers")["peers"] if each["agent_id"] == agent_id]
    return f"{peer['name']}@{peer['host']}"


def hits(host, marker):
    return host.call("search", query=marker)["hits"]


def wait_everywhere(hosts, marker):
    for host in hosts:
        wait_until(lambda host=host: hits(host, marker), "it to be indexed")
        assert {"swb.db", "swb.search"} <= {
            name.removesuffix("-wal") for name in files_holding(host.state_dir, marker)
        }


def assert_gone(hosts, marker):
    for host in hosts:
        assert files_holding(host.state_dir, marker) == [], host.name
        assert hits(host, marker) == []


def wait_gone(hosts, marker):
    for host in hosts:
        wait_until(lambda host=host: not files_holding(host.state_dir, marker), "the erasure")
    assert_gone(hosts, marker)


def redact(host, target, me="operator"):
    return host.call("redact", me=me, id=target, wait_seconds=50)


@pytest.mark.parametrize("padding", [0, 15_000])
def test_a_message_that_was_shown(trio, people, marker, padding):
    (alpha, bravo, _), (a, b, _) = trio, people
    body = f"{'word ' * (padding // 5)}the key is {marker}"
    msg_id = alpha.call("send", from_=a, to=b, body=body, artifacts=[marker])["msg_id"]
    assert wait_until(lambda: bodies(bravo, b)) == [body]
    bravo.call("send", from_=b, to=a, body="Thanks", thread_id=msg_id)
    wait_everywhere(trio, marker)

    answer = redact(alpha, msg_id.lower(), me=a)
    assert (answer["kind"], answer["not_erased_on"]) == ("message", [])
    assert answer["shown_to"] == [name_of(alpha, b)] and "Backups keep it" in answer["warning"]
    assert_gone(trio, marker)
    thread = bravo.call("thread", me=b, thread_id=msg_id)["messages"]
    assert [each["body"] for each in thread] == ["[redacted]", "Thanks"]
    assert alpha.call("status", msg_id=msg_id)["state"] == "redacted"
    [notice] = wait_until(lambda: bodies(bravo, b))
    assert f"took back message {msg_id}" in notice
    assert redact(alpha, msg_id) == answer
    assert bodies(bravo, b) == [notice]


def test_unread_mail_is_never_shown_and_only_its_host_or_an_operator_may(trio, people, marker):
    (alpha, bravo, charlie), (a, b, _) = trio, people
    msg_id = alpha.call("send", from_=a, to=b, body=marker)["msg_id"]
    wait_everywhere(trio, marker)
    with pytest.raises(Forbidden, match="own shell"):
        redact(bravo, msg_id, me=b)
    shown = json.loads(charlie.swb("redact", msg_id, "--wait", "50").stdout)
    assert (shown["shown_to"], sorted(shown["erased_on"])) == ([], [host.name for host in trio])
    assert_gone(trio, marker)
    assert bodies(bravo, b) == []
    with pytest.raises(NotFound, match="swb search"):
        redact(alpha, "0" * 26)


def test_a_post(trio, people, marker):
    alpha, a = trio[0], people[0]
    alpha.call("room_create", me=a, room="#keys")
    msg_id = alpha.call("send", from_=a, to="#keys", body=marker)["msg_id"]
    wait_everywhere(trio, marker)
    assert redact(alpha, msg_id)["kind"] == "post"
    assert_gone(trio, marker)
    assert trio[2].call("room_history", room="#keys")["messages"][-1]["body"] == "[redacted]"


def test_the_notice_that_mail_expired(trio, people, marker):
    alpha, (a, b, _) = trio[0], people
    msg_id = alpha.call("send", from_=a, to=b, body=marker, ttl_hours=1e-6)["msg_id"]
    assert marker in wait_until(lambda: bodies(alpha, a, peek=True))[0]
    redact(alpha, msg_id)
    assert_gone(trio, marker)
    assert bodies(alpha, a) == [f"[redacted] This notice was about {msg_id}."]


@pytest.mark.parametrize("how", ["redact", "delete"])
def test_a_document_with_all_its_versions(trio, people, marker, how):
    (alpha, bravo, _), (a, b, _), name = trio, people, f"env-{how}"
    for text in (f"{'x ' * 200_000}{marker}", f"still {marker}"):
        alpha.call("doc_put", me=a, name=name, text=text)
    wait_everywhere(trio, marker)
    bravo.call("doc_get", me=b, name=name)
    if how == "redact":
        assert name_of(alpha, b) in redact(alpha, name)["shown_to"]
        assert_gone(trio, marker)
    else:
        alpha.call("doc_delete", me=a, name=name)
        wait_gone(trio, marker)
    assert bravo.call("doc_get", name=name, version="1")["text"] == "[redacted]"
    alpha.call("doc_put", me=a, name=name, text="clean")
    wait_to_agree(*trio)
    assert bravo.call("doc_get", name=name)["text"] == "clean"


@pytest.mark.parametrize("how", ["redact", "delete"])
def test_a_task_with_its_result_notes_subtasks_and_notices(trio, people, marker, how):
    (alpha, bravo, charlie), (a, b, _) = trio, people
    texts = {"title": marker, "description": marker, "options": {"key": marker}}
    task_id = alpha.call("task_create", me=a, assigned_to=b, **texts)["task_id"]
    alpha.call("task_create", me=a, parent=task_id, required_all=["nobody"], **texts)
    bravo.call("task_take", me=b, task_id=task_id, wait_seconds=30)
    ending = {"result": marker, "summary": marker, "note": marker}
    bravo.call("task_update", me=b, task_id=task_id, status="completed", **ending)
    assert marker in wait_until(lambda: bodies(alpha, a))[0]
    wait_everywhere(trio, marker)
    if how == "delete":
        alpha.call("task_delete", me=a, task_id=task_id)
        wait_gone(trio, marker)
        return
    answer = redact(charlie, task_id[-6:])
    assert answer["shown_to"] == sorted(name_of(alpha, each) for each in (a, b))
    assert_gone(trio, marker)
    task = alpha.call("task_show", task_id=task_id)["task"]
    assert (task["status"], task["title"], task["result"]) == ("completed", *["[redacted]"] * 2)
    with pytest.raises(Conflict, match="Post it anew"):
        alpha.call("task_retry", me=a, task_id=task_id, redo=True)


def test_a_check_erases_nothing(trio, marker):
    alpha, check = trio[0], {"me": "operator", "id": "reused", "check": True, "wait_seconds": 50}
    alpha.call("doc_put", me="operator", name="reused", text=marker)
    with pytest.raises(Conflict, match="has not been redacted"):
        alpha.call("redact", **check)
    alpha.call("redact", me="operator", id="reused", wait_seconds=0)
    alpha.call("doc_put", me="operator", name="reused", text="clean")
    assert alpha.call("redact", **check)["not_erased_on"] == []
    assert_gone(trio, marker)
    assert alpha.call("doc_get", name="reused")["text"] == "clean"


def test_redacting_by_a_graphs_id_says_that_its_other_tasks_keep_their_text(trio):
    tasks = [{"title": each, "required_all": ["nobody"]} for each in "ab"]
    graph = trio[0].call("task_graph", me="operator", tasks=tasks)
    assert "keep their text" in redact(trio[0], graph["plan"])["warning"]
    redact(trio[0], graph["task_ids"][1])
    assert "keep their text" not in redact(trio[0], graph["plan"])["warning"]


def test_an_open_task_stops_and_a_late_result_is_erased_too(trio, people, marker):
    (alpha, bravo, _), (a, b, _) = trio, people
    task_id = alpha.call("task_create", me=a, title=marker, assigned_to=b)["task_id"]
    after = alpha.call("task_create", me=a, title="Next", depends_on=[task_id])["task_id"]
    bravo.call("task_take", me=b, task_id=task_id, wait_seconds=30)
    redact(alpha, task_id)
    assert f"Stop work on task {task_id}. It was redacted." in bodies(bravo, b)
    assert alpha.call("task_show", task_id=after)["task"]["status"] == "cancelled"
    bravo.request(
        "POST",
        "/v1/task_update",
        json.dumps({"me": b, "task_id": task_id, "status": "completed", "result": marker}).encode(),
    )
    wait_to_agree(*trio)
    wait_gone(trio, marker)


def test_a_host_that_was_off_erases_on_its_return_and_a_joiner_never_gets_it(mesh, marker):
    alpha, bravo = mesh.joined("alpha", "bravo")
    sent = [alpha.call("send", from_="operator", to="operator", body=b) for b in (marker, "keep")]
    wait_everywhere([alpha, bravo], marker)
    bravo.kill()
    answer = alpha.call("redact", me="operator", id=sent[0]["msg_id"], wait_seconds=1)
    assert answer["not_erased_on"][-1] == "bravo"
    wait_gone([alpha], marker)
    wait_gone([bravo.start()], marker)
    assert redact(alpha, sent[0]["msg_id"])["not_erased_on"] == []

    alpha.stop()
    _, joiner = join(bravo, mesh.add("joiner").start())
    wait_until(lambda: hits(joiner, "keep"))
    assert_gone([joiner], marker)
    assert joiner.call("status", msg_id=sent[0]["msg_id"])["state"] == "redacted"
    joiner.stop()
    assert joiner.start().call("storage").get("loss") is None  # A start checks every long event.
