"""An sshd of a benchmark's own, with a warm connection to it. It needs Linux and `sshd`.

isolate()
with warm_ssh(folder) as ssh:
    subprocess.run([*ssh.command, ssh.HOST, "true"])
    subprocess.run(["scp", *ssh.options, "file", f"{ssh.HOST}:copy"])
"""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from swb.machine.scratch import wait_until

ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc"]
PORT, USER_ID = 2222, 1000


def isolate():
    """Run this module again with only loopback and PATH. What it starts there ends with it."""
    if os.getpid() != 1:
        command = [*ISOLATE, sys.executable, *sys.orig_argv[1:]]
        sys.exit(subprocess.run(command, env={"PATH": os.environ["PATH"]}).returncode)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


class Ssh:
    HOST = "bench@127.0.0.1"

    def __init__(self, folder):
        self.home = folder / "home"
        self.options = ["-F", str(folder / "ssh_config")]
        self.command = ["ssh", *self.options]


@contextmanager
def warm_ssh(folder):
    assert os.getpid() == 1, "Call isolate() first."
    ssh = Ssh(folder)
    ssh.home.mkdir(parents=True)
    for key in ("host_key", "user_key"):
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", folder / key]
        subprocess.run(keygen, check=True)
    (folder / "known").write_text(f"[127.0.0.1]:{PORT} {(folder / 'host_key.pub').read_text()}")
    (folder / "ssh_config").write_text(
        f"Port {PORT}\nIdentityFile {folder}/user_key\nIdentitiesOnly yes\nBatchMode yes\n"
        f"UserKnownHostsFile {folder}/known\nControlPath {folder}/control\n"
    )
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{PORT}\nHostKey {folder}/host_key\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/user_key.pub\nPasswordAuthentication no\n"
        f"Subsystem sftp internal-sftp\nSetEnv PATH={os.environ['PATH']}\n"
    )
    # sshd runs as an ordinary user with a scratch home, who exists only in these namespaces.
    (folder / "passwd").write_text(f"bench:*:{USER_ID}:{USER_ID}::{ssh.home}:/bin/sh\n")
    as_user = f'exec unshare --map-user={USER_ID} --map-group={USER_ID} "$@"'
    sshd = [shutil.which("sshd") or "/usr/sbin/sshd", "-Deq", "-f", folder / "sshd_config"]
    script = f'mount --bind "$0" /etc/passwd && {as_user}'
    server = subprocess.Popen(["unshare", "--mount", "sh", "-c", script, folder / "passwd", *sshd])
    wait_until(lambda: f":{PORT:04X} " in Path("/proc/net/tcp").read_text(), "sshd")
    master = subprocess.Popen([*ssh.command, "-MN", ssh.HOST])
    try:
        wait_until((folder / "control").exists, "ssh to connect")
        yield ssh
    finally:
        for process in (master, server):
            process.terminate()
            process.wait()
