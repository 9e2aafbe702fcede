"""Builds wheels and installs them with no network, and plays a harness that they were wired to."""

import json
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import swb
from swb.machine.scratch import wait_until

PROJECT = Path(__file__).parents[1]
NEXT = "99.0.0"


def copy_source(folder, version=None):
    """Copy what a wheel is built from out of the working tree, perhaps under another version."""
    for name in ("swb", "hooks", "deploy"):
        shutil.copytree(PROJECT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(PROJECT / name, folder)
    if version:
        init = folder / "swb/__init__.py"
        init.write_text(init.read_text().replace(swb.__version__, version))
    return folder


def build(source):
    pytest.importorskip("hatchling")
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel"]
    subprocess.run(command, cwd=source, check=True, capture_output=True)
    return next(source.glob("dist/*.whl"))


class Installation:
    """A virtual environment that has its own swb, and borrows our other packages."""

    def __init__(self, folder, wheel):
        pytest.importorskip("pip")
        venv.create(folder, symlinks=True)
        self.python, self.swb = folder / "bin/python", folder / "bin/swb"
        packages = next(folder.glob("lib/*/site-packages"))
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        self.install(wheel)

    def install(self, wheel):
        pip = [self.python, "-m", "pip", "--isolated", "--disable-pip-version-check", "install"]
        options = ["--no-index", "--no-deps", "--force-reinstall", "--no-compile"]
        subprocess.run([*pip, *options, wheel], check=True, capture_output=True)

    def run(self, host, *args):
        done = subprocess.run(
            [self.swb, *args], env=host.env, cwd=host.home, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def running_version(host):
    return json.loads(host.request("GET", "/healthz")[1])["version"]


class Harness:
    """One session, which runs the hooks and the MCP server that `swb install` wrote for it."""

    # The files that hold a harness's hooks and its MCP servers.
    FILES = {
        "claude": (".claude/settings.json", ".claude.json"),
        "gemini": (".gemini/settings.json", ".gemini/settings.json"),
    }

    def __init__(self, host, name, session_id="live"):
        self.host, self.name = host, name
        self._payload = {"session_id": session_id, "cwd": str(host.home)}
        hooks, servers = (json.loads((host.home / file).read_text()) for file in self.FILES[name])
        self._hooks, server = hooks["hooks"], servers["mcpServers"]["swb"]
        self._channel = subprocess.Popen(
            [server["command"], *server["args"]],
            env=host.env | server.get("env", {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._channel:
            self._channel.kill()

    def start(self):
        """Give the session's agent id. A hook gives up on a busy machine, so this tries again."""

        def registered():
            self.fire("SessionStart")
            ids = [peer["agent_id"] for peer in self.host.call("peers")["peers"]]
            ours = f"{self.name}:{self.host.name}:[0-9]+:{self._payload['session_id']}"
            return next((agent_id for agent_id in ids if re.fullmatch(ours, agent_id)), None)

        self.id = wait_until(registered, f"{self.name} to register")
        return self.id

    def fire(self, event, **fields):
        """Run every hook of an event, and give what they said."""
        hooks = [hook for group in self._hooks[event] for hook in group["hooks"]]
        return "".join(self._run_hook(hook, self._payload | fields) for hook in hooks)

    def _run_hook(self, hook, payload):
        if hook["type"] == "mcp_tool":
            arguments = {
                name: payload.get(value[2:-1], "") if value.startswith("${") else value
                for name, value in hook["input"].items()
            }
            return self.tool(hook["tool"], **arguments)
        options = {"env": self.host.env, "input": json.dumps(payload), "text": True}
        return subprocess.check_output(hook["command"], shell=True, **options)

    def request(self, method, **params):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        print(json.dumps(message), file=self._channel.stdin, flush=True)
        return json.loads(self._channel.stdout.readline())["result"]

    def tool(self, name, **arguments):
        result = self.request("tools/call", name=name, arguments=arguments)
        assert not result.get("isError"), result
        return result["content"][0]["text"]
