import json
import subprocess
import sys
import time

import pytest

from swb.machine.scratch import Host
from tests.harnesses.programs import PROGRAMS, is_aside
from tests.harnesses.sandbox import Account, Sandbox, Terminal, until, why_unavailable
from tests.mock_models import MockModels, Reply


class HeldCommand:
    """A shell command that runs until the test lets it finish, and then prints finished-42."""

    def __init__(self, project, program):
        self._project = project
        script = "touch started; until [ -e go ]; do sleep 0.05; done; echo finished-$((6*7))\n"
        (project / "held.sh").write_text(script)
        self.reply = Reply(calls=[program.shell("sh held.sh")])

    def wait_until_running(self):
        until((self._project / "started").exists, "the command did not start")

    def finish(self):
        (self._project / "go").touch()


class Desk:
    """A person's machine in a sandbox: agentd in its usual place, and a peer to write from."""

    def __init__(self, sandbox, models, name, **settings):
        self.models = models
        self.account = Account(sandbox, name)
        state_dir = self.account.home / ".local/state/swb"
        self.host = Host(name, sandbox.root / f"{name}-agentd", **settings)
        self.host.state_dir = state_dir
        self.host.env |= {"HOME": str(self.account.home), "SWB_STATE_DIR": str(state_dir)}
        self.host.command = [*sandbox.enter("/"), *self.host.command]
        self.account.env |= {"SWB_DISCOVERY": "off", "SWB_MESH_LISTEN": "127.0.0.1:0"}
        self.host.launch()
        subprocess.run(["git", "init", "-qb", "main", self.account.project], env=self.account.env)

    def install(self, harness):
        if reason := why_unavailable("tmux", harness):
            pytest.skip(reason)
        PROGRAMS[harness].configure(self.account, self.models.url)
        self.account.run(sys.executable, "-m", "swb", "install", harness)
        self.host.start()
        self.peer = self.host.register("peer", harness="script")
        return PROGRAMS[harness]

    def open(self, harness, *command, ready=None, trust_hooks=True):
        program = PROGRAMS[harness]
        terminal = Terminal(self.account, *(command or program.interactive))
        if harness == "codex" and "trusted_hash" not in self.read(".codex/config.toml"):
            terminal.wait_for("Trust all")
            time.sleep(0.5)  # It ignores keys that come with the dialog.
            for choice in ("2. Trust all", "3. Continue without")[: 1 if trust_hooks else 2]:
                terminal.press("Down")
                terminal.wait_for(f"› {choice}")  # noqa: RUF001
            terminal.press("Enter")
        terminal.wait_for(ready or program.ready)
        return terminal

    def prompt(self, terminal, text):
        """Type a prompt, and wait for its turn to end. Gives the request that had it."""
        terminal.submit(text)
        request = self.models.wait_for(text)
        self.session(activity="idle")
        return request

    def restart(self, meanwhile=lambda: None):
        self.account.run("sh", "-c", "kill $(cat ~/.local/state/swb/agentd.lock)")
        self.host.process.wait()
        self.host.process = None
        meanwhile()
        self.host.start()

    def held_command(self, program):
        return HeldCommand(self.account.project, program)

    def claim_as_peer(self, path):
        """Another session, in the same checkout, claims a file."""
        owner = self.host.register("owner", harness="script", cwd=str(self.account.project))
        self.host.call("claim", me=owner, subject=f"./{path}", exclusive=True, note="mid-rewrite")

    def doctor(self):
        return self.account.run("swb", "doctor", check=False).stdout

    def read(self, path):
        return (self.account.home / path).read_text()

    def roster(self):
        return [p for p in self.host.call("peers")["peers"] if p["harness"] != "script"]

    def session(self, **wanted):
        """The one session on the roster whose entry has these values, once there is one."""

        def find():
            found = [p for p in self.roster() if wanted.items() <= p.items()]
            return found[0] if len(found) == 1 else None

        return until(find, lambda: f"not one session has {wanted}: {json.dumps(self.roster())}")

    def send(self, body, to="project", **fields):
        return self.host.call("send", from_=self.peer, to=to, body=body, **fields)

    def wait_for_state(self, message, state):
        def current():
            return self.host.call("status", msg_id=message["msg_id"])["state"]

        until(lambda: current() == state, lambda: f"the message is {current()}, not {state}")

    def wait_for_warning(self, words):
        """Until `status` says this of unread mail, as a send would."""
        probe = self.send("a probe")["msg_id"]

        def reason():
            return self.host.call("status", msg_id=probe).get("reason") or ""

        until(lambda: words in reason(), lambda: f"the sender is told {reason()!r}")

    def peer_inbox(self):
        return self.host.call("inbox", me=self.peer, wait_seconds=55)["messages"]


@pytest.fixture
def desks():
    if reason := why_unavailable("git"):
        pytest.skip(reason)
    made = []
    with Sandbox() as sandbox, MockModels(listener=sandbox.listener, is_aside=is_aside) as models:

        def add(name, **settings):
            made.append(Desk(sandbox, models, name, **settings))
            return made[-1]

        yield add
        for terminal in sandbox.terminals:  # pytest shows this if the test has failed.
            print(terminal.screen.rstrip())
        logs = [desk.host.log.read_text() for desk in made]
    for desk in made:
        desk.host.process.wait()
    assert not models.refused
    assert not any("Traceback" in log for log in logs), "\n".join(logs)[-4000:]


@pytest.fixture
def desk(desks):
    return desks("alpha")
