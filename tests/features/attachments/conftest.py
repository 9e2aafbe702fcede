import json
import os
import secrets

import pytest

from swb.protocol.errors import error_from_json
from tests.repos.repositories import make_repo


@pytest.fixture
def marker():
    return f"hush{secrets.token_hex(6)}0"


@pytest.fixture
def checkout(tmp_path):
    folder = make_repo(tmp_path / "api")
    (folder / ".gitignore").write_text("build/\n")
    return folder


@pytest.fixture
def people(trio, checkout):
    """A new session on each host, all in one project."""
    ids = [host.register(f"s{secrets.token_hex(3)}", cwd=str(checkout)) for host in trio]
    for host in trio:
        host.wait_to_know(*ids)
    return ids


def swb(host, *args, me="", **env):
    """A command's JSON, or its error raised."""
    done = host.swb(*map(str, args), SWB_AGENT_ID=me, **env)
    if done.returncode:
        assert done.returncode == 3, done.stderr
        raise error_from_json(json.loads(done.stdout or done.stderr))
    return json.loads(done.stdout)


def made(path, content=None, size=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(os.urandom(size) if content is None else content)
    return path


def upload(host, name, content):
    status, answer = host.request("PUT", f"/v1/upload?name={name}", content)
    if status != 200:
        raise error_from_json(json.loads(answer))
    return json.loads(answer)["artifacts"][0]


def blobs_on(host):
    return sorted(path.name for path in host.state_dir.glob("blobs/*"))
