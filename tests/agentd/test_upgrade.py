"""From one wheel to the next, under a live session and beside a peer that stays behind."""

import json
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import swb
from swb.machine import scratch, state
from swb.machine.scratch import wait_until
from swb.protocol.errors import Forbidden
from tests.mesh.conftest import bodies, join, row, sessions

PROJECT = Path(__file__).parents[2]
NEXT = "99.0.0"
# The next version has an operation, an event and a table that this one has never heard of.
NEW_FEATURE = '''
from swb.log.projection import Event, Origin, folds
from swb.node.operations import Answer, Request, operation

class Waved(Event, tag="wave.made"):
    topic = "wave:"

class Waves(Answer):
    count: int

class Waving(Feature):
    schema = ("CREATE TABLE waves (stamp TEXT)",)

    @operation()
    async def wave(self, request: Request) -> Waves:
        """Wave."""
        await self.node.write(lambda: self.node.emit(Waved()))
        return Waves(self.db.execute("SELECT count(*) FROM waves").fetchone()[0])

    @folds
    def _waved(self, event: Waved, origin: Origin) -> None:
        self.db.execute("INSERT INTO waves VALUES (?)", (origin.stamp,))

FEATURES.append(Waving)
OPERATIONS = operations_of(FEATURES)
'''


def build(folder, version=swb.__version__, catalog_tail=""):
    pytest.importorskip("hatchling")
    for name in ("swb", "hooks", "deploy"):
        shutil.copytree(PROJECT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(PROJECT / name, folder)
    (folder / "swb/__init__.py").write_text(f'__version__ = "{version}"\n')
    with (folder / "swb/catalog.py").open("a") as catalog:
        catalog.write(catalog_tail)
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return next(folder.glob("dist/*.whl"))


class Installation:
    """A virtual environment that has its own swb, and borrows our other packages."""

    def __init__(self, folder, wheel):
        pytest.importorskip("pip")
        venv.create(folder, symlinks=True)
        self.python, self.swb = folder / "bin/python", folder / "bin/swb"
        self.packages = next(folder.glob("lib/*/site-packages"))
        (self.packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        self.install(wheel)

    def install(self, wheel):
        pip = [self.python, "-m", "pip", "--isolated", "--disable-pip-version-check", "install"]
        options = ["--no-index", "--no-deps", "--force-reinstall", "--no-compile"]
        subprocess.run([*pip, *options, wheel], check=True, capture_output=True)


class Session:
    """Plays a harness that runs what `swb install` wrote: a hook command and the MCP server."""

    def __init__(self, host):
        self._host = host
        self._hooks = json.loads((host.home / ".claude/settings.json").read_text())["hooks"]
        server = json.loads((host.home / ".claude.json").read_text())["mcpServers"]["swb"]
        self.server = subprocess.Popen(
            [server["command"], *server["args"]],
            env=host.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def start(self):
        command = self._hooks["SessionStart"][0]["hooks"][0]["command"]
        payload = json.dumps({"session_id": "live", "cwd": str(self._host.home)})
        subprocess.run(command, shell=True, env=self._host.env, input=payload, text=True)
        peers = self._host.call("peers", host=self._host.name)["peers"]
        return peers and peers[0]["agent_id"]

    def tool(self, name, **arguments):
        call = {"id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
        print(json.dumps({"jsonrpc": "2.0", **call}), file=self.server.stdin, flush=True)
        result = json.loads(self.server.stdout.readline())["result"]
        assert not result.get("isError"), result
        return result["content"][0]["text"]


def version(host):
    return json.loads(host.request("GET", "/healthz")[1])["version"]


def wiring(host):
    files = [file for file in host.home.rglob("*") if file.suffix in (".json", ".toml")]
    return {file: file.read_bytes() for file in files}


def test_installing_the_next_wheel_is_the_whole_upgrade(mesh, tmp_path):
    this_wheel = build(tmp_path / "this")
    next_wheel = build(tmp_path / "next", NEXT, NEW_FEATURE)
    installation = Installation(tmp_path / "venv", this_wheel)
    alpha, older = mesh.add("alpha"), mesh.add("older")
    alpha.command = [installation.swb, "serve"]
    join(alpha, older)
    (peer,) = sessions(older)
    alpha.wait_to_know(peer)

    def wire():
        command = [installation.swb, "install", "claude", "codex"]
        subprocess.run(command, env=alpha.env, check=True, capture_output=True)
        return wiring(alpha)

    before, session = wire(), Session(alpha)
    with session.server:
        me = wait_until(session.start)
        session.tool("hook", event="UserPromptSubmit", session_id="live")
        older.wait_to_know(me)
        session.tool("claim", subject="ENG-7")
        older.call("send", from_=peer, to=me, body="sent before")

        installation.install(next_wheel)
        assert alpha.call("wave")["count"] == 1, "the very next call is the new version's"
        assert version(alpha) == NEXT
        assert state.running_pid(alpha.state_dir) == alpha.process.pid

        wait_until(lambda: "sent before" in session.tool("inbox"))
        session.tool("send", to=peer, body="sent after")
        assert [claim["holder"] for claim in alpha.call("claims")["claims"]] == [me]
    assert wire() == before

    wait_until(lambda: bodies(older, peer) == ["sent after"])
    assert row(older, "alpha")["version"] == NEXT
    assert row(alpha, "older")["version"] == swb.__version__

    # The older host stored the event that it couldn't read, and folds it once it is upgraded.
    older.stop()
    older.command = alpha.command
    assert older.start().call("wave")["count"] == 2


def test_a_half_done_install_leaves_the_old_agentd_serving(mesh, tmp_path):
    packages = tmp_path / "packages"
    with zipfile.ZipFile(build(tmp_path / "source")) as wheel:
        wheel.extractall(packages)
    host = mesh.add("alpha", PYTHONPATH=str(packages)).start()

    draft = packages / "draft"
    draft.write_text(f'import not_yet_installed\n__version__ = "{NEXT}"\n')
    draft.replace(packages / "swb/__init__.py")
    assert version(host) == swb.__version__
    assert "No module named 'not_yet_installed'" in host.log.read_text()

    (packages / "not_yet_installed.py").touch()
    wait_until(lambda: "handing over" in host.log.read_text())
    assert version(host) == NEXT


def test_an_incompatible_peer_is_told_what_to_do(mesh):
    alpha, bravo = mesh.joined("alpha", "bravo")
    bravo.stop()
    prelude = "import swb.mesh.handshake as h; h.VERSIONS = (98, 99); import swb.__main__"
    bravo.command = [sys.executable, "-c", prelude, "serve"]
    bravo.start()
    for host, other in [(alpha, "bravo"), (bravo, "alpha")]:
        wait_until(lambda: "upgrade swb on the older" in row(host, other).get("problem", ""))  # noqa: B023
    with pytest.raises(Forbidden, match="98 to 99"):
        scratch.join(bravo, mesh.add("charlie").start())
