import asyncio
import inspect

import psutil

from swb.features.tasks import TaskRow
from swb.machine.scratch import wait_until

# Starts a child that ignores SIGTERM and another that leaves the group, and names both.
STUBBORN = (
    "(trap '' TERM; exec sleep 600) & one=$!; "
    "{python} -c 'import os, time; os.setsid(); time.sleep(600)' & "
    "echo $one $! > pids.new; mv pids.new pids; wait"
)


async def eventually(condition, timeout_s=60):
    """The first true result of `condition`, which may be async."""
    async with asyncio.timeout(timeout_s):
        while True:
            result = condition()
            if result := await result if inspect.isawaitable(result) else result:
                return result
            await asyncio.sleep(0.02)


async def pids_in(folder):
    await eventually((folder / "pids").exists)
    return [int(pid) for pid in (folder / "pids").read_text().split()]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def all_ended(pids):
    await eventually(lambda: not any(map(is_running, pids)))


def task_row(title="", **fields):
    """A task with None in each required field that isn't given."""
    required = TaskRow.__struct_fields__[: -len(TaskRow.__struct_defaults__)]
    return TaskRow(**dict.fromkeys(required) | {"title": title} | fields)


def peer(host, name):
    return next((each for each in host.call("peers")["peers"] if each["name"] == name), None)


def task(host, task_id):
    found = host.call("tasks", task_id=task_id)["tasks"]
    return found[0] if found else {}


def post(host, title, **fields):
    return host.call("task_create", **{"me": "operator", "title": title} | fields)["task_id"]


def reaches(host, task_id, status="completed"):
    def check():
        found = task(host, task_id)
        assert status == "failed" or found.get("status") != "failed", found
        return found if found.get("status") == status else None

    return wait_until(check, f"{task_id} to be {status}")


def ask(host, to, body, sender="operator"):
    return host.call("send", from_=sender, to=to, body=body, wait_seconds=60)["reply"]["body"]
