"""A real Claude Code leads a team with its tools, and its worker's reply wakes it."""

from tests.harnesses.conftest import desks  # noqa: F401
from tests.mock_models import Call, Reply

PROFILE = """
[workers.loud]
exec = "until [ -e go ]; do sleep 0.05; done; tr a-z A-Z"
"""


def test_a_workers_reply_wakes_its_lead(desks):  # noqa: F811
    desk = desks("alpha")
    claude = desk.install("claude")
    desk.account.write(".local/state/swb/config.toml", PROFILE)
    desk.models.script(
        Reply(calls=[claude.tool("team_create", team="choir")]),
        Reply(calls=[Call("mcp__swb__team_add", {"name": "tenor", "profile": "loud"})]),
        Reply(calls=[claude.tool("send", to="tenor", body="sing it out")]),
        Reply("Waiting for the tenor."),
    )
    terminal = desk.open("claude", *claude.interactive, "--allowedTools=mcp__swb")
    terminal.submit("start a choir")
    terminal.wait_for("Waiting for the tenor.")
    desk.session(harness="claude", activity="idle")

    (desk.account.project / "go").touch()
    assert "from tenor@alpha" in desk.models.wait_for("| SING IT OUT").text
