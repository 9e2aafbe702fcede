"""`swb doctor`: finds why mail doesn't arrive. It changes nothing unless asked to register."""

import os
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
from swb.machine import assignments, data_checks, host_checks, requests, state, wiring_checks
from swb.machine.host_checks import Check
from swb.protocol.caller import Caller
from swb.protocol.errors import SwbError
from swb.settings import Settings
from swb.system import occupancy
from swb.thin import hook
from swb.thin.connection import Connection, NoDaemon, NotRunning

TIMEOUT_S = 5


def checks(caller: Caller, *, register: bool) -> Iterator[Check]:
    try:
        chosen = load_settings()
        tools.offered(OPERATIONS.values(), chosen)
    except SwbError as error:
        yield Check("FAIL", "settings", str(error), "Correct it, then run `swb doctor` again.")
        return
    if chosen.mesh:
        yield Check("ok", "mesh", f"{chosen.mesh}; check another with `swb --mesh NAME doctor`")
    yield from (Check("FAIL", "mesh", *problem) for problem in assignments.problems())
    diagnosis = hosts = None
    # Never by way of a client that starts agentd: that it is down may be the answer.
    ask = partial(requests.ask, partial(Connection, os.environ, TIMEOUT_S))
    try:
        version = ask("GET", "/healthz")["version"]
    except SwbError as error:
        yield _no_agentd(chosen, error)
    else:
        yield _version(chosen, version)
        try:
            hosts = ask("GET", "/v1/hosts")
            if register:
                ask("POST", "/v1/whoami", {"caller": caller, "register": True})
            diagnosis = ask("POST", "/v1/diagnose", {"caller": caller}, Diagnosis)
        except SwbError as error:
            yield Check("FAIL", "session", str(error), "Run `swb doctor --register`.")
    if diagnosis:
        yield from _session(diagnosis)
    yield from wiring_checks.checks(chosen, diagnosis)
    yield _last_failure(chosen, diagnosis)
    yield from data_checks.checks(chosen, ask)
    yield from host_checks.checks(chosen, hosts)
    yield _metrics(chosen)


def _no_agentd(chosen: Settings, error: SwbError) -> Check:
    try:
        Connection(os.environ, TIMEOUT_S).close()
    except NotRunning:
        try:
            if occupancy.holder(chosen.state_dir):
                return Check("skip", "agentd", "it is starting or stopping", "Try again shortly.")
        except occupancy.Elsewhere as elsewhere:
            error = elsewhere
    except NoDaemon:
        pass
    else:
        if not chosen.broker_url and state.running_pid(chosen.state_dir):
            return Check("FAIL", "agentd", "it doesn't answer", "Run `swb down`, then `swb up`.")
    problem, _, remedy = str(error).removesuffix(" Run `swb doctor`.").partition(". ")
    return Check("FAIL", "agentd", problem, remedy or "Run `swb up` where agentd is to run.")


def _version(chosen: Settings, version: str) -> Check:
    if version == __version__:
        return Check("ok", "agentd", f"version {version} is running")
    detail = f"it runs version {version}, and this is {__version__}"
    if state.running_pid(chosen.state_dir):
        return Check("FAIL", "agentd", detail, "Run `swb up`.")
    # A container and its host are upgraded separately.
    return Check("skip", "agentd", detail, "Install the same version here as where agentd runs.")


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
    if not diagnosis:
        return Check("skip", "hooks", f"they fail until agentd answers; the last: {failure}")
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
