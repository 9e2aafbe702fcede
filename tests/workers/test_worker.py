"""`swb worker` as a real process, on real daemons."""

import json
import re
import signal
import sys

import psutil
import pytest

from swb.machine.scratch import wait_until
from swb.protocol.errors import SwbError
from swb.workers import profile
from swb.workers.folder import WorkerFolder
from tests.mock_models import Failure, Reply
from tests.workers.conftest import provider_environment
from tests.workers.helpers import STUBBORN, ask, is_running, peer, post, reaches, task

# Runs the task's title as a shell command.
OBEY = ("--exec", 'eval "$(head -n 1)"')
WAIT_FOR_GO = "echo run >> runs; until [ -e go ]; do sleep 0.02; done; echo done"


def test_work_from_another_host_waits_until_the_owner_allows_it(trio, start_worker):
    alpha, bravo, _ = trio
    shy = start_worker(bravo, "shy", "--exec", "tr a-z A-Z", "--tag", "shout")
    assert "takes work from bravo only" in shy.log.read_text()
    wait_until(lambda: peer(alpha, "shy"))
    foreign = post(alpha, "from afar", required_all=["shout"])
    local = post(bravo, "from here", required_all=["shout"])
    assert reaches(bravo, local)["result"] == "FROM HERE"
    assert "--from alpha" in task(alpha, foreign)["waiting_because"]
    assert "--from alpha" in ask(alpha, "shy", "hello")

    start_worker(bravo, "open", "--exec", "tr a-z A-Z", "--tag", "shout", "--from", "alpha")
    assert reaches(alpha, foreign)["result"] == "FROM AFAR"


def test_a_plan_crosses_three_hosts_and_three_kinds_of_worker_and_survives_a_kill(
    mesh, start_worker, models, tmp_path
):
    pytest.importorskip("pydantic_ai", reason="needs the models extra")
    pytest.importorskip("a2a", reason="needs the a2a extra")
    alpha, bravo, charlie = mesh.joined("alpha", "bravo", "charlie")
    # A mesh of its own stands for somebody else's A2A agent.
    outside = mesh.add("outside", SWB_A2A_LISTEN="127.0.0.1:0").start()
    start_worker(outside, "theirs", "--exec", "grep -o 'draft of [a-z]*' | tr a-z A-Z")
    url = f"http://127.0.0.1:{(outside.state_dir / 'a2a.port').read_text().strip()}"
    token = (outside.state_dir / "a2a-token").read_text().strip()
    models.respond = lambda request: Reply("draft of " + re.search("[|] (facts)", request.text)[1])

    anywhere = ("--from", "any")
    doomed = start_worker(
        charlie, "doomed", "--exec", "touch began; sleep 600", "--tag=dig", *anywhere
    )
    start_worker(
        bravo, "writer", "--model", "ollama:qwen3:8b", *anywhere, **provider_environment(models)
    )
    start_worker(alpha, "editor", "--a2a", url, *anywhere, SWB_A2A_TOKEN=token)
    dig = post(alpha, "Dig", required_all=["dig"], max_attempts=2)
    write = post(alpha, "Write", required_all=["family:qwen", "size:8b"], depends_on=[dig])
    edit = post(alpha, "Edit", required_all=["a2a"], depends_on=[write])

    wait_until((tmp_path / "began").exists)
    doomed.kill()
    start_worker(charlie, "spare", "--exec", "echo facts", "--tag=dig", *anywhere)
    assert reaches(alpha, edit)["result"] == "DRAFT OF FACTS"
    assert "spare" in task(alpha, dig)["assigned_to"]
    assert task(alpha, write)["usage"][0]["input_tokens"] == 10


