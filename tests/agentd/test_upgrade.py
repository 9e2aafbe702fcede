"""From one wheel to the next, under a live session and beside a peer that stays behind."""

import zipfile

import swb
from swb.machine import state
from swb.machine.scratch import wait_until
from tests.mesh.conftest import bodies, join, row, sessions
from tests.wheels import NEXT, Harness, Installation, build, copy_source, running_version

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


def wiring(host):
    files = [file for file in host.home.rglob("*") if file.suffix in (".json", ".toml")]
    return {file: file.read_bytes() for file in files}


def test_installing_the_next_wheel_is_the_whole_upgrade(mesh, tmp_path):
    with (copy_source(tmp_path / "next", NEXT) / "swb/catalog.py").open("a") as catalog:
        catalog.write(NEW_FEATURE)
    next_wheel = build(tmp_path / "next")
    installation = Installation(tmp_path / "venv", build(copy_source(tmp_path / "this")))
    alpha, older = mesh.add("alpha"), mesh.add("older")
    alpha.command = [installation.swb, "serve"]
    join(alpha, older)
    (peer,) = sessions(older)
    alpha.wait_to_know(peer)

    def wire():
        installation.run(alpha, "install", "claude", "codex")
        return wiring(alpha)

    before = wire()
    with Harness(alpha, "claude") as session:
        me = session.start()
        session.fire("UserPromptSubmit")
        older.wait_to_know(me)
        session.tool("claim", subject="ENG-7")
        older.call("send", from_=peer, to=me, body="sent before")

        installation.install(next_wheel)
        assert alpha.call("wave")["count"] == 1, "the very next call is the new version's"
        assert running_version(alpha) == NEXT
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
    with zipfile.ZipFile(build(copy_source(tmp_path / "source"))) as wheel:
        wheel.extractall(packages)
    host = mesh.add("alpha", PYTHONPATH=str(packages)).start()

    draft = packages / "draft"
    draft.write_text(f'import not_yet_installed\n__version__ = "{NEXT}"\n')
    draft.replace(packages / "swb/__init__.py")
    assert running_version(host) == swb.__version__
    assert "No module named 'not_yet_installed'" in host.log.read_text()

    (packages / "not_yet_installed.py").touch()
    wait_until(lambda: "handing over" in host.log.read_text())
    assert running_version(host) == NEXT
