"""What a worker adds to a task, beyond the time of the work itself."""

import asyncio
import time
from collections.abc import Iterator

from swb.bench.measure import Caller, Row, Scale, latency
from swb.client import Client
from swb.machine.scratch import Host, Mesh
from swb.protocol.errors import SwbError
from swb.protocol.limits import MIB
from swb.workers.backend import Backend, Job
from swb.workers.command import CommandBackend
from swb.workers.worker import Worker


class Echo(Backend):
    name = "echo"

    async def run(self, job: Job) -> str:
        return job.prompt


def run(scale: Scale) -> Iterator[Row]:
    rounds = scale.of(200, 10)
    with Mesh() as mesh:
        host = mesh.add("alone").start()
        host.register("hand", capabilities=["by-hand"])
        for what, backend, body, times in (
            ("that does nothing", Echo(), scale.body, rounds),
            ("that runs cat", CommandBackend("cat", host.home), scale.body, rounds),
            ("that echoes 1 MB", Echo(), "x" * (MIB - 100), rounds // 10 + 1),
        ):
            worked, by_hand = zip(*asyncio.run(_pairs(host, backend, body, times)), strict=True)
            row = latency(f"task posted to result read, worker {what}", worked)
            added_ms = row.value - latency("", by_hand).value
            row.note = f"{added_ms:+.1f} ms on the same calls made by hand"
            yield row


def _task_ms(call: Caller, body: str, tag: str) -> float:
    time.sleep(0.005)
    started = time.perf_counter()
    draft = {"title": "Echo", "description": body, "required_all": [tag]}
    task_id = call("task_create", me="operator", notify=False, **draft)["task_id"]
    if tag == "by-hand":
        call("task_take", me="hand")
        call("task_update", me="hand", task_id=task_id, status="completed", result=body)
    if not (call("task_wait", task_id=task_id)["task"]["result"] or "").endswith(body):
        raise SwbError(f"Task {task_id} came back without its result.")
    return (time.perf_counter() - started) * 1000


async def _pairs(host: Host, backend: Backend, body: str, rounds: int) -> list[list[float]]:
    """In each round, the time of a task done by the worker, and of one done by direct calls."""

    def interleaved() -> list[list[float]]:
        call = Caller(host)
        return [[_task_ms(call, body, tag) for tag in ("worker", "by-hand")] for _ in range(rounds)]

    async with Client(host.env, autostart=False) as client, asyncio.TaskGroup() as tasks:
        worker = Worker(client, backend, state_dir=host.state_dir)
        tasks.create_task(worker.run())
        await worker.ready.wait()
        pairs = await asyncio.to_thread(interleaved)
        worker.stop()
    return pairs
