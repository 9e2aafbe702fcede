"""How soon a task reaches a taker, and how many no-op tasks a host can schedule."""

import statistics
import time
from collections.abc import Iterator

from swb.bench.mail import deliveries, pair
from swb.bench.measure import UNLIMITED, Caller, Row, Scale, compared, latency
from swb.machine.scratch import Host, Mesh
from swb.protocol.errors import SwbError

IN_FLIGHT = 500
RUNS = 3


def run(scale: Scale) -> Iterator[Row]:
    with Mesh() as mesh:
        alone = mesh.add("alone").start()
        yield latency("task to a waiting taker, one host", _task_delays(alone, alone, scale))
        for count in (scale.of(1000, 50), scale.of(10_000, 200)):
            rate = statistics.median(schedule(alone, count) for _ in range(RUNS))
            note = f"posted, taken and completed durably, {IN_FLIGHT} in flight"
            yield Row(f"scheduling {count:,} no-op tasks", rate, "tasks/s", note=note)
        alone.stop()
        alpha, bravo = mesh.joined("alpha", "bravo", **UNLIMITED)
        tasks_ms, mail_ms = _task_delays(alpha, bravo, scale), deliveries(alpha, bravo, scale, 200)
        yield compared("task to a waiting taker, two hosts", tasks_ms, mail_ms, "a message")


def _task_delays(source: Host, target: Host, scale: Scale) -> list[float]:
    """Milliseconds from the start of `task_create` until a waiting `task_take` has the task."""
    creator, taker = pair(source, target, "tasks")
    creating, taking = Caller(source), Caller(target)
    samples = []
    for _ in range(scale.of(200, 20)):
        taking.start("task_take", me=taker, wait_seconds=30)
        time.sleep(0.005)
        started = time.perf_counter()
        creating.start("task_create", me=creator, title="No-op", description=scale.body)
        task = taking.finish()["task"]
        samples.append((time.perf_counter() - started) * 1000)
        creating.finish()
        taking("task_update", me=taker, task_id=task["task_id"], status="completed")
    return samples


def schedule(host: Host, count: int) -> float:
    """Tasks a second, from the start of posting until the last result is on disk."""
    creator, taker = pair(host, host, "tasks")
    call = Caller(host)
    started = time.perf_counter()
    drafts = [{"title": f"No-op {number}"} for number in range(count)]
    plan = call("task_graph", me=creator, tasks=drafts)["plan"]
    held = call("task_batch", me=taker, take=IN_FLIGHT)["tasks"]
    while held:
        done = {"status": "completed", "result": "ok"}
        results = [{"task_id": t["task_id"], "attempt": t["attempt"], **done} for t in held]
        held = call("task_batch", me=taker, updates=results, take=IN_FLIGHT)["tasks"]
    elapsed_s = time.perf_counter() - started
    completed = call("tasks", plan=plan, status="completed", limit=count, result_chars=0)["tasks"]
    if len(completed) != count:
        raise SwbError(f"Only {len(completed)} of {count} tasks were completed.")
    return count / elapsed_s
