"""Real daemons on a bad day."""

import shutil
import signal
import socket
import sqlite3
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from swb.bench.mail import flood
from swb.bench.measure import Caller
from swb.machine.scratch import wait_linked, wait_until
from swb.protocol.errors import StorageFull, SwbError
from tests.faults.ordeals import kill_and_freeze
from tests.features.mail.test_crashes import two_sessions
from tests.helpers import bodies, query, wait_for_state, wait_to_agree


def megabytes(host):
    return psutil.Process(host.process.pid).memory_info().rss / 1e6


def descriptors(host):
    """Other than files, which are opened as they are first needed."""
    process = psutil.Process(host.process.pid)
    return process.num_fds() - len(process.open_files())


def test_kill_9_and_sigstop_under_load(mesh):
    assert kill_and_freeze(mesh, rounds=6) > 0


def test_a_full_disk_refuses_clearly_and_recovers_without_a_restart(small_disk, mesh):
    alpha = mesh.add("alpha", SWB_SEND_BURST="0", SWB_STATE_DIR=str(small_disk))
    alpha.state_dir = small_disk
    bravo = mesh.add("bravo").start()
    bravo.call("join", code=alpha.start().call("invite")["code"])
    wait_linked(alpha, bravo)
    with suppress(OSError), (small_disk / "filler").open("wb", buffering=0) as filler:
        while filler.write(bytes(4096)):
            pass
    answered = []
    with pytest.raises(StorageFull, match="Free some disk space"):
        for number in range(1000):
            body = f"{number} " + "x" * 16_000
            alpha.call("send", from_="operator", to="operator@bravo", body=body)
            answered.append(body)
    incoming = bravo.call("send", from_="operator", to="operator@alpha", body="y" * 16_000)
    assert alpha.call("peers")["peers"] == []

    (small_disk / "filler").unlink()
    last = alpha.call("send", from_="operator", to="operator@bravo", body="room again")
    wait_for_state(alpha, last["msg_id"], "arrived")
    wait_for_state(bravo, incoming["msg_id"], "arrived")
    assert bodies(bravo, "operator") == [*answered, "room again"]
    assert query(alpha, "PRAGMA integrity_check") == [("ok",)]
    wait_to_agree(alpha, bravo)


def test_a_corrupt_database_is_salvaged_and_refilled_from_peers(mesh):
    alpha, bravo = two_sessions(mesh)
    sent = [f"{number} " + "x" * 2000 for number in range(20)]
    for body in sent:
        alpha.call("send", from_="web", to="api", body=body)
    wait_to_agree(alpha, bravo)
    bravo.stop()
    path = bravo.state_dir / "swb.db"
    place = path.read_bytes().index(b'"body":"3 xxx') // 4096 * 4096
    with path.open("r+b") as file:
        file.seek(place)
        file.write(b"\xff" * 4096)
    bravo.start()

    def has_its_mail():
        with suppress(SwbError):
            return bodies(bravo, "api") == sent

    wait_until(has_its_mail, "the mail to come back")
    (kept,) = [p for p in bravo.state_dir.glob("swb.db.corrupt-*") if p.name[-4] != "-"]
    wait_until(lambda: "loss" not in bravo.call("storage"), "the refill")
    assert kept.read_bytes()[place : place + 4096] == b"\xff" * 4096
    wait_to_agree(alpha, bravo)


def test_a_cloned_state_folder_is_reported_and_loses_nothing(mesh):
    alpha, bravo = two_sessions(mesh)
    bravo.stop()
    clone = mesh.add("bravo")
    shutil.copytree(bravo.state_dir, clone.state_dir)
    bravo.start(), clone.start()
    wait_until(lambda: "share the key of bravo" in str(alpha.call("hosts")), "the report")
    bravo.call("send", from_="api", to="web", body="from the original")
    clone.call("send", from_="api", to="web", body="from the copy")
    bravo.stop()
    wait_until(lambda: "from the copy" in bodies(alpha, "web"))
    clone.stop()
    bravo.start()
    wait_until(lambda: len(bodies(alpha, "web")) == 2)
    wait_to_agree(alpha, bravo)


def test_a_peer_that_stops_reading_costs_no_memory_and_catches_up(mesh):
    alpha, bravo = two_sessions(mesh)
    senders, body = [("web", "api")] * 4, "x" * 16_000
    bravo.process.send_signal(signal.SIGSTOP)
    flood(alpha, senders, 500, body)
    before = megabytes(alpha)
    last = flood(alpha, senders, 2000, body)  # 32 MB.
    assert megabytes(alpha) < before + 15
    bravo.process.send_signal(signal.SIGCONT)
    wait_for_state(alpha, last, "arrived")
    assert query(bravo, "SELECT count(*) FROM messages") == [(2500,)]


def test_a_thousand_long_polls_each_wake_for_their_own_mail_or_end_with_their_client(mesh):
    host = mesh.add("busy").start()
    readers = [host.register(f"reader-{number}") for number in range(10)]
    before = descriptors(host)
    polls = [Caller(host) for _ in range(1000)]
    for number, poll in enumerate(polls):
        poll.start("inbox", me=readers[number % 10], wait_seconds=55)
    host.call("send", from_="operator", to=readers[3], body="for three")
    assert [poll.finish()["messages"][0]["body"] for poll in polls[3::10]] == ["for three"] * 100
    for poll in polls:
        poll.connection.close()
    wait_until(lambda: descriptors(host) <= before + 2, "the descriptors to be closed", 30)


def test_hundreds_of_connections_that_never_authenticate_keep_no_member_out(mesh):
    alpha, bravo = two_sessions(mesh)
    before = descriptors(alpha)
    port = int((alpha.state_dir / "mesh.port").read_text())
    with ExitStack() as strangers:
        for number in range(400):
            stranger = strangers.enter_context(socket.create_connection(("127.0.0.1", port)))
            if number % 2:
                stranger.sendall(b"\x16\x03\x01")  # The start of a TLS hello, and no more.
        bravo.kill()
        sent = bravo.start().call("send", from_="api", to="web", body="let me in")
        wait_for_state(bravo, sent["msg_id"], "arrived")
        assert descriptors(alpha) < before + 100
        wait_until(lambda: descriptors(alpha) <= before + 2, "the strangers to be dropped")


def test_another_holder_of_the_write_lock_delays_writes_and_nothing_else(mesh):
    host = mesh.add("shared").start()
    sending = Caller(host)
    with closing(sqlite3.connect(host.state_dir / "swb.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        sending.start("send", from_="operator", to="operator", body="patient")
        assert [bodies(host, "operator") for _ in range(20)] == [[]] * 20
        other.execute("COMMIT")
    assert sending.finish()["state"] == "arrived"


def test_two_state_folders_cant_share_a_database(mesh):
    first = mesh.add("first").start()
    refused = mesh.add("second", SWB_DB_PATH=str(first.state_dir / "swb.db")).swb("serve")
    assert refused.returncode == 1 and "SWB_DB_PATH" in refused.stderr
