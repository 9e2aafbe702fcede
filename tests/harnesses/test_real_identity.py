"""A mailbox is bound to the right process, in real harnesses."""

import json

import pytest

from tests.harnesses.programs import PROGRAMS
from tests.harnesses.sandbox import Terminal, until
from tests.mock_models import Reply

pytestmark = pytest.mark.long

RESUMES = {"claude": ["--resume"], "codex": ["resume"], "pi": ["--session"]}
QUITS = {"claude": "/exit", "codex": "/quit", "pi": "/quit"}


def pid_of(session):
    return session["agent_id"].split(":")[2]


def quit_harness(terminal, harness):
    terminal.submit(QUITS[harness])
    terminal.wait_for("[exited]")


def assert_woken(desk, terminal, word):
    desk.session(activity="idle", wakeable=True, name="project", claims=["ENG-7"])
    desk.models.script(Reply(f"woken-{word}"))
    desk.send(word)
    terminal.wait_for(f"woken-{word}")


@pytest.mark.parametrize("harness", RESUMES)
def test_a_conversation_that_is_open_twice_ends_with_its_last_terminal(desk, harness):
    program = desk.install(harness)
    first = desk.open(harness)
    desk.prompt(first, "hello")
    me = desk.session()["agent_id"]
    desk.host.call("claim", me=me, subject="ENG-7")
    resume = [*program.interactive, *RESUMES[harness], me.rpartition(":")[2]]

    quit_harness(desk.open(harness, *resume), harness)
    assert_woken(desk, first, "one")

    second = desk.open(harness, *resume)
    desk.prompt(second, "typed in the second")
    assert_woken(desk, second, "two")
    desk.restart()
    desk.session(activity="idle", wakeable=True)
    if harness == "codex":  # Its terminals share the thread, and the first is the one watched.
        quit_harness(first, harness)
        first = second
        until(lambda: desk.session()["agent_id"] != me, desk.roster)
    else:
        desk.account.run("kill", "-9", pid_of(desk.session()))
        desk.session(agent_id=me)
    assert_woken(desk, first, "three")

    quit_harness(first, harness)
    until(lambda: not desk.roster(), desk.roster)


def test_a_fork_and_a_headless_resume_leave_the_session_alone(desk):
    claude = desk.install("claude")
    terminal = desk.open("claude")
    desk.prompt(terminal, "hello")
    me = desk.session()["agent_id"]
    desk.host.call("claim", me=me, subject="ENG-7")
    resume = ["--resume", me.rpartition(":")[2]]
    desk.account.run(*claude.headless, "a side question", *resume)
    fork = desk.open("claude", *claude.interactive, *resume, "--fork-session")
    desk.session(name="project-2", wakeable=False)
    quit_harness(fork, "claude")
    desk.session(agent_id=me)
    assert_woken(desk, terminal, "still here")


@pytest.mark.parametrize(
    ("harness", "prompt_is"),
    [(each, "given") for each in PROGRAMS] + [("gemini", "piped"), ("copilot", "piped")],
)
def test_a_headless_run_leaves_an_ended_sessions_name_and_mail(desk, harness, prompt_is):
    program = desk.install(harness)
    place = {"harness": harness, "cwd": str(desk.account.project)}
    desk.host.call("end", me=desk.host.register("project", **place))
    desk.send("for the person's session")
    if prompt_is == "piped":
        Terminal(desk.account, "sh", "-c", f"echo a one-off | {harness}").wait_for("[exited]")
    else:
        desk.account.run(*program.headless, "a one-off")
    text = desk.models.wait_for("a one-off").text
    assert "You are project-2@alpha" in text and "for the person's session" not in text
    later = desk.host.call("register", session_id="later", pid=0, **place)
    assert later["name"] == "project"
    assert len(desk.host.call("inbox", me="project", unshown=True)["messages"]) == 1


@pytest.mark.parametrize("harness", ["claude", "codex"])
def test_a_pane_of_a_tmux_that_an_agent_started_is_not_that_agent(desk, harness):
    program, project = desk.install(harness), desk.account.project
    flags = ["--sandbox", "danger-full-access"] * (harness == "codex")
    terminal = desk.open(harness, *program.interactive, *flags)
    # The job outlives the agent's shell and loses its parent, as the tmux server does.
    job = "until [ -e go ]; do sleep 0.05; done; swb whoami > job.json"
    call = program.shell(f"tmux -S server new -d; swb whoami > own.json; setsid -f sh -c '{job}'")
    if harness == "codex":
        call.arguments["tty"] = True
    call.arguments[program.shell_argument] += " > /dev/null 2>&1; sleep 0.2"
    desk.models.script(Reply(calls=[call]))
    desk.prompt(terminal, "start a server")
    (project / "go").touch()

    def who(name):
        path = project / f"{name}.json"
        return json.loads(until(lambda: path.exists() and path.read_text(), name))["name"]

    assert who("own") == who("job") == "project"
    desk.account.run("tmux", "-S", "server", "new-window", "swb whoami > pane.json")
    assert who("pane") == "operator"


def test_a_session_is_woken_after_its_machine_is_renamed(desk):
    program = desk.install("claude")
    desk.prompt(desk.open("claude"), "hello")
    me = desk.session()["agent_id"]
    desk.restart(meanwhile=lambda: desk.account.run("hostname", "cafe-wifi"))
    desk.models.script(program.replying("still me"))
    assert desk.send("who is there?", wait_seconds=20)["reply"]["from"] == me
    desk.session(agent_id=me)


def test_claude_gets_mail_when_its_variable_names_the_usual_folder(desk):
    desk.account.env["CLAUDE_CONFIG_DIR"] = str(desk.account.home / ".claude")
    desk.install("claude")
    terminal = desk.open("claude")
    desk.session()
    desk.send("can you hear me?")
    assert "| can you hear me?" in desk.prompt(terminal, "hello").text
