"""The parts from which each harness builds its entries: commands, hooks, skills and plugins."""

import json
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swb.harnesses.install.files import MARK, Keys, SharedFile, WholeFile
from swb.system import assets
from swb.thin import hook

HOOK_TIMEOUT_S = 5

File = SharedFile | WholeFile
Handler = dict[str, Any]


@dataclass
class Launch:
    """How a harness starts swb's programs."""

    env: dict[str, str]
    on_path: bool = False  # For the plugin, which can't know where swb is installed.

    def words(self, program: str, *arguments: str) -> list[str]:
        if self.on_path:
            return ["swb", program, *arguments]
        script = Path(hook.__file__).with_name(f"{program}.py")
        return [sys.executable, "-I", "-S", str(script), *arguments]

    def server(self, harness: str) -> dict[str, Any]:
        command, *arguments = self.words("channel", harness)
        return {"command": command, "args": arguments} | ({"env": self.env} if self.env else {})

    def command(self, harness: str, event: str) -> str:
        # Python exits 2 if the script has gone, and harnesses take 2 to mean "block".
        return f"{self._line(harness, event)} 2>/dev/null || true"

    def hook(self, harness: str, event: str, timeout: int = HOOK_TIMEOUT_S) -> Handler:
        return {"type": "command", "command": self.command(harness, event), "timeout": timeout}

    def waiter(self, harness: str) -> str:
        """A hook that waits for mail. It exits 2, with the text on stderr, only if mail came."""
        line = self._line(harness, hook.WAIT)
        wake = """{ printf '%s\\n' "$mail" >&2; exit 2; }"""
        return f'mail=$({line} 2>/dev/null) && [ -n "$mail" ] && {wake}; true'

    def _line(self, harness: str, event: str) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        variables.append("SWB_HARNESS_PID=$PPID")
        return " ".join([*variables, shlex.join(self.words("hook", harness, event))])


def channel_hook(event: str, *fields: str, server: str = "swb") -> Handler:
    """A hook that starts no process: the harness calls a tool that `swb channel` doesn't list."""
    filled = {name: f"${{{name}}}" for name in ("session_id", "cwd", *fields)}
    tool = {"type": "mcp_tool", "server": server, "tool": "hook"}
    return tool | {"input": {"event": event, **filled}, "timeout": HOOK_TIMEOUT_S}


def hook_lists(hooks: Mapping[str, list[Handler]], **matchers: str) -> dict[Keys, list[Any]]:
    """The usual shape of hooks in a settings file. `matchers` limits an event to some tools."""
    return {
        ("hooks", event): [
            ({"matcher": matchers[event]} if event in matchers else {}) | {"hooks": handlers}
        ]
        for event, handlers in hooks.items()
    }


def skills(folder: Path) -> Iterator[File]:
    for skill in sorted(assets.folder("hooks").glob("skills/*/SKILL.md")):
        text = f"{skill.read_text()}\n<!-- {MARK} -->\n"
        yield WholeFile(folder / "skills" / skill.parent.name / skill.name, text)


def plugin(path: Path, name: str, launch: Launch) -> File:
    """The script `name` from `hooks/`, joined to the client that all the scripts share."""
    parts = [(assets.folder("hooks") / part).read_text() for part in ("agentd.js", name)]
    env = f"const INSTALLED_ENV = {json.dumps(launch.env)};\n"
    return WholeFile(path, "\n".join([f"// {MARK}\n{env}", *parts]))
