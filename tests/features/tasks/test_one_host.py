import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from ulid import ULID

from swb.protocol.errors import Conflict, Forbidden, InvalidArgument, NotFound, TooLarge
from swb.protocol.limits import MIB
from tests.features.tasks.conftest import row, statuses, wait_status


@pytest.fixture
def lead(solo, session):
    return session(solo)


@pytest.fixture
def worker(solo, session):
    return session(solo, "write")


def test_a_task_that_needs_write_never_goes_to_a_read_only_session(solo, session):
    lead, reader = session(solo), session(solo, "read")
    created = lead("task_create", title="Fix it", required_all=[lead.lane, "Write"])
    task_id = created["task_id"]
    assert created["waiting_because"] == f"no session has {lead.lane} and write"
    assert reader.take() is None
    with pytest.raises(Forbidden, match="lacks write"):
        reader.take(task_id=task_id)
    with pytest.raises(Forbidden, match="lacks write"):
        reader("task_update", task_id=task_id, status="completed")
    with pytest.raises(Conflict, match="lacks write"):
        lead("task_update", task_id=task_id, assigned_to=reader.name)
    with pytest.raises(Conflict, match="lacks write"):
        lead.create(required_all=["write"], assigned_to=reader.name)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(reader.take, 50)
        reader("heartbeat", capabilities=[reader.lane, "write"])
        assert waiting.result()["task_id"] == task_id


def test_any_of_the_tags_will_do_and_a_model_gives_some(solo, session, lead):
    task_id = lead.create(required_any=["family:gpt", "host:local"])
    assert session(solo, model="claude-opus-4-1").take() is None
    local = session(solo, model="qwen3:8b")
    peers = solo.call("peers", tags=[lead.lane, "size:8b"])["peers"]
    assert [peer["agent_id"] for peer in peers] == [local.id]
    assert local.take()["task_id"] == task_id


def test_a_session_can_narrow_what_it_takes(solo, session, lead):
    elsewhere = session(solo, "gpu", "from:bravo")
    task_id = lead.create(required_all=["gpu"])
    assert row(solo, task_id)["waiting_because"].endswith("its owner can add --from solo")
    specialist = session(solo, "gpu", "plan", "only:plan")
    assert elsewhere.take() is specialist.take() is None
    planning = lead.create(required_all=["plan"])
    assert specialist.take()["task_id"] == planning
    assert session(solo, "gpu", "from:bravo", "from:solo").take()["task_id"] == task_id


def test_a_teammate_takes_only_what_is_assigned_to_it_or_asks_for_its_team(solo, session, lead):
    teammate = session(solo, "team:login", "member:1")
    lead.create(title="Unrelated")
    assert teammate.take() is None
    asking = [
        {"assigned_to": teammate.name},
        {"required_all": ["team:login"]},
        {"required_any": ["team:login", "team:other"]},
    ]
    for fields in asking:
        assert lead.create(**fields) == teammate.take()["task_id"]
    assert teammate.take() is None


def test_priority_then_the_longest_chain_then_age(lead, worker):
    needs = {"old": [], "new": [], "wide": [], "w1": ["wide"], "w2": ["wide"], "w3": ["wide"]}
    ids = lead.graph({**needs, "deep": [], "d1": ["deep"], "urgent": {"priority": 1}})
    assert worker.take()["key"] == "urgent"
    lead.create(depends_on=[ids["d1"]])
    taken = worker("task_batch", take=10)["tasks"]
    assert [task["key"] for task in taken] == ["deep", "wide", "old", "new"]


