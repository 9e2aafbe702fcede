"""`swb doctor`: finds why mail doesn't arrive. It changes nothing unless asked to register."""

import os
import shutil
import urllib.request
from collections.abc import Iterator
from functools import partial
from http.client import HTTPException
from pathlib import Path

from swb import __version__, harnesses
from swb.api import tools
from swb.catalog import OPERATIONS, load_settings
from swb.harnesses.install.installer import Installer
from swb.harnesses.shared.feature import Diagnosis
from swb.machine import data_checks, host_checks, requests
from swb.machine.host_checks import Check
from swb.protocol.caller import Caller
from swb.protocol.errors import SwbError
from swb.settings import Settings
from swb.thin import hook
from swb.thin.connection import Connection

TIMEOUT_S = 5


def checks(caller: Caller, *, register: bool) -> Iterator[Check]:
    try:
        chosen = load_settings()
        tools.offered(OPERATIONS.values(), chosen)
    except SwbError as error:
        yield Check("FAIL", "settings", str(error), "Correct it, then run `swb doctor` again.")
        return
    diagnosis = hosts = None
    # Never by way of a client that starts agentd: that it is down may be the answer.
    ask = partial(requests.ask, partial(Connection, os.environ, TIMEOUT_S))
    try:
        version = ask("GET", "/healthz")["version"]
    except SwbError as error:
        problem, _, remedy = str(error).partition(". ")
        yield Check("FAIL", "agentd", problem, remedy or "Run `swb up`.")
    else:
        if version == __version__:
            yield Check("ok", "agentd", f"version {version} is running")
        else:
            detail = f"it runs version {version}, and this is {__version__}"
            yield Check("FAIL", "agentd", detail, "Run `swb down`, then `swb up`.")
        try:
            hosts = ask("GET", "/v1/hosts")
            if register:
                ask("POST", "/v1/whoami", {"caller": caller, "register": True})
            diagnosis = ask("POST", "/v1/diagnose", {"caller": caller}, Diagnosis)
        except SwbError as error:
            yield Check("FAIL", "session", str(error), "Run `swb doctor --register`.")
    if diagnosis:
        yield from _session(diagnosis)
    yield from _harnesses(chosen, diagnosis)
    yield _last_failure(chosen, diagnosis)
    yield from data_checks.checks(chosen, ask)
    yield from host_checks.checks(chosen, hosts)
    yield _metrics(chosen)


def _session(found: Diagnosis) -> Iterator[Check]:
    me = found.session
    yield Check("ok", "session", f"this shell acts as {me.name}@{me.host} ({me.agent_id})")
    mail = f"{found.unacked} unacked, {found.unshown} not yet shown" if found.unacked else "no mail"
    yield Check("ok", "mail", mail)
    if me.harness not in harnesses.known():
        yield Check("skip", "waking", "this shell is in no harness")
    elif me.wakeable:
        yield Check("ok", "waking", "mail starts a turn when this session is idle")
    else:
        why = me.not_wakeable_because or "this session has no route for a wake"
        yield Check("skip", "waking", f"{why}, so mail waits for its next turn")


def _harnesses(chosen: Settings, diagnosis: Diagnosis | None) -> Iterator[Check]:
    installer = Installer(chosen.state_dir)
    found = installer.choose([])
    wired = [harness for harness in found if installer.is_wired(harness)]
    hook_at = diagnosis.last_hook if diagnosis else {}
    by_plugin = diagnosis.by_plugin if diagnosis else []
    if not found:
        yield Check("skip", "harnesses", "none was found on this machine")
    for harness in found:
        name, folder = harness.name, harness.folder(os.environ)
        install = f"Run `swb install {name}`, then restart it."
        changes, problems = installer.plan(harness)
        inside = diagnosis is not None and diagnosis.session.harness == name
        # A hook that ran before the files last changed says nothing of what they hold now.
        hooks_run = (
            name in hook_at
            and hook_at[name].timestamp()
            > max(f.path.stat().st_mtime for f in installer.files(harness) if f.path.exists())
            if harness in wired
            else name in hook_at
        )
        if problems:
            yield Check("FAIL", name, "not wired, or not wholly", problems[0])
        elif harness not in wired and name not in by_plugin:
            # Leaving one harness out, or never having run it, is no fault.
            matters = inside or (not wired and folder.is_dir())
            yield Check("FAIL" if matters else "skip", name, "not wired", install)
        elif not inside and (other := installer.other_mesh(harness)):
            yield Check("skip", name, f"wired to the mesh in {other}")
        elif harness in wired and changes:
            yield Check("FAIL", name, f"not wired as it should be in {changes[0].path}", install)
        elif harness in wired and not (hooks_run or harness.trusts_hooks(folder)):
            yield Check("FAIL", name, "wired, but its hooks are not trusted", harness.still_to_do)
        elif inside and diagnosis and not diagnosis.hooked:
            remedy = "Restart the harness, and see that its settings don't switch hooks off."
            yield Check("FAIL", name, "wired, but no hook of this session has run", remedy)
        elif name in hook_at:
            how, at = "" if harness in wired else " by the plugin", hook_at[name].astimezone()
            yield Check("ok", name, f"wired{how}; last hook at {at:%b %d %H:%M}")
        else:
            yield Check("ok", name, "wired; no hook has run since agentd started")
    if wired and not shutil.which("swb"):
        yield Check("skip", "PATH", "agents can use the MCP tools, but `swb` is not on PATH")


def _last_failure(chosen: Settings, diagnosis: Diagnosis | None) -> Check:
    trace = Path(chosen.state_dir, hook.FAILURE_FILE)
    try:
        failure, failed_at = trace.read_text(errors="replace"), trace.stat().st_mtime
    except OSError:
        return Check("ok", "hooks", "none has failed")
    name, installer = failure.partition(" ")[0], Installer(chosen.state_dir)
    if (harness := harnesses.known().get(name)) and not installer.is_wired(harness):
        return Check("skip", "hooks", f"one failed, of a harness that is not wired: {failure}")
    worked_at = diagnosis.last_hook.get(name) if diagnosis else None
    if diagnosis and max(worked_at or diagnosis.started, diagnosis.started).timestamp() > failed_at:
        return Check("ok", "hooks", f"a failure has since passed: {failure}")
    remedy = f"Mend that. The next hook that works clears this, and so does deleting {trace}."
    return Check("FAIL", "hooks", f"the last one failed: {failure}", remedy)


def _metrics(chosen: Settings) -> Check:
    if not chosen.metrics_url:
        return Check("skip", "metrics", "SWB_METRICS_URL is not set")
    url = chosen.metrics_url.rstrip("/").removesuffix("/metrics") + "/metrics"
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_S) as answer:
            if b"\nswb_" in answer.read():
                return Check("ok", "metrics", f"{url} answers")
            problem = "it serves no metric of swb's"
    except (OSError, ValueError, HTTPException) as error:
        problem = str(error)
    return Check("FAIL", "metrics", f"{url}: {problem}", "Make SWB_METRICS_LISTEN match it.")
