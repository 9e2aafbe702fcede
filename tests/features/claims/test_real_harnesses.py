"""A real harness is warned of a claimed file, and takes over work that it can then edit."""

import re

import pytest

from tests.harnesses.conftest import desks  # noqa: F401
from tests.harnesses.fakes import Hooks
from tests.mock_models import Call, Reply
from tests.repos.repositories import make_repo, save, write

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


@pytest.mark.long
@pytest.mark.parametrize("harness", UNATTENDED)
def test_a_harness_accepts_code_and_edits_it_unasked(desks, harness):  # noqa: F811
    desk = desks("alpha")
    desk.install(harness)
    project = desk.account.project
    write(theirs := save(make_repo(project.parent / "theirs"), a="one"), a="half made")
    giver = desk.host.register("giver", harness="script", cwd=str(theirs))
    desk.host.call("claim", me=giver, subject="ENG-7")

    def accept(_request):
        peers = desk.host.call("peers")["peers"]
        (receiver,) = [peer["agent_id"] for peer in peers if peer["harness"] == harness]
        offer = desk.host.call("handoff", me=giver, claim_id="ENG-7", to=receiver)
        fields = {"handoff_id": offer["handoff_id"]}
        calls = {
            "claude": Call("mcp__swb__claim", fields),
            "codex": Call("claim", fields, "mcp__swb"),
        }
        return Reply(calls=[calls[harness]])

    def edit(request):
        work = re.search(r"/[\w./-]+/\.swb/worktrees/[\w-]+", request.text)[0]
        calls = {
            "claude": Call("Write", {"file_path": f"{work}/login.py", "content": "print()\n"}),
            "codex": Call("apply_patch", PATCH.replace("login.py", f"{work}/login.py")),
        }
        return Reply(calls=[calls[harness]])

    desk.models.script(accept, edit)
    desk.account.run(*UNATTENDED[harness], "take over")
    (work,) = project.glob(".swb/worktrees/eng-7-*")
    assert [(work / name).read_text() for name in ("a", "login.py")] == ["half made", "print()\n"]
