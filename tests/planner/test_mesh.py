"""The command, with workers and planners in processes of their own on several hosts."""

import json
import signal
import threading
from collections import Counter

import pytest

from swb.machine.scratch import wait_until
from swb.workers import keys
from tests.mock_models import Reply
from tests.planner.conftest import HAIKU, answer, step

pytest.importorskip("pydantic_ai", reason="needs the models extra")


def fan_in(*names):
    return {"add": [step("all", steps=[step(name) for name in names])], "finish": "all"}


def ended(process, code=0):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == code, errors
    assert "Traceback" not in errors
    return json.loads(output)


def completed(host, run_id):
    return {
        task["title"] for task in host.call("tasks", parent=run_id, status="completed")["tasks"]
    }


def test_the_budget_holds_with_64_calls_in_flight_on_three_hosts(trio, team, start_worker, launch):
    for host in trio:
        flags = ["--model", HAIKU, "--from", "any", "--concurrency", "22"]
        start_worker(
            host, "w", *flags, **team.env | {"ANTHROPIC_BASE_URL": f"{team.url}/{host.name}"}
        )
    wait_until(lambda: len(trio[0].call("peers", tags=["worker"])["peers"]) == 3)
    hold, billed = threading.Event(), []

    def as_dear_as_can_be(name, request):
        tokens = len(request.text.encode()), request.body["max_tokens"]
        billed.append((tokens[0] * 1 + tokens[1] * 5) / 1e6)
        # Every third answer is cut off, and has to be paid for all the same.
        cut_off = name.endswith(("0", "3", "6"))
        return answer(
            name, input_tokens=tokens[0], output_tokens=tokens[1], hold=hold, cut_off=cut_off
        )

    team.work = as_dear_as_can_be
    team.turns += [fan_in(*(f"p{n}" for n in range(99)))]
    flags = ["--mode", "plan", "--parallel", "64", "--max-output-tokens", "4000"]
    process = launch(trio[0], "goal", *flags)
    wait_until(lambda: len(billed) >= 64, "64 calls in flight")
    assert {request.path.split("/")[1] for request in team.of("worker")} == {h.name for h in trio}
    hold.set()

    result = ended(process, 3)
    assert result["partial"]
    assert "$1.50" in result["stopped_because"]
    assert 1.48 < result["cost_usd"] <= 1.50
    assert result["cost_usd"] == pytest.approx(sum(billed) + 35e-6)
    assert "## p1\n\nRAW-p1-END" in result["answer"]
    assert "## p0 (unfinished)" in result["answer"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_an_ended_run_resumes_and_repeats_no_finished_task(solo, team, launch, how):
    hold = threading.Event()
    team.work = lambda name, request: answer(name, hold=hold if name == "slow" else None)
    team.turns += [fan_in("a", "b", "slow")]
    process = launch(solo, "goal", "--worker", HAIKU, TMPDIR=str(solo.home), **team.env)
    team.wait_for("do <slow>")
    wait_until(lambda: {"a", "b"} <= completed(solo, process.run_id))
    process.send_signal(how)
    if how == signal.SIGINT:
        result = ended(process, 130)
        assert result["partial"]
        assert result["answer"] == "## a\n\nRAW-a-END\n\n## b\n\nRAW-b-END"
        assert solo.call("tasks", status="open")["tasks"] == []
    process.wait()
    hold.set()
    wait_until(lambda: not list(solo.home.glob("swb-ask-*")), "its folder to go")

    result = ended(launch(solo, "--resume", process.run_id[-6:].lower(), **team.env))
    assert (result["partial"], result["answer"]) == (False, "RAW-all-END")
    assert Counter(team.worked_on()) == {"a": 1, "b": 1, "slow": 2, "all": 1}
    assert len(team.of("router")) == len(team.of("planner")) == 1
    # The interrupted call counts at its worst: 8,192 tokens at $5 a million.
    assert result["unreported_usd" if how == signal.SIGKILL else "cost_usd"] > 0.04


def test_a_resume_collects_what_a_mesh_worker_finished_meanwhile(solo, team, start_worker, launch):
    start_worker(solo, "w", "--model", HAIKU, **team.env)
    hold = threading.Event()
    team.work = lambda name, request: answer(name, hold=hold)
    team.turns += [fan_in("slow")]
    process = launch(solo, "goal", "--mode", "plan", TMPDIR=str(solo.home))
    team.wait_for("do <slow>")
    process.kill()
    process.wait()
    again = launch(solo, "--resume", process.run_id)
    hold.set()
    assert ended(again)["answer"] == "RAW-all-END"
    assert team.worked_on() == ["slow", "all"]


def test_a_run_on_another_host_outlives_the_laptop_and_restarts(mesh, team, start_worker, launch):
    laptop, server = mesh.joined("laptop", "server")
    planner = start_worker(server, "planner", "--planner", "--from", "laptop")
    start_worker(server, "w", "--model", HAIKU, **team.env)
    wait_until(lambda: len(laptop.call("peers")["peers"]) == 2)
    hold = threading.Event()
    team.work = lambda name, request: answer(name, hold=hold)
    team.turns += [fan_in("stopped"), fan_in("a", "b")]

    process = launch(laptop, "goal", "--on", "server", "--mode", "plan")
    team.wait_for("do <stopped>")
    process.send_signal(signal.SIGINT)
    assert ended(process, 130)["partial"]
    wait_until(lambda: not server.call("tasks", status="open")["tasks"])

    run_id = json.loads(laptop.swb("ask", "goal", "--on", "Server", "--detach").stdout)["run_id"]
    laptop.kill()
    team.wait_for("do <a>")
    server.kill()
    server.start()
    planner.kill()
    planner.wait()
    start_worker(server, "planner", "--planner", "--from", "laptop")
    hold.set()
    assert server.call("task_wait", task_id=run_id)["task"]["result"] == "RAW-all-END"

    result = ended(launch(laptop.start(), "--resume", run_id))
    assert (result["answer"], sum(row["calls"] for row in result["spend"])) == ("RAW-all-END", 5)
    assert team.worked_on() == ["stopped", "a", "b", "all"]


def test_a_killed_workers_task_goes_to_another_kind(solo, team, start_worker, launch):
    model = start_worker(solo, "model", "--model", HAIKU, **team.env)
    start_worker(solo, "program", "--exec", "echo from a program", "--tag", "agent")
    start_worker(solo, "counter", "--exec", "wc -w")
    hold = threading.Event()
    team.work = lambda name, request: Reply("never heard", hold=hold)
    process = launch(solo, "goal", "--mode", "direct")
    team.wait_for("The brief")
    model.kill()
    model.wait()
    result = ended(process)
    hold.set()
    assert result["answer"] == "from a program"
    assert "1 task went to workers that can't be held to a cap" in result["notes"][0]
    assert "never reported" in result["notes"][1]


def test_a_runs_own_workers_read_the_shared_keys(mesh, team, launch):
    host = mesh.add("alpha").start()
    keys.write_file(host.state_dir / keys.SHARED_FILE, team.env)
    process = launch(host, "goal", "--mode", "direct", "--worker", HAIKU)
    assert "RAW-direct-END" in ended(process)["answer"]
