"""Invites, joins and what a link will put up with."""

import asyncio
import time

import msgspec
import pytest

from swb.log import records
from swb.log.keys import HostKey
from swb.machine import state
from swb.machine.scratch import wait_linked
from swb.mesh import frames, handshake
from swb.mesh.members import Profile
from swb.mesh.sync import SILENCE_MS
from swb.protocol import errors
from tests.helpers import bodies, event_count, wait_for_state


def test_joining_says_why_it_failed(mesh):
    hosts = [mesh.add(name) for name in ("alpha", "bravo", "Alpha", "other")]
    for host in hosts:
        host.launch()
    alpha, bravo, namesake, other = (host.start() for host in hosts)

    def refusal(host, code):
        with pytest.raises(errors.SwbError) as raised:
            host.call("join", code=code)
        return str(raised.value)

    assert not (alpha.state_dir / "mesh.port").exists(), "the port opens with the first invite"
    stale, code = alpha.call("invite", minutes=0.0001)["code"], alpha.call("invite")["code"]
    time.sleep(0.02)
    assert "expired" in refusal(bravo, stale)
    assert "whole invite code" in refusal(bravo, code[:-9])
    assert "made that invite" in refusal(alpha, code)
    assert "is taken" in refusal(namesake, code)
    # As a terminal wraps it, and a person copies it.
    joined = bravo.call("join", code=f' "{code[:70]}\r\n{code[70:].upper()}" ')
    assert [(h["name"], h["connected"]) for h in joined["hosts"]] == [
        ("bravo", True),
        ("alpha", True),
    ]
    assert "already used by bravo" in refusal(other, code)
    assert "already in another mesh" in refusal(bravo, other.call("invite")["code"])
    code = alpha.call("invite")["code"]
    alpha.stop()
    assert "unreachable" in refusal(other, code)
    alpha.start()
    other.call("join", code=code)
    wait_linked(alpha, bravo, other)


def test_what_a_host_wrote_before_joining_reaches_the_mesh(mesh):
    alpha, bravo = mesh.add("alpha").start(), mesh.add("bravo").start()
    early = bravo.register("early")
    bravo.call("join", code=alpha.call("invite")["code"])
    alpha.wait_to_know(early)
    wait_for_state(
        alpha, alpha.call("send", from_="operator", to="early", body="hi")["msg_id"], "arrived"
    )
    assert bodies(bravo, early) == ["hi"]


async def dial(host, key, name="guest", **hello):
    server = state.host_key(host.state_dir).public
    address = f"127.0.0.1:{(host.state_dir / 'mesh.port').read_text().strip()}"
    channel = await handshake.connect(address, server)
    try:
        await handshake.greet(
            channel, key, server, handshake.Hello(key.public, "run", Profile(name), **hello)
        )
    except BaseException:
        channel.close()
        raise
    return channel


async def test_a_stranger_and_a_wrong_pin_are_refused(trio):
    alpha = trio[0]
    with pytest.raises(handshake.Refused, match="doesn't know guest"):
        await dial(alpha, HostKey(b"s" * 32))
    address = f"127.0.0.1:{(alpha.state_dir / 'mesh.port').read_text().strip()}"
    with pytest.raises(errors.PeerFault, match="different host"):
        await handshake.connect(address, HostKey(b"s" * 32).public)


def forged(key, *, signer=None, events=None):
    header = records.Header(f"{key.host}-aaaaaaaa", 1, 1, 0, {}, b"")
    record = records.sign(header, [b'{"kind":"test.unknown"}'], signer or key)
    return frames.encode(
        frames.Records([msgspec.structs.replace(record, events=events or record.events)])
    )


async def test_a_malformed_or_badly_signed_frame_closes_that_link_only(trio):
    alpha, key = trio[0], HostKey(b"g" * 32)
    secret = handshake.Invite.parse(alpha.call("invite")["code"]).secret
    (await dial(alpha, key, secret=secret)).close()
    before = event_count(alpha)
    for frame in [
        b"\xc1 not msgpack",
        msgspec.msgpack.encode({"t": "follow", "host": 5}),
        b"\x82\xa1t\xa4ping\xa1x" + b"\x91" * 100_000,
        frames.encode(frames.Records([records.Record(b"junk", b"", [])])),
        forged(key, signer=HostKey(b"x" * 32)),
        forged(key, events=[b'{"kind":"test.swapped"}']),
    ]:
        channel = await dial(alpha, key)
        await channel.send(frame)
        with pytest.raises(ConnectionError):
            async with asyncio.timeout(8):  # Short of the 10 s after which silence would close it.
                while True:
                    await channel.receive()
        channel.close()
        assert alpha.linked() >= {"bravo", "charlie"}
    assert event_count(alpha) == before


async def test_a_frame_that_trickles_in_is_not_taken_for_silence(trio):
    alpha, key = trio[0], HostKey(b"t" * 32)
    secret = handshake.Invite.parse(alpha.call("invite")["code"]).secret
    (await dial(alpha, key, "trickler", secret=secret)).close()
    channel, frame = await dial(alpha, key, "trickler"), frames.encode(frames.Ping(7.0))
    data = len(frame).to_bytes(4) + frame
    for place in range(len(data)):
        channel._writer.write(data[place : place + 1])
        await asyncio.sleep((SILENCE_MS / 1000 + 2) / len(data))
    while not isinstance(answer := frames.decode(await channel.receive()), frames.Pong):
        pass
    channel.close()
    assert answer.sent_ms == 7
