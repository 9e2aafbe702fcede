"""The parts from which each harness builds its entries: commands, hooks, skills and plugins."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swb.harnesses.install.files import MARK, Keys, RuleFile, SharedFile, WholeFile
from swb.system import assets
from swb.system.launcher import SHELL_WORD as LAUNCHER
from swb.thin import hook

HOOK_TIMEOUT_S = 5

# How a plugin learns its state folder, which differs between machines and between meshes.
_ASK_LAUNCHER = """\
import { spawnSync } from "node:child_process";

function askLauncher(cwd) {
  const [program, ...args] = COMMAND;
  const answer = spawnSync(program, args, { cwd, encoding: "utf8", timeout: 10000 });
  if (answer.error) throw answer.error;
  if (answer.status !== 0) return null; // No swb here, or it can't tell which mesh.
  return { SWB_STATE_DIR: answer.stdout };
}
"""

File = SharedFile | WholeFile | RuleFile
Handler = dict[str, Any]


@dataclass(kw_only=True)
class Launch:
    """How a harness starts swb: by the launcher, or by PATH on a machine that has none yet.

    The lines name no variable of the environment, such as HOME. Gemini CLI would put its value into
    the line, and the shell would read that as code.
    """

    on_path: bool = False  # For the plugin, which works with nothing installed.
    environ: Mapping[str, str] = field(default_factory=dict)  # Its variables may move a file.

    def words(self, program: str, *arguments: str) -> list[str]:
        """For a harness that runs a command with no shell, and so wouldn't expand `~`."""
        if self.on_path:
            return ["swb", program, *arguments]
        rest = shlex.join([program, *arguments])
        return ["/bin/sh", "-c", f"[ -x {LAUNCHER} ] && exec {LAUNCHER} {rest}; exec swb {rest}"]

    def server(self, harness: str) -> dict[str, Any]:
        command, *arguments = self.words("channel", harness)
        return {"command": command, "args": arguments}

    def command(self, harness: str, event: str) -> str:
        # swb may have been uninstalled, and harnesses show a failure or take it to mean "block".
        return f"{self._line(harness, event)} || true"

    def hook(self, harness: str, event: str, timeout: int = HOOK_TIMEOUT_S) -> Handler:
        return {"type": "command", "command": self.command(harness, event), "timeout": timeout}

    def waiter(self, harness: str) -> str:
        """A hook that waits for mail. It exits 2, with the text on stderr, only if mail came."""
        line = self._line(harness, hook.WAIT)
        wake = """{ printf '%s\\n' "$mail" >&2; exit 2; }"""
        return f'mail=$({line}) && [ -n "$mail" ] && {wake}; true'

    def _line(self, harness: str, event: str) -> str:
        """A hook always exits 0, so the second program runs only if the first is missing."""
        programs = ["swb"] if self.on_path else [LAUNCHER, "swb"]
        rest = shlex.join(["hook", harness, event])
        return " || ".join(f"SWB_HARNESS_PID=$PPID {each} {rest} 2>/dev/null" for each in programs)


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
    prelude = _ASK_LAUNCHER.replace(
        "COMMAND", json.dumps(launch.words("wired-to", Path(name).stem))
    )
    return WholeFile(path, "\n".join([f"// {MARK}\n{prelude}", *parts]))
