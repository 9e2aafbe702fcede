"""A stand-in for every model, to try a run with no keys. The daemon and the tasks are real."""

import asyncio
import random

from msgspec import json

from swb.features.tasks import TaskRow
from swb.planner.calls import options_of
from swb.workers.backend import METERED, WORKER, Backend, Job, Usage

MODEL = "simulated"
LONGEST_CALL_S = 0.3
_BYTES_PER_TOKEN = 4

_PARTS = {"facts": "Gather the facts", "options": "List the options", "risks": "Weigh the risks"}
_FIRST_WAVE = {
    "add": [
        {"id": name, "title": title, "brief": f"{title}.", "depends_on": ["goal"], "effort": "low"}
        for name, title in _PARTS.items()
    ]
}
_SECOND_WAVE = {
    "add": [
        {"id": "answer", "title": "Write the answer", "brief": "Combine.", "depends_on": [*_PARTS]}
    ],
    "finish": "answer",
}


class SimulatedBackend(Backend):
    name = model = MODEL
    role_tags = (WORKER, METERED)

    async def run(self, job: Job) -> str:
        assert job.task
        await asyncio.sleep(random.uniform(0.3, 1) * LONGEST_CALL_S)
        purpose = options_of(job.task).info.purpose
        if purpose.role == "router":
            reply = "PLAN: a simulation shows the longer way"
        elif purpose.role == "planner":
            reply = json.encode(_FIRST_WAVE if purpose.number == 1 else _SECOND_WAVE).decode()
        elif purpose.role == "reviewer":
            reply = "PASS"
        else:
            reply = _placeholder(job.task)
        tokens = [len(text) // _BYTES_PER_TOKEN for text in (job.prompt, reply)]
        job.usage.append(Usage(MODEL, tokens[0], tokens[1], cost_usd=0))
        return reply


def _placeholder(task: TaskRow) -> str:
    text = f"Summary: simulated.\n\nA real model's work on “{task.title}” would stand here."
    rows = [f"| {each.title} | {len(each.result or '')} |" for each in task.dependencies]
    table = "\n".join(["| It was handed | Characters |", "|---|--:|", *rows])
    return f"{text}\n\n{table}" if rows else text
