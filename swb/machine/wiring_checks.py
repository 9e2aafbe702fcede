"""The checks of `swb doctor` that concern harnesses. They run what is in the settings files."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from swb.harnesses.install.files import SharedFile, WholeFile
from swb.harnesses.install.installer import Installer, text_of
from swb.harnesses.install.obstacles import Obstacle
from swb.harnesses.shared.feature import Diagnosis
from swb.harnesses.shared.harness import Harness
from swb.machine.host_checks import Check
from swb.settings import Settings
from swb.system import installation
from swb.thin import hook

TIMEOUT_S = 30
# What a harness has when a desktop starts it.
BARE_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
_PASSED_ON = ("HOME", "SWB_BROKER_URL", "SWB_TOKEN", "PYTHONPATH")
_INITIALIZE = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {}}


def checks(chosen: Settings, diagnosis: Diagnosis | None) -> Iterator[Check]:
    installer = Installer(chosen.state_dir)
    found = installer.choose([])
    any_wired = any(map(installer.is_wired, found))
    if not found:
        yield Check("skip", "harnesses", "none was found on this machine")
    for harness in found:
        yield _HarnessCheck(installer, harness, diagnosis).verdict(any_wired)
    if any_wired and not shutil.which("swb"):
        yield Check("skip", "PATH", "agents can use the MCP tools, but `swb` is not on PATH")


class _HarnessCheck:
    def __init__(self, installer: Installer, harness: Harness, diagnosis: Diagnosis | None) -> None:
        self._installer, self._harness, self._diagnosis = installer, harness, diagnosis
        self._name, self._folder = harness.name, harness.folder(os.environ)
        self._files = installer.files(harness)
        self._is_inside = diagnosis is not None and diagnosis.session.harness == harness.name
        self._hook_at = diagnosis.last_hook.get(harness.name) if diagnosis else None
        self._install = f"Run `swb install {harness.name}`, then restart it."

    def verdict(self, any_wired: bool) -> Check:
        name, diagnosis = self._name, self._diagnosis
        is_wired = self._installer.is_wired(self._harness)
        changes, problems = self._installer.plan(self._harness)
        if any(change.is_read_only for change in changes):
            by_hand = f"Add what `swb install {name} --print` gives to its read-only files."
            self._install = f"{by_hand} {self._install}"
        if not is_wired and not (diagnosis and name in diagnosis.by_plugin):
            # Leaving one harness out, or never having run it, is no fault.
            matters = self._is_inside or (not any_wired and self._folder.is_dir())
            remedy = problems[0] if problems else self._install
            return Check("FAIL" if matters else "skip", name, "not wired", remedy)
        if problems:
            return Check("FAIL", name, "not wired, or not wholly", problems[0])
        if not self._is_inside and (other := self._installer.other_mesh(self._harness)):
            return Check("skip", name, f"wired to the mesh in {other}")
        if is_wired and (obstacle := next(self._obstacles(), None)):
            return Check("FAIL", name, f"wired, but {obstacle.problem}", obstacle.remedy)
        if self._is_inside and diagnosis and not diagnosis.hooked:
            remedy = "Restart the harness, and see that its settings don't switch hooks off."
            return Check("FAIL", name, "wired, but no hook of this session has run", remedy)
        detail = "wired" if is_wired else "wired by the plugin"
        if self._hook_at:
            detail += f"; last hook at {self._hook_at.astimezone():%b %d %H:%M}"
        else:
            detail += "; no hook has run since agentd started"
        if is_wired and changes:
            return Check("ok", name, f"{detail}; its wiring is out of date", self._install)
        return Check("ok", name, detail)

    def _obstacles(self) -> Iterator[Obstacle]:
        yield from self._missing()
        with suppress(FileNotFoundError):  # This shell's folder may have been deleted.
            yield from self._harness.obstacles(self._folder, Path.cwd())
        for file in self._files:
            if isinstance(file, SharedFile):
                yield from self._try_out(file)
        # A hook that ran before the files last changed says nothing of what they hold now.
        changed_at = max(file.path.stat().st_mtime for file in self._files if file.path.exists())
        hooks_run = self._hook_at and self._hook_at.timestamp() > changed_at
        if not (hooks_run or self._harness.trusts_hooks(self._folder)):
            yield Obstacle("its hooks are not trusted", self._harness.still_to_do)

    def _missing(self) -> Iterator[Obstacle]:
        """Approvals and skills are the user's to delete, and newer hooks can wait for `swb up`."""
        for file in self._files:
            text = text_of(file)
            if isinstance(file, SharedFile):
                hooks, offered = file.held_hooks(text), self._installer.offered(self._harness, file)
                lacks = bool(hooks) and not any(hooks.values())
                lacks |= any(not held and name in offered for name, held in hooks.items())
                lacks |= bool(file.server) and not file.held_server(text)
            else:
                lacks = type(file) is WholeFile and file.path.suffix != ".md" and not text
            if lacks:
                yield Obstacle(f"entries are missing from {file.path}", self._install)

    def _try_out(self, file: SharedFile) -> Iterator[Obstacle]:
        text = text_of(file)
        if server := file.held_server(text):
            if server.get("enabled") is False or server.get("disabled") is True:
                yield Obstacle("its MCP server is switched off", f"Switch swb on in {file.path}.")
            if problem := self._server_problem(server):
                yield Obstacle(f"its MCP server doesn't start: {problem}", self._install)
        # Version 0.1 would take the probe for an event. Its server has shown that it is there.
        if not self._installer.is_pinned(self._harness):
            handlers = [each for held in file.held_hooks(text).values() for each in held]
            for line in filter(None, map(_shell_line, handlers)):
                if problem := self._hook_problem(line):
                    yield Obstacle(f"a hook in {file.path} {problem}", self._install)

    def _server_problem(self, server: dict[str, Any]) -> str | None:
        command, arguments = server.get("command"), server.get("args", [])
        words = [*command] if isinstance(command, list) else [command]
        words += arguments if isinstance(arguments, list) else []
        env = server.get("env") or server.get("environment")
        output, errors = self._run(words, json.dumps(_INITIALIZE) + "\n", env)
        return None if '"serverInfo"' in output else errors or "it gave no answer"

    def _hook_problem(self, line: str) -> str | None:
        output, _ = self._run(["/bin/sh", "-c", line], "{}", {hook.PROBE: "1"})
        if output.count("\0") != 1:
            return f"doesn't start swb, with PATH={BARE_PATH}"
        packages, state_dir = output.removesuffix("\n").split("\0")
        if os.path.realpath(packages) != installation.PACKAGES:
            return f"starts another swb, in {packages}"
        if Path(state_dir).resolve() != self._installer.state_dir.resolve():
            return f"uses another state folder, {state_dir}"
        return None

    def _run(self, command: Sequence[object], stdin: str, variables: object) -> tuple[str, str]:
        """Gives the output, and the last line of the errors."""
        names = [*_PASSED_ON, self._harness.folder_variable[0]]
        names += ["SWB_STATE_DIR"] if self._is_inside else []  # Then its harness has it too.
        env = {name: os.environ[name] for name in names if name in os.environ} | {"PATH": BARE_PATH}
        if isinstance(variables, dict):
            env |= {name: str(value) for name, value in variables.items()}
        try:
            done = subprocess.run(
                list(map(str, command)),
                env=env,
                input=stdin.encode(),
                capture_output=True,
                timeout=TIMEOUT_S,
            )
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            return "", str(error)
        return os.fsdecode(done.stdout), os.fsdecode(done.stderr).strip().rpartition("\n")[2]


def _shell_line(handler: object) -> str | None:
    """Of a hook that starts a process and doesn't wait. Harnesses name that field differently."""
    values = handler.values() if isinstance(handler, dict) else ()
    lines = (each for each in values if isinstance(each, str) and "swb hook " in each)
    return next((line for line in lines if f" {hook.WAIT} " not in line), None)
