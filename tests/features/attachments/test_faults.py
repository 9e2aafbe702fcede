"""Hosts that are off, killed or full, and bytes that are bad."""

import os
import resource
import signal
from pathlib import Path

import psutil
import pytest

from swb.machine.scratch import join, wait_linked, wait_until
from swb.protocol.errors import NotFound, StorageFull, TooLarge, Unreachable, error_from_json
from swb.protocol.limits import BLOB_BYTES, MIB
from tests.features.attachments.conftest import blobs_on, upload
from tests.helpers import files_holding, over_tcp

pytestmark = pytest.mark.long


def send(host, to, content, name="file.bin"):
    artifacts = [upload(host, name, content)]
    return host.call(
        "send", from_="operator", to=f"operator@{to.name}", body="", artifacts=artifacts
    )


def fetched(host, sent, wait_seconds=50):
    wait_until(lambda: host.call("inbox", me="operator", peek=True)["messages"], "the message")
    (file,) = host.call("fetch", id=sent["msg_id"], wait_seconds=wait_seconds)["files"]
    return Path(file["path"]).read_bytes()


def stop(host, *watchers):
    host.kill()
    for each in watchers:
        wait_until(lambda each=each: not reaches(each, host), f"{host.name} to be missed")


def reaches(host, other):
    return any(
        row["name"] == other.name and row["connected"] for row in host.call("hosts")["hosts"]
    )


def spoil(path):
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.write(b"spoilt")


def test_a_file_outlives_its_sender_and_is_erased_on_a_host_that_was_off(mesh, marker):
    alpha, bravo, charlie = mesh.joined("alpha", "bravo", "charlie")
    stop(bravo, alpha)
    sent = send(alpha, bravo, f"{marker}\n".encode() * 100_000, name=f"{marker}.log")
    assert sent["copied_to"] == ["charlie"] and not (charlie.state_dir / "attachments").exists()
    alpha.kill()
    assert fetched(bravo.start(), sent) == f"{marker}\n".encode() * 100_000

    answer = bravo.call("redact", me="operator", id=sent["msg_id"], wait_seconds=50)
    assert answer["not_erased_on"] == ["alpha"] and blobs_on(alpha)
    for host in (bravo, charlie):
        assert files_holding(host.state_dir, marker) == []
        assert list(host.state_dir.glob("attachments/*")) == blobs_on(host) == []
    wait_linked(alpha.start(), bravo)
    check = {"me": "operator", "id": sent["msg_id"], "wait_seconds": 50, "check": True}
    assert bravo.call("redact", **check)["not_erased_on"] == []
    assert files_holding(alpha.state_dir, marker) == blobs_on(alpha) == []
    assert bravo.call("fetch", id=sent["msg_id"])["files"] == []


@pytest.mark.parametrize("victim", ["alpha", "bravo"])
def test_a_transfer_resumes_after_either_end_is_killed(mesh, victim):
    hosts = alpha, bravo = mesh.joined("alpha", "bravo")
    content = os.urandom(MIB) * 24
    stop(bravo, alpha)
    sent = send(alpha, bravo, content)
    assert "only on alpha, so leave it on" in sent["warning"]
    assert "only on alpha" in alpha.call("status", msg_id=sent["msg_id"])["reason"]
    alpha.process.send_signal(signal.SIGSTOP)
    turns = [bravo.start(), alpha]

    def take_turns():
        """The two never run at once, so each turn moves no more than a stream's credit."""
        turns[0].process.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(turns[0].process.pid).status() == psutil.STATUS_STOPPED)
        turns.reverse()
        if any(part.stat().st_size > 6 for part in bravo.state_dir.glob("blobs/*.part")):
            return True
        turns[0].process.send_signal(signal.SIGCONT)
        return False

    wait_until(take_turns, "part of the file")
    next(host for host in hosts if host.name == victim).kill()
    # Only a transfer that goes on from where it was can now end with the right bytes.
    spoil(next(alpha.state_dir.glob("blobs/*")))
    for host in hosts:
        if host.process:
            host.process.send_signal(signal.SIGCONT)
        host.start()
    assert fetched(bravo, sent) == content
    assert len(blobs_on(bravo)) == 1


def test_a_damaged_copy_is_dropped_and_another_is_used(mesh):
    alpha, bravo, charlie = mesh.joined("alpha", "bravo", "charlie")
    stop(bravo, alpha)
    sent = send(alpha, bravo, b"the real bytes")
    stop(charlie, alpha)
    spoil(next(alpha.state_dir.glob("blobs/*")))
    bravo.start()
    wait_until(lambda: not blobs_on(alpha), "alpha to check its copy")
    with pytest.raises(Unreachable, match="only on charlie"):
        wait_until(lambda: _is_told_of_charlie(bravo, sent))
    charlie.start()
    assert fetched(bravo, sent) == b"the real bytes"


def _is_told_of_charlie(host, sent):
    try:
        return fetched(host, sent, wait_seconds=0.2)
    except (NotFound, Unreachable) as error:
        if "charlie" in str(error):
            raise
    return False


def test_a_full_quota_or_disk_is_a_clear_error_and_mail_goes_on(mesh):
    alpha, bravo = mesh.add("alpha"), mesh.add("bravo", SWB_BLOBS_QUOTA_GB="0.001")
    alpha.launch()
    join(bravo.start(), alpha.start())
    sent = send(alpha, bravo, bytes(2_000_000))
    assert "bravo has no room for 2.0 MB" in sent["warning"] and "copied_to" not in sent
    with pytest.raises(StorageFull, match="Raise SWB_BLOBS_QUOTA_GB on bravo"):
        fetched(bravo, sent)
    with pytest.raises(StorageFull, match=r"quota of 1\.0 MB"):
        upload(bravo, "big", bytes(1_000_001))
    headers = {"Authorization": f"Bearer {alpha.token}", "Content-Length": str(BLOB_BYTES + 1)}
    refusal = error_from_json(over_tcp(alpha, "PUT", "/v1/upload?name=big", **headers)[1])
    assert isinstance(refusal, TooLarge) and "4 GiB" in str(refusal)

    if hasattr(resource, "prlimit"):  # As on a full disk, a write past this size fails.
        resource.prlimit(alpha.process.pid, resource.RLIMIT_FSIZE, (5_000_000, 5_000_000))
        with pytest.raises(StorageFull, match="disk of alpha has no room"):
            upload(alpha, "big", bytes(9_000_000))
    assert (len(blobs_on(alpha)), blobs_on(bravo)) == (1, [])
    assert send(alpha, bravo, b"small")["copied_to"] == ["bravo"]
