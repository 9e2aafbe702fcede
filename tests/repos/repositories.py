"""Real git repositories for tests, made without the user's git configuration."""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from swb.machine.scratch import wait_until

GIT_ENV = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "test",
    "GIT_AUTHOR_EMAIL": "test@example.com",
    "GIT_COMMITTER_NAME": "test",
    "GIT_COMMITTER_EMAIL": "test@example.com",
}


def git(folder, *arguments):
    command = ["git", "-C", str(folder), *map(str, arguments)]
    return subprocess.run(command, env=GIT_ENV, check=True, capture_output=True, text=True).stdout


def make_repo(folder, remote="git@example.com:acme/api.git"):
    folder.mkdir(parents=True)
    git(folder, "init", "-b", "main")
    if remote:
        git(folder, "remote", "add", "origin", remote)
    return folder


def commit(folder, message="first"):
    git(folder, "commit", "--allow-empty", "-m", f"{message} in {folder}")
    return folder


def write(root, **files):
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def save(root, **files):
    write(root, **files)
    git(root, "add", "--all")
    return commit(root, "save")


def clone(source, folder, remote=None, *options):
    git(source, "clone", *options, f"file://{source}", folder)
    if remote:
        git(folder, "remote", "set-url", "origin", remote)
    return folder


def add_submodule(outer, source, path):
    git(outer, "-c", "protocol.file.allow=always", "submodule", "add", source, path)
    git(outer, "-c", "protocol.file.allow=always", "submodule", "update", "--init", "--recursive")
    return commit(outer, f"add {path}")


def jj(folder, *arguments):
    if not shutil.which("jj"):
        pytest.skip("needs jj")
    env = GIT_ENV | {"HOME": str(folder.parent), "JJ_USER": "test", "JJ_EMAIL": "t@example.com"}
    subprocess.run(["jj", *arguments], cwd=folder, env=env, check=True, capture_output=True)


@contextmanager
def case_folding_disk(folder):
    """Mounts a small exFAT disk, and gives its folder and the process that serves it."""
    if os.geteuid() or not (shutil.which("mount.exfat-fuse") and shutil.which("mkfs.exfat")):
        pytest.skip("needs root, exfat-fuse and exfatprogs")

    def run(*command):
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    image = folder.with_suffix(".img")
    folder.mkdir()
    image.touch()
    os.truncate(image, 32 << 20)
    run("mkfs.exfat", image)
    with ExitStack() as undo:
        device = run("losetup", "--find", "--show", image)
        undo.callback(run, "losetup", "--detach", device)
        command = ["mount.exfat-fuse", "-d", device, folder]  # With -d it stays our child.
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        undo.callback(server.wait)
        undo.callback(server.kill)
        wait_until(folder.is_mount, "the disk to be mounted")
        undo.callback(run, "umount", "--lazy", folder)
        undo.callback(server.send_signal, signal.SIGCONT)
        yield folder, server
