"""One state folder, seen from two machines: by a shared home, or by a container's mount."""

import json

import pytest

from swb.system import occupancy
from swb.system.environment import state_dir, usual_state_dir
from tests.harnesses.sandbox import Account, Sandbox, why_unavailable

QUIET = {"SWB_DISCOVERY": "off", "SWB_MESH_LISTEN": "127.0.0.1:0"}
DEAD_SOCKET = "import socket, sys; socket.socket(socket.AF_UNIX).bind(sys.argv[1])"


class Machine:
    """Processes, mounts and a hostname of its own."""

    def __init__(self, sandbox, name, home=None):
        self.name, self.account = name, Account(sandbox, name)
        self.home = home or self.account.home
        self.account.env |= QUIET | {"HOME": str(self.home)}

    def sh(self, script, check=True, **env):
        command = ["unshare", "--uts", "sh", "-c", f"hostname {self.name}; {script}"]
        return self.account.run(*command, env=env, check=check)

    def host_name(self, **env):
        return json.loads(self.sh("swb hosts", **env).stdout)["hosts"][0]["name"]

    def keep_socket(self, path):
        """A Unix socket on a shared disk is there for every machine, and answers only on one."""
        self.sh(f"mv {path} ~/live; python -c '{DEAD_SOCKET}' {path}; mount --bind ~/live {path}")


@pytest.fixture
def sandboxes():
    if reason := why_unavailable("hostname"):
        pytest.skip(reason)
    with Sandbox() as one, Sandbox() as two:
        yield one, two


@pytest.fixture
def machines(sandboxes):
    """agentd runs on alpha. On bravo, its pid belongs to something else."""
    alpha = Machine(sandboxes[0], "alpha")
    bravo = Machine(sandboxes[1], "bravo", alpha.home)
    alpha.sh("echo 4000 > /proc/sys/kernel/ns_last_pid; swb up")
    alpha.folder = alpha.home / ".local/state/swb"
    alpha.pid = int((alpha.folder / "agentd.lock").read_text())
    bystander = f"echo {alpha.pid - 1} > /proc/sys/kernel/ns_last_pid; sleep 600 >&- 2>&- & echo $!"
    assert int(bravo.sh(bystander).stdout) == alpha.pid
    alpha.keep_socket(alpha.folder / "agentd.sock")
    return alpha, bravo


@pytest.mark.long
def test_each_machine_gets_a_host_of_its_own(machines):
    alpha, bravo = machines
    bravo.sh("swb peers")
    assert (alpha.host_name(), bravo.host_name()) == ("alpha", "bravo")
    bravo.sh(f"swb down && kill -0 {alpha.pid}")
    assert alpha.host_name() == "alpha" and not (alpha.folder / "down").exists()
    assert "swb@bravo" in bravo.sh("swb up").stdout


@pytest.mark.long
def test_a_folder_that_the_user_named_is_refused_and_nothing_is_signalled(machines):
    alpha, bravo = machines
    for verb in ("down", "peers", "up", "serve", "doctor"):
        done = bravo.sh(f"swb {verb}", check=False, SWB_STATE_DIR=str(alpha.folder))
        assert done.returncode and "runs on alpha" in done.stdout + done.stderr, verb
    bravo.sh(f"kill -0 {alpha.pid}")
    assert alpha.host_name() == "alpha" and not (alpha.folder / "down").exists()


@pytest.mark.long
def test_a_docker_desktop_container_with_the_folder_mounted_is_told_to_use_a_token(sandboxes):
    host = Machine(sandboxes[0], "mac")
    host.sh("swb up")
    container = Machine(sandboxes[0], "container")
    mounts = f"""set -e; mkdir -p ~/swb; mount --bind {host.home}/.local/state/swb ~/swb
        python -c '{DEAD_SOCKET}' ~/dead; mount --bind ~/dead ~/swb/agentd.sock
        export SWB_STATE_DIR=~/swb"""
    container.account.write("inside.sh", f"{mounts}; ! swb peers")
    done = container.sh("unshare --mount --pid --fork --mount-proc sh ~/inside.sh")
    assert "swb token create" in done.stderr
    assert host.host_name() == "mac"


@pytest.fixture
def left_by(tmp_path, monkeypatch):
    """Makes the usual folder as another machine's agentd left it. Gives the folder used here."""

    def leave(stage, disk_there, disk_here, mounted=False):
        environ = {"HOME": str(tmp_path)}
        folder = tmp_path / ".local/state/swb"
        folder.mkdir(parents=True)
        with monkeypatch.context() as there:
            there.setattr(occupancy, "machine_name", lambda: "other")
            there.setattr(occupancy, "_disks", lambda: {"/": disk_there})
            occupancy.write_note(folder, stage)
        disks = {"/": "ext4", str(folder if mounted else tmp_path): disk_here}
        monkeypatch.setattr(occupancy, "_disks", lambda: disks)
        occupancy.settle(environ)
        return "usual" if state_dir(environ) == usual_state_dir(environ) else "own"

    return leave


@pytest.mark.parametrize(
    ("stage", "disk_there", "disk_here", "expected"),
    [
        ("stopped", "apfs", "apfs", "usual"),  # A Mac on another network.
        ("ready", "ext4", "ext4", "usual"),  # A container that was killed and rebuilt.
        ("stopped", "nfs4", "nfs4", "own"),
        ("stopped", "smbfs", "smbfs", "own"),
        ("stopped", "nfs4", "ext4", "own"),  # This machine serves the home.
        ("ready", "ext4", "fuse.sshfs", "own"),
    ],
)
def test_a_new_hostname_means_another_machine_only_on_a_shared_disk(
    left_by, stage, disk_there, disk_here, expected
):
    assert left_by(stage, disk_there, disk_here) == expected


def test_a_folder_in_use_is_not_opened_where_locks_do_not_reach(left_by, tmp_path):
    assert left_by("ready", "apfs", "virtiofs", mounted=True) == "usual"
    with pytest.raises(occupancy.Elsewhere, match=r"runs on other.*If it has crashed"):
        occupancy.holder(tmp_path / ".local/state/swb")
