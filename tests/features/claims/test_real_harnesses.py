"""A real harness edits a claimed file, and its model is warned."""

import pytest

from tests.harnesses.conftest import desks  # noqa: F401
from tests.harnesses.fakes import Hooks
from tests.mock_models import Call, Reply

PATCH = "*** Begin Patch\n*** Add File: login.py\n+print()\n*** End Patch"
UNATTENDED = {
    "claude": ["claude", "-p", "--permission-mode", "acceptEdits"],
    "codex": ["codex", "exec", "--dangerously-bypass-hook-trust", "--sandbox", "workspace-write"],
}


@pytest.mark.parametrize("blocks", [False, True], ids=["informs", "blocks"])
@pytest.mark.parametrize("harness", UNATTENDED)
def test_the_model_is_shown_who_has_claimed_the_file(desks, harness, blocks):  # noqa: F811
    desk = desks("alpha", SWB_CLAIMS_BLOCK_EDITS=str(blocks))
    desk.install(harness)
    file = desk.account.project / "login.py"
    note = "rotating the keys"
    desk.host.call("claim", me=desk.peer, subject="project:*.py", exclusive=True, note=note)
    earlier = Hooks(desk.host, "kimi", cwd=desk.account.project, SWB_SESSION_PID="0")
    earlier.run("PreToolUse", tool_name="Write", tool_input={"path": "login.py"})
    file.touch()
    earlier.run("Stop")
    file.unlink()
    calls = {
        "claude": Call("Write", {"file_path": str(file), "content": "print()\n"}),
        "codex": Call("apply_patch", PATCH),
    }
    desk.models.script(Reply(calls=[calls[harness]]))
    desk.account.run(*UNATTENDED[harness], "add a login page")
    asked, told = desk.models.requests
    assert note not in asked.text
    assert f"| peer@alpha has an exclusive claim on project:*.py ({note})" in told.text
    assert file.exists() != blocks
    assert ("edited project:login.py" in earlier.context("UserPromptSubmit")) != blocks