def test_the_taker_gets_the_brief_and_whole_results(solo, lead, worker):
    brief = {"depends_on": ["a", "b"], "description": "Join them.", "options": {"n": [1]}}
    ids = lead.graph({"a": [], "b": [], "join": brief})
    big = "é" * (MIB // 2)
    first = worker.take()
    with pytest.raises(TooLarge):
        worker.finish(first, result=big + ".")
    worker.finish(first, result=big)
    assert row(solo, ids["join"])["waiting_because"] == f"it depends on {ids['b'][-6:]}"
    worker.finish(worker.take(), result="small")
    task = worker.take()
    assert (task["description"], task["options"]) == ("Join them.", {"n": [1]})
    assert [each["result"] for each in task["dependencies"]] == [big, "small"]
    listed = solo.call("tasks", plan=ids["b"])["tasks"]
    assert [(len(t["result"] or ""), "result_cut" in t) for t in listed] == [
        (1000, True),
        (5, False),
        (0, False),
    ]


@pytest.mark.parametrize(
    ("needs", "error", "words"),
    [
        ({"ok": [], "a": ["b"], "b": ["a"]}, InvalidArgument, "cycle: . → . → ."),
        ({"ok": [], "a": ["a"]}, InvalidArgument, "cycle: a → a"),
        ({"a": {"parent": "b"}, "b": {"parent": "a"}}, InvalidArgument, "`parent` has a cycle"),
        ({"build": [], "a": ["biuld"]}, NotFound, "Closest match: 'build'"),
        ({"ok": [], "a": {"key": "ok"}}, InvalidArgument, "Two tasks have the key"),
        ({"ok": [], "a": {"title": " \n"}}, InvalidArgument, "blank"),
        ({"ok": [], "a": {"documents": ["missing"]}}, NotFound, "missing"),
    ],
)
def test_a_wrong_graph_is_refused_whole(solo, lead, needs, error, words):
    with pytest.raises(error, match=words):
        lead.graph(needs)
    assert solo.call("tasks", created_by=lead.id)["tasks"] == []


def test_posting_again_with_the_same_id_changes_nothing(solo, lead):
    task_id = str(ULID())
    assert lead.create(task_id=task_id) == lead.create(task_id=task_id.lower()) == task_id
    with pytest.raises(Conflict):
        lead.create(task_id=task_id, title="Something else")
    assert len(solo.call("tasks", created_by=lead.id)["tasks"]) == 1


@pytest.mark.parametrize("named", ["a", "c"])
def test_failure_cascades_and_retry_resets_in_place(solo, lead, worker, named):
    ids = lead.graph({"a": [], "b": ["a"], "c": ["b"]})
    worker.finish(worker.take(), "failed", note="No network.")
    assert statuses(solo, ids) == dict.fromkeys("abc", "failed")
    assert row(solo, ids["c"])["caused_by"] == ids["b"]
    (notice,) = lead.mail()
    assert "(a) failed: No network." in notice and "3 failed" in notice
    lead("task_retry", task_id=ids[named][-6:].lower())
    assert statuses(solo, ids) == {"a": "pending", "b": "blocked", "c": "blocked"}
    again = worker.take()
    assert (again["task_id"], again["attempts"]) == (ids["a"], 2)
    assert again["history"][0]["reason"] == "No network."


def test_a_task_with_another_failed_dependency_stays_failed(solo, lead, worker):
    ids = lead.graph({"a": [], "b": [], "join": ["a", "b"]})
    for _ in "ab":
        worker.finish(worker.take(), "failed")
    lead("task_retry", task_id=ids["a"])
    assert row(solo, ids["join"])["caused_by"] == ids["b"]
    lead("task_skip", task_id=ids["b"])
    worker.finish(worker.take())
    assert [each["status"] for each in worker.take()["dependencies"]] == ["completed", "skipped"]


def test_a_long_chain_cascades_and_comes_back(solo, lead, worker):
    ids = lead.graph({f"k{n}": [f"k{n - 1}"] if n else [] for n in range(2000)})
    worker.finish(worker.take(), "failed")
    assert row(solo, ids["k1999"])["status"] == "failed"
    lead("task_retry", task_id=ids["k0"])
    assert row(solo, ids["k1999"])["status"] == "blocked"


def test_a_completed_task_is_run_again_only_on_purpose(lead, worker):
    task_id = lead.create(options={"cap": 1})
    worker.finish(worker.take())
    with pytest.raises(Conflict, match="redo"):
        lead("task_retry", task_id=task_id)
    lead("task_retry", task_id=task_id, redo=True, options={"cap": 2}, note="Shorter.")
    task = worker.take()
    assert (task["options"], task["notes"][0]["text"]) == ({"cap": 2}, "Shorter.")


def test_cancelling_reaches_subtasks_dependants_and_the_worker(solo, lead, worker):
    ids = lead.graph({"top": [], "after": ["top"]})
    task = worker.take()
    ids["part"] = worker.create(parent=ids["top"], notify=False)
    ids["piece"] = worker.create(parent=ids["part"], notify=False)
    with ThreadPoolExecutor() as pool:
        hearing = pool.submit(solo.call, "task_wait", task_id=ids["top"], status="in_progress")
        lead("task_cancel", task_id=ids["top"], note="Wrong branch.")
        assert hearing.result()["task"]["status"] == "cancelled"
    assert set(statuses(solo, ids).values()) == {"cancelled"}
    (notice,) = worker.mail()
    assert notice.startswith("Stop work") and "Wrong branch." in notice
    assert lead.mail() == []
    with pytest.raises(Conflict, match="cancelled by"):
        worker.finish(task, result="Too late")
    with pytest.raises(Conflict, match="parent"):
        worker.create(parent=ids["top"])
    worker.finish(task, None, usage=[{"model": "m", "cost_usd": 0.5}])
    assert row(solo, ids["top"])["usage"][0]["cost_usd"] == 0.5


def test_only_the_creator_or_assignee_deletes(solo, session, lead, worker):
    ids = lead.graph({"a": {"assigned_to": worker.name}, "b": ["a"]})
    stranger = session(solo)
    for verb in ("delete", "cancel", "skip"):
        with pytest.raises(Forbidden):
            stranger(f"task_{verb}", task_id=ids["a"])
    with pytest.raises(Conflict, match="depends on"):
        worker("task_delete", task_id=ids["a"])
    lead("task_delete", task_id=ids["b"])
    worker("task_delete", task_id=ids["a"])
    assert solo.call("tasks", created_by=lead.id)["tasks"] == []
    with pytest.raises(NotFound, match="deleted"):
        solo.call("task_wait", task_id=ids["a"])


def test_an_assignee_is_woken_and_may_finish_without_taking(solo, session, lead, worker):
    other = session(solo)
    task_id = lead.create(assigned_to=other.name)
    assert row(solo, task_id)["status"] == "assigned" and task_id in other.mail()[0]
    assert worker.take() is None
    lead("task_update", task_id=task_id, assigned_to=worker.name)
    assert task_id in worker.mail()[0]
    worker("task_update", task_id=task_id, status="completed", result="42")
    assert lead.mail() == [f"Your task {task_id} (Work) was completed by {worker.name}@solo: 42"]


def test_a_repeat_counts_once_and_a_stale_attempt_overwrites_nothing(solo, session, lead, worker):
    task_id, usage = lead.create(), [{"model": "m", "input_tokens": 10, "cost_usd": 1}]
    first = worker.take()
    assert worker.finish(first, "pending", usage=usage) == "pending"
    other = session(solo)
    second = other.take()
    with pytest.raises(Conflict, match="already ended"):
        worker.finish(first, result="stale")
    with pytest.raises(Forbidden, match="don't hold"):
        worker.finish(second, result="stolen")
    for _ in range(2):
        other.finish(second, result="fresh", note="Done.", usage=usage)
    with pytest.raises(Conflict):
        other.finish(second, result="changed")
    task = row(solo, task_id)
    assert (task["result"], task["attempts"], len(task["notes"])) == ("fresh", 1, 1)
    assert (task["usage"][0]["input_tokens"], task["usage"][0]["cost_usd"]) == (20, 2)


def test_a_stopped_worker_does_not_end_the_retry(solo, lead, worker):
    task_id = lead.create()
    worker.take()
    lead("task_cancel", task_id=task_id)
    lead("task_retry", task_id=task_id)
    with pytest.raises(Conflict, match="no longer counts"):
        worker("task_update", task_id=task_id, status="failed", note="Told to stop.")
    assert row(solo, task_id)["status"] == "pending"
    worker.take()
    assert worker("task_update", task_id=task_id, status="completed")["status"] == "completed"


def test_a_refused_result_does_not_take_the_task(solo, lead, worker):
    task_id = lead.create()
    with pytest.raises(TooLarge):
        worker("task_update", task_id=task_id, status="completed", result="x" * (2**20 + 1))
    assert row(solo, task_id)["status"] == "pending"


def test_a_dead_worker_loses_its_tasks_and_a_slow_one_keeps_its_own(solo, session, lead, worker):
    ids = lead.graph({"slow": [], "once": [], "twice": {"max_attempts": 2}})
    slow = worker.take()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        doomed = session(solo, pid=process.pid)
        assert len(doomed("task_batch", take=2)["tasks"]) == 2
        process.kill()
    assert "died while working" in wait_status(solo, ids["once"], "failed")["reason"]
    assert "died while working" in lead.mail()[0]
    assert worker.take()["task_id"] == ids["twice"]
    assert worker.finish(slow) == "completed"


def test_one_refusal_in_a_batch_stops_nothing_else(solo, lead, worker):
    ids = lead.graph({"a": [], "b": ["a"]})
    worker.take()
    updates = [{"task_id": each, "status": "completed"} for each in (ids["b"], ids["a"])]
    answer = worker("task_batch", updates=updates, take=5)
    assert [(r["task_id"], r["code"]) for r in answer["refused"]] == [(ids["b"], "forbidden")]
    assert [task["key"] for task in answer["tasks"]] == ["b"]


def test_pages_and_the_change_feed_miss_nothing(solo, lead, worker):
    ids = lead.graph({"root": [], **{f"k{n}": ["root"] for n in range(6)}})
    seen, cursor = [], 0
    while cursor is not None:
        page = solo.call("tasks", plan=ids["root"], limit=3, cursor=cursor)
        seen, cursor = [task["key"] for task in page["tasks"]] + seen, page["next_cursor"]
    assert seen == list(ids)
    worker.finish(worker.take())
    lead("task_delete", task_id=ids["k0"])
    changed, deleted, after = [], [], page["next_after"]
    while len(changed + deleted) < 7:
        page = solo.call("tasks", plan=ids["root"], limit=2, after=after)
        assert page["next_after"] > after
        changed += [task["status"] for task in page["tasks"]]
        deleted, after = deleted + page.get("deleted", []), page["next_after"]
    assert (changed, deleted) == (["completed", *["pending"] * 5], [ids["k0"]])
    assert solo.call("tasks", plan=ids["root"], after=after)["tasks"] == []


def test_a_resumed_session_is_reminded_of_its_tasks(solo, session, lead):
    worker = session(solo, session_id="resumed")
    task_id = lead.create(title="Port the client")
    worker.take()
    payload = '{"session_id": "resumed", "source": "compact"}'
    hook = solo.swb("hook", "claude", "SessionStart", stdin=payload, SWB_SESSION_PID="900001")
    assert f"You hold task {task_id}: Port the client" in hook.stdout
