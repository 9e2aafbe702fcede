import asyncio
import sys

import pytest

from swb.workers.backend import MAX_RESULT_BYTES, CutOff, Job, JobFailed, Unavailable
from swb.workers.command import CommandBackend
from tests.workers.helpers import STUBBORN, all_ended, pids_in, task_row


@pytest.mark.parametrize("text", ["$(touch hacked); `id` 你好", "x" * 1_000_000], ids=len)
async def test_the_task_goes_in_as_text_and_the_result_comes_out(tmp_path, text):
    assert await CommandBackend("cat", tmp_path).run(Job(text)) == text


async def test_a_command_need_not_read_its_input(tmp_path):
    assert await CommandBackend("echo hi", tmp_path).run(Job("x" * 1_000_000)) == "hi"


async def test_a_failure_keeps_the_output_and_says_why(tmp_path):
    with pytest.raises(JobFailed, match=r"exited with 3\. disk full") as failure:
        await CommandBackend("echo half; echo disk full >&2; exit 3", tmp_path).run(Job(""))
    assert failure.value.partial == "half"


async def test_exit_status_75_gives_the_task_back(tmp_path):
    with pytest.raises(Unavailable):
        await CommandBackend("exit 75", tmp_path).run(Job(""))


async def test_endless_output_is_cut_off(tmp_path):
    with pytest.raises(CutOff) as failure:
        await CommandBackend("yes", tmp_path).run(Job(""))
    assert len(failure.value.partial) <= MAX_RESULT_BYTES


async def test_a_background_child_neither_holds_up_the_result_nor_outlives_it(tmp_path):
    pid = await CommandBackend("sleep 600 & echo $!", tmp_path).run(Job(""))
    await all_ended([int(pid)])


async def test_a_cancel_ends_everything_that_the_command_started(tmp_path):
    backend = CommandBackend(STUBBORN.format(python=sys.executable), tmp_path)
    running = asyncio.create_task(backend.run(Job("")))
    pids = await pids_in(tmp_path)
    running.cancel()
    await all_ended(pids)


async def test_a_command_does_not_pass_for_the_session_that_started_the_worker(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("SWB_AGENT_ID", "claude:box:1:lead")
    monkeypatch.setenv("CLAUDE_CODE_MESSAGING_TOKEN", "the lead's")
    backend = CommandBackend(
        "echo $SWB_AGENT_ID $CLAUDE_CODE_MESSAGING_TOKEN $SWB_TASK_ID", tmp_path
    )
    assert await backend.run(Job("", task=task_row(task_id="T1"))) == "T1"


async def test_the_last_words_of_a_command_that_fails_at_once_are_kept(tmp_path):
    for _ in range(30):
        with pytest.raises(JobFailed, match="no such thing"):
            await CommandBackend("echo no such thing >&2; exit 1", tmp_path).run(Job(""))
