"""The barrier, between real nodes."""

import asyncio

from swb.mesh.members import Described, Profile
from swb.node.barrier import AskHeads
from tests.node.test_requests import RELAY, TARGET, line_of


async def test_a_host_reports_its_old_stream_until_the_new_one_is_committed(tmp_path):
    async with line_of(tmp_path, "target") as line:
        relay, target = line.nodes["relay"], line.nodes["target"]
        assert await target.wait_for(["routes"], lambda: target.reaches(RELAY), 30)
        assert await target.barrier.catch_up(RELAY, 30)
        on_disk, go_on, commit = asyncio.Event(), asyncio.Event(), target.world.commit

        async def commit_then_pause(db):
            await commit(db)
            on_disk.set()
            await go_on.wait()

        earlier = target.log.stream
        target.log.stream = f"{TARGET}-aaaaaaaa"  # As after a restart.
        target.world.commit = commit_then_pause
        written = target.write(lambda: target.emit(Described(Profile("target", protocol=2))))
        await on_disk.wait()
        reply = await relay.requests.ask(TARGET, AskHeads(heads={}), 30)
        go_on.set()
        await written
        assert earlier in reply.heads


async def test_a_silent_host_is_not_awaited_past_the_timeout(tmp_path):
    async with line_of(tmp_path, "asker", "target") as line:
        asker, timeouts = line.nodes["asker"], []

        async def stay_silent(host, request, timeout_s):
            timeouts.append(timeout_s)
            await asyncio.sleep(timeout_s)

        asker.requests.ask = stay_silent
        assert not await asker.barrier.catch_up(TARGET, 0.1)
        assert max(timeouts) <= 0.1
