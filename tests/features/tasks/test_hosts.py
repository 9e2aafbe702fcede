from concurrent.futures import ThreadPoolExecutor

import pytest

from swb.bench.measure import Caller
from swb.machine.scratch import wait_linked, wait_until
from swb.protocol.errors import Conflict
from tests.features.tasks.conftest import row, wait_status

DIAMOND = {
    "split": {"required_all": ["plan"]},
    "code": {"required_all": ["write"], "depends_on": ["split"]},
    "audit": {"required_all": ["read"], "depends_on": ["split"]},
    "join": {"required_all": ["plan"], "depends_on": ["code", "audit"]},
}


def work(session, count):
    for _ in range(count):
        task = session.take(50)
        inputs = ",".join(each["result"] for each in task.get("dependencies", []))
        session.finish(task, result=f"{task['key']}@{session.host.name}({inputs})")


def run_diamond(planner, writer, reader):
    with ThreadPoolExecutor() as pool:
        list(pool.map(work, [planner, writer, reader], [2, 1, 1]))


def test_a_graph_fans_out_and_in_over_three_hosts(trio, session):
    alpha, bravo, charlie = trio
    lead = session(alpha)
    ids = lead.graph(DIAMOND)
    run_diamond(session(alpha, "plan"), session(bravo, "write"), session(charlie, "read"))
    for host in trio:
        result = wait_status(host, ids["join"], "completed")["result"]
        assert result == "join@alpha(code@bravo(split@alpha()),audit@charlie(split@alpha()))"
    (notice,) = lead.mail()
    assert "4 completed" in notice


def test_32_takers_on_three_hosts_take_each_of_1000_tasks_once(trio, session):
    lead = session(trio[0])
    takers = [session(trio[number % 3]) for number in range(32)]
    taken = []

    def race(taker):
        while len(taken) < 1000:
            if task := taker.take(0.5):
                taken.append(task["task_id"])
                taker.finish(task, result=taker.id)

    with ThreadPoolExecutor(32) as pool:
        racing = pool.map(race, takers)
        ids = lead.graph({f"k{number}": [] for number in range(1000)})
        list(racing)
    assert sorted(taken) == sorted(ids.values())
    wait_until(lambda: not lead.host.call("tasks", plan=ids["k0"], status="open")["tasks"])
    tasks = lead.host.call("tasks", plan=ids["k0"], limit=1000)["tasks"]
    assert {(t["status"], t["attempts"], t["result"] == t["assigned_to"]) for t in tasks} == {
        ("completed", 1, True)
    }
    assert {task["worker"].partition("@")[2] for task in tasks} == {"alpha", "bravo", "charlie"}


def test_a_taker_that_hangs_up_strands_nothing(trio, session):
    alpha, bravo, _ = trio
    lead, quitter, stayer = session(alpha), session(bravo), session(bravo)
    call = Caller(bravo)
    call.start("task_take", me=quitter.id, wait_seconds=50)
    call.connection.close()
    assert stayer.take(0.2) is None
    task_id = lead.create()
    assert stayer.take(50)["task_id"] == task_id


def test_work_goes_on_while_hosts_are_off_and_after_its_home_is_removed(mesh, session):
    alpha, bravo, charlie = mesh.joined("alpha", "bravo", "charlie")
    lead, writer = session(alpha), session(charlie, "write")
    ids = lead.graph(DIAMOND, home="bravo")
    at_home = lead.graph({key: {"required_all": ["write"], "priority": 1} for key in "ab"})
    running = writer.take(50)
    wait_status(bravo, ids["split"], "pending")

    alpha.kill()
    run_diamond(session(bravo, "plan"), writer, session(bravo, "read"))
    assert row(charlie, at_home["b"])["waiting_because"] == "its home, alpha, is unreachable"
    writer.finish(running, result="Done while home was off.")
    alpha.start()
    wait_status(alpha, ids["join"], "completed")
    assert wait_status(alpha, at_home["a"], "completed")["result"] == "Done while home was off."
    assert any("4 completed" in notice for notice in lead.mail())

    ids = session(bravo).graph({"held": {"required_all": ["gpu"]}})
    session(alpha, "gpu").take(50)
    alpha.kill()
    bravo.call("host_remove", name="alpha")
    inherited = writer.take(50)
    assert (inherited["task_id"], inherited["home"]) == (at_home["b"], "bravo")
    assert "was removed" in wait_status(charlie, ids["held"], "failed")["reason"]


def test_a_held_task_outlasts_a_crash_of_agentd(mesh, session):
    host = mesh.add("alpha").start()
    worker = session(host)
    ids = worker.graph({"a": [], "b": ["a"]})
    task = worker.take()
    host.kill()
    host.start()
    assert worker.take() is None
    (held,) = host.call("tasks", assigned_to=worker.id, status="in_progress")["tasks"]
    assert held["attempt"] == task["attempt"] == worker.take(task_id=ids["a"])["attempt"]
    worker.finish(task)
    assert worker.take()["key"] == "b"


def test_a_restored_home_grants_nothing_until_it_has_heard_everyone(mesh, session, tmp_path):
    alpha, bravo = mesh.joined("alpha", "bravo")
    local, remote = session(alpha), session(bravo)
    ids = local.graph({"a": [], "b": [], "c": []})
    backup = str(tmp_path / "backup.db")

    def restore():
        alpha.stop()
        bravo.stop()
        for path in alpha.state_dir.glob("swb.db*"):
            path.unlink()
        done = alpha.swb("restore", backup)
        assert done.returncode == 0, done.stderr
        alpha.start()
        assert local.take() is None
        assert "yet to hear from bravo" in row(alpha, ids["c"])["waiting_because"]
        with pytest.raises(Conflict, match="swb task resume"):
            alpha.call("task_retry", me="operator", task_id=ids["a"])

    assert alpha.swb("backup", backup).returncode == 0
    assert remote.take(50)["key"] == "a"
    restore()
    bravo.start()
    wait_linked(alpha, bravo)
    assert local.take(50)["key"] == "b"
    assert row(alpha, ids["a"])["assigned_to"] == remote.id

    restore()
    assert alpha.call("task_resume") == {"was_paused": True, "unheard": ["bravo"]}
    assert local.take()
