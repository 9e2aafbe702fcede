"""What released workers and planners have stored must stay readable."""

from hashlib import sha256
from importlib import import_module

import pytest

from swb.planner.calls import CallInfo, Purpose, options_of
from swb.workers import children
from swb.workers.backend import Job
from swb.workers.folder import WorkerFolder
from swb.workers.headless import HeadlessBackend
from swb.workers.runner import JobRunner
from tests.workers.helpers import task_row

HARNESS_KEYS = {"claude": "Claude", "codex": "Codex", "opencode": "OpenCode", "pi": "Pi"}


@pytest.mark.parametrize(("harness", "key"), HARNESS_KEYS.items())
async def test_a_harness_finds_its_stored_conversation(tmp_path, monkeypatch, harness, key):
    async def recall(self, job):
        return job.conversation

    monkeypatch.setattr(children, "require_program", str)
    monkeypatch.setattr(HeadlessBackend, "run", recall)
    folder = WorkerFolder(tmp_path, "w")
    folder.path.mkdir(parents=True)
    digest = sha256(f"{key} claude:alpha:s1".encode()).hexdigest()[:24]
    (folder.path / f"conversation-{digest}").write_text("earlier")
    runner = JobRunner(HeadlessBackend(harness, tmp_path), folder, 1, None, None)
    assert (await runner.start(Job("and then?"), "claude:alpha:7:s1")).result == "earlier"


@pytest.mark.parametrize(
    ("module", "needs", "key"),
    [
        ("acp", "acp", "AcpBackend"),
        ("model", "pydantic_ai", "ModelBackend"),
        ("remote", "a2a", "RemoteBackend"),
    ],
)
def test_the_other_back_ends_keep_their_keys(module, needs, key):
    pytest.importorskip(needs, reason="needs an extra")
    kind = getattr(import_module(f"swb.workers.{module}"), key)
    assert object.__new__(kind).conversation_format == key


def test_the_options_of_a_planners_call_are_read():
    call = {"purpose": {"role": "planner", "number": 2}, "sitting": "A", "serial": 5}
    call |= {"metered": False, "plan_limits": [100, 3]}
    task = task_row(options={"call": call, "max_cost_usd": 0.5, "max_tokens": 900})
    assert options_of(task).info == CallInfo(Purpose("planner", number=2), "A", 5, False, (100, 3))
