"""Scripted stories on the simulator's hosts, where weeks can pass."""

import asyncio

from swb.protocol.limits import MINUTE_MS
from tests.simulator.tasks import let_stalls_last

OPERATOR = {"me": "operator"}


async def post(host, title, me="operator", **fields):
    return (await host.call("task_create", me=me, title=title, **fields)).task_id


async def show(host, task_id):
    return (await host.call("task_show", task_id=task_id)).task


async def session(host, name, **fields):
    """A new session in the name's own folder, so it succeeds an ended one of that name."""
    fields = {"harness": "sim", "pid": 0, "cwd": f"/nowhere/{name}", **fields}
    session_id = host.sim.random.randbytes(4).hex()
    return (await host.call("register", session_id=session_id, name=name, **fields)).agent_id


async def notices(host, me):
    """The text of a session's new mail, which it acks."""
    messages = (await host.call("inbox", me=me, limit=100)).messages
    for message in messages:
        await host.call("ack", me=me, msg_id=message.msg_id)
    return "\n".join(message.body for message in messages)


async def minutes_pass(sim, minutes):
    await asyncio.sleep(3)
    await let_stalls_last(sim, minutes * MINUTE_MS)
