"""Real git repositories for tests, made without the user's git configuration."""

import os
import subprocess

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
