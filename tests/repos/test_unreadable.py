"""A folder that blocks or is denied, and a git that is missing or slow."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from swb.machine.scratch import wait_until
from swb.protocol.errors import SwbError
from tests.features.claims.test_edits import edit
from tests.repos.repositories import case_folding_disk, make_repo
from tests.repos.test_identity import at, is_refused

pytestmark = pytest.mark.long


def told_the_operator(host):
    return [message["body"] for message in host.call("inbox", me="operator")["messages"]]


@pytest.mark.parametrize("file", ["HEAD", "config"])
def test_a_fifo_in_a_checkout_holds_up_nobody(mesh, tmp_path, file):
    host = mesh.add("solo").start()
    good, bad = (make_repo(tmp_path / each) for each in ("good", "bad"))
    (bad / ".git" / file).rename(tmp_path / "saved")
    os.mkfifo(bad / ".git" / file)
    with ThreadPoolExecutor(20) as pool:
        stuck = [pool.submit(at, host, bad) for _ in range(20)]
        holder = at(host, good)
        holder.take("a.py")
        editor = stuck[0].result()
    assert str(bad) in edit(editor, "a.py")
    assert edit(editor, "a.py") == ""
    assert editor.take("staging")["outcome"] == "recorded"
    assert is_refused(editor, "api:a.py")
    with pytest.raises(SwbError, match="can't read"):
        editor.take("a.py")

    (tmp_path / "saved").rename(bad / ".git" / file)
    wait_until(lambda: holder.label in edit(editor, "a.py"))
    wait_until(lambda: len(host.call("peers", project="api")["peers"]) == 21)


def test_a_disk_that_stops_answering_holds_up_nobody(mesh, tmp_path):
    """Every call into it blocks, as one does behind a privacy prompt on macOS."""
    host = mesh.add("solo").start()
    holder = at(host, make_repo(tmp_path / "good"))
    holder.take("src/**")
    with case_folding_disk(tmp_path / "disk") as (disk, server):
        editor = at(host, make_repo(disk / "api"))
        server.send_signal(signal.SIGSTOP)
        said = edit(editor, "src/a.py")
        assert holder.label in said and "can't read" in said
        assert is_refused(editor, "src/b.py")
        assert host.call("docs", cwd=str(disk / "api"))["docs"] == []
        assert holder.take("b.py")["certainty"] == "confirmed"
        assert host.stop() == 0


def test_a_denied_folder_is_reported_and_warnings_go_on(mesh, tmp_path):
    host = mesh.add("solo")
    if os.geteuid() == 0:  # Root is denied nothing.
        host.command = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", *host.command]
    host.start()
    holder = at(host, make_repo(tmp_path / "open"))
    holder.take("a.py")
    known = at(host, make_repo(tmp_path / "Documents/known"))
    unknown = make_repo(tmp_path / "Documents/unknown")
    (tmp_path / "Documents").chmod(0)
    try:
        host.stop()
        host.start()
        said = edit(known, "a.py")
        assert holder.label in said and "Permission denied" in said
        assert "Permission denied" in edit(at(host, unknown), "a.py")
        (notice,) = wait_until(lambda: told_the_operator(host))
        assert f"can't read {tmp_path}/Documents: Permission denied" in notice
        assert host.call("docs", cwd=str(unknown))["docs"] == []
        with pytest.raises(SwbError, match="name the project"):
            host.call("room_create", me="operator", room="design", cwd=str(unknown))
    finally:
        (tmp_path / "Documents").chmod(0o700)


def test_a_slow_git_is_waited_for_by_a_claim_and_not_by_a_hook(mesh, tmp_path):
    gate, slow = tmp_path / "gate", tmp_path / "bin/git"
    slow.parent.mkdir()
    wait = f"until [ -e {gate} ]; do sleep 0.05; done"
    slow.write_text(f'#!/bin/sh\n{wait}\nexec {shutil.which("git")} "$@"\n')
    slow.chmod(0o755)
    host = mesh.add("solo", PATH=f"{slow.parent}:{os.defpath}").start()
    editor = at(host, tmp_path)
    root = make_repo(tmp_path / "api")
    assert "can't read" in edit(editor, "api/a.py")
    gate.touch()
    assert editor.take(f"{root}/a.py")["subject"] == "api:a.py"
