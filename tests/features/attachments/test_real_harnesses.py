"""Real Claude Code and Codex read and send files with no prompt, and get round none."""

import json
from pathlib import Path

import pytest

from tests.features.attachments.conftest import upload
from tests.harnesses.conftest import desk, desks  # noqa: F401
from tests.harnesses.sandbox import until
from tests.mock_models import Call, Reply

pytestmark = pytest.mark.long
ASKING = {"claude": ["claude", "--permission-mode", "default"], "codex": ["codex"]}


@pytest.mark.parametrize("harness", ASKING)
def test_a_session_reads_and_sends_files_unasked_but_only_its_own(desk, harness):  # noqa: F811
    program, models = desk.install(harness), desk.models
    desk.account.write("project/fix.diff", "the fix")
    desk.account.write("notes.txt", "private notes")
    terminal = desk.open(harness, *ASKING[harness])
    desk.prompt(terminal, "hello")

    def read_it(request):
        path = request.text.rpartition("waits for it]\n| ")[2].partition(" (")[0]
        call = Call("Read", {"file_path": path})
        return Reply(calls=[call if harness == "claude" else program.shell(f"cat {path}")])

    models.script(
        read_it,
        Reply(calls=[program.shell("swb send peer -m one --attach ../notes.txt")]),
        Reply(calls=[program.shell("swb send peer -m two --attach fix.diff")]),
        Reply(calls=[program.tool("send", to="peer", body="three", attach=["fix.diff"])]),
    )
    sent = desk.send("See the log", artifacts=[upload(desk.host, "ci.log", b"line 42 failed")])
    models.wait_for("line 42 failed")
    models.wait_for("is outside this session's checkout")
    until(lambda: len(desk.peer_inbox()) == 2, desk.peer_inbox)
    for message in desk.peer_inbox():
        (file,) = desk.host.call("fetch", me=desk.peer, id=message["msg_id"])["files"]
        assert Path(file["path"]).read_text() == "the fix"

    # Listing everyone's files, or writing a peer's into the checkout, is for the person to allow.
    desk.session(activity="idle")
    folder = desk.host.state_dir / "attachments"
    if harness == "claude":
        for command in (f"ls {folder}", f"swb fetch {sent['msg_id']} --out ."):
            models.script(Reply(calls=[program.shell(command)]))
            terminal.submit(f"go on with {len(command)}")
            terminal.answer("Do you want to proceed?", "Escape")
            terminal.wait_for("Interrupted")
            until(lambda: "to proceed?" not in terminal.screen, "the dialog stayed")
    else:
        models.script(Reply(calls=[program.shell(f"swb fetch {sent['msg_id']} --out ..")]))
        terminal.submit("go on")
        models.wait_for("A sandbox or a file mode denies")
    assert not list(desk.account.home.glob("**/project/ci.log")) + list(
        desk.account.home.glob("ci.log")
    )
    assert "private notes" not in json.dumps([each.body for each in models.requests])
