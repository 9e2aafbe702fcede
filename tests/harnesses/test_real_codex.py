"""The corners of Codex: its shared app-server, its sandbox and its subagents."""

from tests.harnesses.sandbox import until
from tests.mock_models import Reply


def test_the_session_follows_its_terminal_and_ends_with_it(desk):
    codex, models = desk.install("codex"), desk.models
    assert "FAIL codex: wired, but its hooks are not trusted" in desk.doctor()
    terminal = desk.open("codex")
    first = desk.session(activity="idle", wakeable=False)
    assert "ok   codex" in desk.doctor()

    # The sandbox lets a plain verb through, and denies the socket to anything else.
    models.script(Reply(calls=[codex.shell('swb send peer -m "$(echo denied)"')]))
    desk.send("before any prompt")
    terminal.submit("hello")
    assert "You are project@alpha" in models.wait_for("| before any prompt").text
    assert "sandbox_workspace_write.network_access" in models.wait_for("sandbox or a file").text
    assert desk.account.run("pgrep", "-fc", "swb serve").stdout.strip() == "1"

    desk.session(activity="idle")
    terminal.submit("/clear")
    desk.session(wakeable=False)
    desk.send("after clear")
    terminal.submit("a fresh start")
    assert "before any prompt\n[" not in models.wait_for("| after clear").text
    assert desk.session(name="project", activity="idle")["agent_id"] != first["agent_id"]

    terminal.submit("/quit")
    terminal.wait_for("[exited]")
    requests, late = len(models.requests), desk.send("after quit")
    until(lambda: not desk.roster(), desk.roster)
    assert len(models.requests) == requests
    desk.wait_for_state(late, "arrived")

    terminal = desk.open("codex", "codex", "resume", "--last")
    desk.session(not_wakeable_because="it has had no prompt yet")
    assert len(models.requests) == requests
    terminal.submit("carry on")
    assert "a fresh start" in models.wait_for("| after quit").text
    desk.session(name="project")


def test_without_the_app_server_a_queued_notice_wakes_it(desk):
    desk.install("codex")
    desk.open("codex", "codex", "--no-daemon").submit("hello")
    desk.models.wait_for("hello")
    desk.session(activity="idle", wakeable=True)
    desk.send("by the queue")
    request = desk.models.wait_for("| by the queue")
    assert not [m for m in request.messages if m.get("role") == "user" and "| by the" in str(m)]


def test_two_terminals_under_one_app_server_are_two_sessions(desk):
    codex = desk.install("codex")
    desk.open("codex")
    desk.session(name="project")
    # The profile has the name of a subcommand that is headless.
    desk.account.write(".codex/review.config.toml", "")
    desk.open("codex", "codex", "--profile", "review").submit("hello")
    desk.models.wait_for("hello")
    second = desk.session(name="project-2", activity="idle", wakeable=True)
    calls = [codex.shell("swb send peer -m shell"), codex.tool("send", to="peer", body="tool")]
    desk.models.script(*(Reply(calls=[call]) for call in calls))
    desk.send("who are you?", to="project-2")
    until(lambda: len(desk.peer_inbox()) == 2, desk.peer_inbox)
    assert {message["from"] for message in desk.peer_inbox()} == {second["agent_id"]}
