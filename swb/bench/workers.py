"""What a worker adds to a task, beyond the time of the work itself."""

import asyncio
import statistics
import time
from collections.abc import Iterator

from swb.bench.measure import Caller, Row, Scale, latency, timed_ms
from swb.client import Client
from swb.protocol.errors import SwbError
from swb.protocol.limits import MIB
from swb.scratch import Host, Mesh
from swb.workers.backend import Backend, Job
from swb.workers.command import CommandBackend
from swb.workers.worker import Worker


class Echo(Backend):
    name = "echo"

    async def run(self, job: Job) -> str:
        return job.prompt


def measure(scale: Scale) -> Iterator[Row]:
    rounds = scale.of(200, 10)
    with Mesh() as mesh:
        host = mesh.add("alone").start()
        for what, backend, body, times in (
            ("that does nothing", Echo(), scale.body, rounds),
            ("that runs cat", CommandBackend("cat", host.home), scale.body, rounds),
            ("that echoes 1 MB", Echo(), "x" * (MIB - 100), rounds // 10 + 1),
        ):
            bare_ms = statistics.median(by_hand(host, body) for _ in range(times))
            samples = asyncio.run(by_worker(host, backend, body, times))
            row = latency(f"task posted to result read, worker {what}", samples)
            row.note = f"{row.value - bare_ms:+.1f} ms on the same calls made by hand"
            yield row


def _result(call: Caller, task_id: str, body: str) -> None:
    if not (call("task_wait", task_id=task_id)["task"]["result"] or "").endswith(body):
        raise SwbError(f"Task {task_id} came back without its result.")


def _post(call: Caller, body: str) -> str:
    posted = call("task_create", me="operator", title="Echo", description=body, notify=False)
    return str(posted["task_id"])


def by_hand(host: Host, body: str) -> float:
    """The floor: post, take, finish and read, with no worker between."""
    call = Caller(host)

    def one_task() -> None:
        task_id = _post(call, body)
        call("task_take", me="operator")
        call("task_update", me="operator", task_id=task_id, status="completed", result=body)
        _result(call, task_id, body)

    try:
        return timed_ms(one_task)
    finally:
        call.connection.close()


async def by_worker(host: Host, backend: Backend, body: str, rounds: int) -> list[float]:
    def post_and_wait() -> list[float]:
        call, samples = Caller(host), []
        for _ in range(rounds):
            time.sleep(0.005)
            samples.append(timed_ms(lambda: _result(call, _post(call, body), body)))
        return samples

    async with Client(host.env, autostart=False) as client, asyncio.TaskGroup() as tasks:
        worker = Worker(client, backend, state_dir=host.state_dir)
        tasks.create_task(worker.run())
        await worker.ready.wait()
        samples = await asyncio.to_thread(post_and_wait)
        worker.stop()
    return samples