def test_a_rate_limited_worker_gives_the_task_to_another_vendors(solo, start_worker, models):
    pytest.importorskip("pydantic_ai", reason="needs the models extra")
    models.respond = lambda request: Failure(429) if request.api == "ollama" else Reply("done")
    keys = provider_environment(models)
    limited = start_worker(
        solo, "limited", "--model", "ollama:qwen3:8b", "--retries=0", "--tag=llm", **keys
    )
    task_id = post(solo, "Think", required_all=["llm"])
    models.wait_for("Think")
    reaches(solo, task_id, "pending")
    start_worker(solo, "other", "--model", "anthropic:claude-haiku-4-5", "--tag=llm", **keys)
    done = reaches(solo, task_id)
    assert done["usage"][0]["model"] == "anthropic:claude-haiku-4-5"
    assert done["usage"][0]["cost_usd"] > 0
    assert done["attempts"] == 1
    assert "Taking no tasks for 15 s" in limited.log.read_text()

    models.script(Reply("half", cut_off=True))
    cut = reaches(solo, post(solo, "Go on", assigned_to="other"), "failed")
    assert (cut["result"], cut["usage"][0]["output_tokens"]) == ("half", 5)
    assert "Cut off" in json.dumps(cut)


def test_tasks_run_side_by_side(solo, start_worker, tmp_path):
    start_worker(solo, "wide", *OBEY, "--concurrency", "3")
    ids = [post(solo, WAIT_FOR_GO, assigned_to="wide") for _ in range(4)]
    wait_until(lambda: (tmp_path / "runs").exists() and len(lines(tmp_path / "runs")) == 3)
    assert task(solo, ids[3])["status"] == "assigned"
    (tmp_path / "go").touch()
    assert [reaches(solo, each)["result"] for each in ids] == ["done"] * 4


def lines(path):
    return path.read_text().split()


def children_of(folder):
    wait_until((folder / "pids").exists)
    return [int(pid) for pid in lines(folder / "pids")]


def test_a_cancel_from_another_host_ends_the_whole_process_group(trio, start_worker, tmp_path):
    alpha, bravo, _ = trio
    start_worker(bravo, "busy", "--exec", STUBBORN.format(python=sys.executable), "--from", "any")
    wait_until(lambda: peer(alpha, "busy"))
    task_id = post(alpha, "Run", assigned_to="busy")
    pids = children_of(tmp_path)
    alpha.call("task_update", me="operator", task_id=task_id, status="cancelled")
    wait_until(lambda: not any(map(is_running, pids)))


def test_a_killed_worker_leaves_no_child_running(solo, start_worker, tmp_path):
    worker = start_worker(solo, "victim", *OBEY)
    task_id = post(solo, "sleep 600 & echo $$ $! > new; mv new pids; wait", assigned_to="victim")
    pids = children_of(tmp_path)
    worker.kill()
    wait_until(lambda: not any(map(is_running, pids)))
    reaches(solo, task_id, "failed")


def test_a_stop_lets_quick_work_finish_and_gives_back_the_rest(solo, start_worker, tmp_path):
    worker = start_worker(solo, "leaving", *OBEY, "--concurrency=2", "--tag=leaving")
    quick = post(solo, WAIT_FOR_GO, required_all=["leaving"])
    slow = post(solo, "sleep 600", required_all=["leaving"])
    wait_until(lambda: worker.log.read_text().count("Took") == 2)
    worker.send_signal(signal.SIGINT)
    wait_until(lambda: "Stopping" in worker.log.read_text())
    (tmp_path / "go").touch()
    reaches(solo, quick)
    worker.send_signal(signal.SIGINT)
    assert worker.wait(60) == 0
    assert task(solo, slow)["status"] == "pending"
    assert not peer(solo, "leaving")


def test_a_result_survives_the_daemons_death(mesh, start_worker, tmp_path):
    host = mesh.add("flaky").start()
    start_worker(host, "steady", *OBEY)
    task_id = post(host, WAIT_FOR_GO)
    wait_until((tmp_path / "runs").exists)
    host.kill()
    (tmp_path / "go").touch()
    wait_until(lambda: list(host.state_dir.glob("workers/*/unsent-*")))
    host.start()
    assert reaches(host, task_id)["result"] == "done"
    assert reaches(host, post(host, "echo again"))["result"] == "again"
    assert lines(tmp_path / "runs") == ["run"]


