import os
import subprocess
from itertools import count

import psutil
import pytest

from swb.machine.scratch import PATIENCE_S, SWB, wait_until
from tests.conftest import checked_mesh
from tests.repos.repositories import git, make_repo

_numbers = count(1)


def allow(server, laptop):
    server.call("allow", host=laptop.name, caller={"pid": os.getpid()})


class Project:
    """A checkout on `laptop`, whose commands run on the host called server."""

    def __init__(self, laptop):
        self.laptop = laptop
        self.root = make_repo(laptop.home / f"api{next(_numbers)}")
        self.write({".gitignore": "build/\n", "a.txt": "one\n", "src/b.txt": "two\n"})
        git(self.root, "add", ".")
        git(self.root, "commit", "-m", "first")

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def start(self, *args, cwd="", env=None, **options):
        """A string that is the last argument is a script for the shell."""
        *flags, last = args
        command = ["sh", "-c", last] if isinstance(last, str) else last
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(
            [*SWB, "run", "--on", "server", *flags, "--", *command],
            cwd=self.root / cwd,
            env=self.laptop.env | (env or {}),
            **pipes | options,
        )

    def run(self, *args, stdin=b"", **options):
        return finish(self.start(*args, **options), stdin)

    def output(self, *args, **options):
        code, output, errors = self.run(*args, **options)
        assert (code, errors) == (0, b"")
        return output.decode()

    def hold(self, *flags, first=":", then=":"):
        """Start a command that waits for a line of input. Gives the client and its pid there."""
        client = self.start(*flags, f"{first}; echo $$; read line; {then}", bufsize=0)
        line = client.stdout.readline()
        assert line, client.stderr.read()
        return client, int(line)


def finish(client, stdin=b""):
    output, errors = client.communicate(stdin, PATIENCE_S)
    return client.returncode, output, errors


def wait_ended(pid):
    def has_ended():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, "the command to end")


@pytest.fixture(scope="package")
def pair():
    with checked_mesh() as mesh:
        laptop, server = mesh.joined("laptop", "server", SERVICE_TOKEN="agentd's own")
        allow(server, laptop)
        yield laptop, server


@pytest.fixture
def project(pair):
    return Project(pair[0])