def test_a_time_limit_and_bad_options_fail_the_task_and_not_the_worker(solo, start_worker):
    start_worker(solo, "strict", *OBEY, "--timeout", "0.2")
    slow = post(solo, "sleep 600", assigned_to="strict")
    odd = post(solo, "true", assigned_to="strict", options={"max_tokens": "many"})
    assert "No answer in 0.2 s" in json.dumps(reaches(solo, slow, "failed"))
    assert "max_tokens" in json.dumps(reaches(solo, odd, "failed")["notes"])


def test_workers_do_not_answer_each_other_for_ever(solo, start_worker):
    start_worker(solo, "ping", "--exec", "cat")
    start_worker(solo, "pong", "--exec", "cat")
    sent = solo.call("send", from_="ping", to="pong", body="hello", wait_seconds=60)
    wait_until(lambda: solo.call("status", msg_id=sent["reply"]["msg_id"])["state"] == "acked")
    assert len(solo.call("thread", me="operator", thread_id=sent["thread_id"])["messages"]) == 2


def test_a_second_worker_cannot_take_a_running_ones_name(solo, start_worker):
    start_worker(solo, "only", "--exec", "cat")
    refused = solo.swb("worker", "--exec", "cat", "--name", "ONLY")
    assert refused.returncode == 3
    assert "running already" in refused.stdout + refused.stderr


def test_a_service_keeps_its_keys_out_of_the_log_and_off_command_lines(solo):
    key = "sk-it's\\a-$ecret-key"
    command = 'printf "%s is %s long" "$ACME_API_KEY" ${#ACME_API_KEY}'
    installed = solo.swb(
        "worker", "--service", "night", "--exec", command, "--env", "ACME_*", ACME_API_KEY=key
    )
    try:
        assert installed.returncode == 0, installed.stderr
        pid = int(wait_until(lambda: peer(solo, "night"))["agent_id"].split(":")[2])
        done = reaches(solo, post(solo, "Tell", assigned_to="night"))
        assert done["result"] == f"[ACME_API_KEY] is {len(key)} long"
        assert "ecret-key" not in str(psutil.Process(pid).cmdline())
        files = [path for path in solo.state_dir.parent.rglob("*") if path.is_file()]
        [holder] = [path for path in files if b"ecret-key" in path.read_bytes()]
        assert holder.stat().st_mode & 0o077 == 0
    finally:
        removed = solo.swb("worker", "--remove-service", "night")
    assert removed.returncode == 0
    wait_until(lambda: not is_running(pid))
    assert not holder.exists()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "Choose one of"),
        ({"exec": "cat", "model": "ollama:x"}, "Choose one of"),
        ({"exec": "cat", "tools": "shell"}, "`tools` is for --model"),
        ({"exec": "cat", "instructions": "Be brief."}, "is for models and harnesses"),
        ({"exec": "cat", "dir": "~no-such-user"}, "no known user"),
        ({"model": "ollama:x", "tools": "read,shel"}, "shel"),
        ({"harness": "vim"}, "harness"),
        ({"exec": "cat", "concurrency": 0}, "concurrency"),
        ({"exec": "cat", "dir": "/no/such/folder"}, "not a folder"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, said):
    with pytest.raises(SwbError, match=said):
        profile.load(settings)


async def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "swb.workers.remote", raising=False)
    monkeypatch.setitem(sys.modules, "a2a", None)
    with pytest.raises(SwbError, match=re.escape("pip install '.[a2a]'")):
        await profile.backend_for(profile.load({"a2a": "http://127.0.0.1:1"}))


def test_a_task_brings_its_documents_and_a_command_acts_as_the_worker(solo, start_worker):
    start_worker(solo, "reader", "--exec", 'cat; swb task update "$SWB_TASK_ID" --note seen >&2')
    solo.call("doc_put", me="operator", name="spec", text="Be brief.")
    done = reaches(solo, post(solo, "Read", assigned_to="reader", documents=["spec"]))
    assert done["result"] == "Read\n\nBe brief."
    assert done["notes"][0]["by"] == done["assigned_to"]


def test_a_grant_whose_answer_was_lost_is_picked_up_after_a_restart(mesh, start_worker):
    host = mesh.add("flaky").start()
    worker = start_worker(host, "steady", "--exec", "cat", "--concurrency=2")
    reaches(host, post(host, "Warm up"))
    host.kill()
    wait_until(lambda: "Can't take tasks" in worker.log.read_text())
    worker.send_signal(signal.SIGSTOP)
    try:
        host.start()
        task_id = post(host, "Unheard")
        host.call("task_take", me="steady")
    finally:
        worker.send_signal(signal.SIGCONT)
    assert reaches(host, task_id)["result"] == "Unheard"


def test_a_result_arrives_though_the_workers_folder_cannot_be_written(solo, start_worker):
    start_worker(solo, "cramped", *OBEY)
    folder = solo.state_dir / "workers" / "worker-cramped"
    spoil = f"rm -r {folder}; touch {folder}; echo done"
    assert reaches(solo, post(solo, spoil, assigned_to="cramped"))["result"] == "done"


def test_a_task_whose_report_is_refused_fails_and_does_not_hang(solo, start_worker, models):
    pytest.importorskip("pydantic_ai", reason="needs the models extra")
    too_long_to_report = "ollama:" + "y" * 200
    flags = ("--model", "ollama:x", "--fallback", too_long_to_report)
    start_worker(solo, "odd", *flags, **provider_environment(models))
    models.script(Failure(429))
    failed = reaches(solo, post(solo, "hello", assigned_to="odd"), "failed")
    assert "refused" in failed["reason"]


def test_a_worker_that_changes_its_back_end_starts_a_new_conversation(solo, start_worker, models):
    pytest.importorskip("pydantic_ai", reason="needs the models extra")
    folder = WorkerFolder(solo.state_dir, "turncoat")
    folder.path.mkdir(parents=True)
    for key in ("kept", "Claude kept"):
        folder.save_conversation(key, '{"id": "a harness\'s session"}')
    models.script(Reply("afresh"))
    flags = ("--model", "ollama:x", "--conversation", "kept")
    start_worker(solo, "turncoat", *flags, **provider_environment(models))
    assert ask(solo, "turncoat", "hello") == "afresh"


def test_a_password_in_an_address_stays_out_of_the_log(solo, start_worker):
    process = start_worker(solo, "leaky", "--exec", "echo no http://me:hunter2@proxy >&2; exit 1")
    failed = reaches(solo, post(solo, "go", assigned_to="leaky"), "failed")
    assert "http://me:[password]@proxy" in failed["reason"]
    assert "hunter2" not in process.log.read_text()


def test_a_result_that_an_earlier_process_left_on_disk_is_sent(solo, start_worker):
    solo.call("register", harness="worker", session_id="heir", name="heir", pid=0)
    task_id = post(solo, "Left over", assigned_to="heir")
    attempt = solo.call("task_take", me="heir", task_id=task_id)["task"]["attempt"]
    usage = [{"model": "m", "input_tokens": 1, "output_tokens": 2, "cost_usd": None, "calls": 1}]
    unsent = {"task_id": task_id, "attempt": attempt, "usage": usage, "status": "completed"}
    folder = WorkerFolder(solo.state_dir, "heir")
    folder.path.mkdir(parents=True)
    (folder.path / "unsent-1").write_text(json.dumps(unsent | {"result": "kept"}))
    start_worker(solo, "heir", "--exec", "cat")
    done = reaches(solo, task_id)
    assert (done["result"], done["usage"]) == ("kept", usage)
