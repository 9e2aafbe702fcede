"""Mail's promises: each answered send reaches its inbox once and in order, and an ack is final.

Nothing is delivered after its lifetime, and someone is told of whatever is never shown.
"""

import asyncio
from dataclasses import dataclass, field

from swb.features.mail import Inboxes, Sent
from swb.features.mail.inboxes import Receipt, Step
from swb.features.redaction import Redacted
from swb.features.sessions import Directory
from swb.protocol.limits import DAY_MS, KEEP_ABANDONED_DAYS
from tests.simulator.hosts import HostDown, SimulatedHost
from tests.simulator.workload import Workload


def _is_notice(event):
    return isinstance(event, Sent) and event.is_notice


def _is_seen(receipt):
    """By its session, or else handed to an operator."""
    return receipt.step in (Step.SHOWN, Step.ACKED) or receipt.mailbox.endswith(".operator")


@dataclass
class Message:
    msg_id: str
    source: SimulatedHost
    sender: str
    target: SimulatedHost
    reader: str  # An agent id, or the name that a series of sessions in one folder share.
    begun_ms: float
    begun: int  # These two count steps, to tell which sends came before which.
    answered: int | None = None
    seen_ms: float | None = None
    acked_by: dict[str, float] = field(default_factory=dict)


class Mail(Workload):
    def __init__(self, sim):
        super().__init__(sim)
        self.messages = {}
        self.shifts = {}  # By host: the sessions that have in turn been called "desk".
        self.step = 0

    def actions(self):
        return {self.send: 24, self.read: 14, self.change_shift: 2}

    def _next_step(self):
        self.step += 1
        return self.step

    async def send(self, in_reply_to=None, source=None, sender=None):
        if source is None:
            source, sender = self.sim.any_session()
        target, reader = self.sim.any_session()
        if target in self.shifts and self.random.random() < 0.3:
            reader = f"desk@{target.name}"
        if not source.up:
            return
        msg_id = source.node.world.ulid()
        message = Message(
            msg_id, source, sender, target, reader, self.sim.now_ms(), self._next_step()
        )
        self.messages[msg_id] = message
        fields = {"from_": sender, "to": reader, "body": msg_id, "msg_id": msg_id}
        if self.random.random() < 0.05:
            fields["ttl_hours"] = 1 / 3600
        for _ in range(3):
            if self.sim.now_ms() - message.begun_ms > DAY_MS:
                return  # A retry is recognised only for as long as the message is kept.
            try:
                await source.call("send", in_reply_to=in_reply_to, **fields)
            except HostDown:
                await asyncio.sleep(1.5)  # Then retry, as a client that got no answer would.
            else:
                message.answered = self._next_step()
                return

    async def change_shift(self):
        """End the session called "desk", and start a fresh one that inherits its mail."""
        host = self.sim.any_host()
        if host in self.shifts:
            await self.attempt(host.call("end", me="desk"))
            await asyncio.sleep(self.random.random())
        session_id = self.random.randbytes(4).hex()
        fields = {"harness": "sim", "pid": 0, "name": "desk", "cwd": "/nowhere/desk"}
        session = await host.call("register", session_id=session_id, **fields)
        self.shifts.setdefault(host, []).append(session.agent_id)

    async def read(self):
        host, me = self.sim.any_session()
        if host in self.shifts and self.random.random() < 0.2:
            me = self.shifts[host][-1]
        for message in await self._read(host, me):
            choice = self.random.random()
            if choice < 0.2:
                await self.send(message.msg_id, host, me)
            elif choice < 0.8:
                await host.call("ack", me=me, msg_id=message.msg_id)
                message.acked_by.setdefault(me, self.sim.now_ms())

    async def _read(self, host, me):
        asked_ms, found, after = self.sim.now_ms(), [], 0
        while (page := await host.call("inbox", me=me, limit=100, after=after)).messages:
            found += [self.messages[m.msg_id] for m in page.messages if m.msg_id in self.messages]
            after = page.next_after
            self._check_unexpired(host, page, asked_ms)
        assert len({m.msg_id for m in found}) == len(found), f"{me} has a message twice"
        for message in found:
            assert message.target is host, f"{message} reached {host}"
            acked_ms = message.acked_by.get(me, asked_ms)
            assert acked_ms >= asked_ms or host.restores, f"{message} came back after its ack"
            message.seen_ms = message.seen_ms or self.sim.now_ms()
        self._check_order(found)
        return found

    def _check_unexpired(self, host, page, asked_ms):
        for envelope in page.messages if host.up and self.sim.ages_are_exact else ():
            for local_id, sent in host.node.feature(Inboxes).find(envelope.msg_id):
                stamp = host.node.log.origin(local_id).stamp
                held_ms = asked_ms - self.sim.arrived_ms.get((host, stamp), asked_ms)
                assert held_ms < sent.lifetime_ms + 1000, f"{envelope} came {held_ms} ms late"

    def check_ended(self):
        heads, members = self.sim.members[0].heads, {host.id for host in self.sim.members}
        kept = [(e, o) for e, o in self.sim.logged if o.seq <= heads.get(o.stream, 0)]
        # What a removed host showed or said counts, even if the others never heard of it.
        told = "\n".join(e.envelope.body for e, _ in self.sim.logged if _is_notice(e))
        seen = {e.message for e, _ in self.sim.logged if isinstance(e, Receipt) and _is_seen(e)}
        seen |= {e.of for e, _ in self.sim.logged if isinstance(e, Redacted)}
        for sent, origin in kept:
            if not isinstance(sent, Sent) or origin.host not in members or sent.topic in seen:
                continue
            if self._was_lost_to_a_restore(origin) or self.sim.was_discarded(origin):
                continue
            if not sent.is_notice:
                others = [m for m in sent.recipients if sent.is_waking(m) and m != sent.sender]
                assert not others or sent.envelope.msg_id in told, f"nobody heard of {sent}"
            elif sent.to_name and sent.recipients != [f"{origin.host}.operator"]:
                forms = (sent, sent.without_text())
                passed_on = any(f"It said:\n{each.envelope.body}" in told for each in forms)
                assert passed_on or sent.to_name == "operator", f"nobody saw {sent}"

    def _was_lost_to_a_restore(self, origin):
        """The other hosts may have pruned it before its own could get it back from them."""
        born_ms = self.sim.born[origin.stamp]
        (host,) = (each for each in self.sim.members if each.id == origin.host)
        is_old = self.sim.now_ms() - born_ms > KEEP_ABANDONED_DAYS * DAY_MS
        return is_old and self.sim.restored_since(host, born_ms)

    def _check_order(self, inbox):
        for place, early in enumerate(inbox):
            for late in inbox[place + 1 :]:
                swapped = late.answered and late.answered < early.begun
                # What a restore later recovers may come late.
                if swapped and late.sender == early.sender and not late.source.restores:
                    raise AssertionError(f"{early} overtook {late}")

    async def check_healed(self):
        left = {}
        for host in self.sim.members:
            for me in [*host.sessions, *self.shifts.get(host, ())]:
                left[me] = await self.attempt(self._read(host, me)) or []
        # Sessions that registered without hearing the answer can have mail too.
        for host in self.sim.members:
            for peer in (await host.call("peers", all=True, host=host.name)).peers:
                if peer.agent_id not in left:
                    await self._read(host, peer.agent_id)
        sent, receipts = {}, {}
        for event, origin in self.sim.logged:
            if isinstance(event, Sent):
                sent.setdefault(event.envelope.msg_id, []).append((event, origin))
            elif isinstance(event, Receipt):
                receipts.setdefault(event.message.split(":")[1], []).append((event, origin))
        for message in self.messages.values():
            if message.source in self.sim.members and message.target in self.sim.members:
                self._check(message, sent.get(message.msg_id, []), receipts.get(message.msg_id, []))

    def _check(self, message, sent, receipts):
        kept = [event for event, origin in receipts if not self.sim.was_discarded(origin)]
        if acks := [event for event in kept if event.step == Step.ACKED]:
            for host in self.sim.members:
                inboxes = host.node.feature(Inboxes)
                for _, held in inboxes.find(message.msg_id):
                    steps = inboxes.steps(held.topic)
                    twice = len(sent) > 1  # A restored host's retry can outlive the first's ack.
                    assert steps.get(acks[0].mailbox) == Step.ACKED or twice, f"{host}: {message}"
        if message.acked_by:
            assert any(event.step == Step.ACKED for event, _ in receipts), f"{message}: no ack"
        if not message.answered or message.seen_ms:
            return
        assert sent, f"{message} was answered and never committed"
        # Its receipt may come a tick later. `check_ended` sees that the sender is told.
        expired = self.sim.now_ms() - message.begun_ms > sent[0][0].lifetime_ms
        expired |= not self.sim.ages_are_exact or any(
            event.step == Step.EXPIRED for event, _ in receipts
        )
        abandoned = self.sim.now_ms() - message.begun_ms > KEEP_ABANDONED_DAYS * DAY_MS
        discarded = all(self.sim.was_discarded(origin) for _, origin in sent)
        # Its session was pruned or lost in a restore, and has no successor. It waits to expire.
        target = message.target.node
        orphaned = any(
            mailbox not in target.feature(Directory).mailboxes
            and target.feature(Inboxes).entry(mailbox, local_id)
            for local_id, held in target.feature(Inboxes).find(message.msg_id)
            for mailbox in (*held.recipients, *target.feature(Inboxes).steps(held.topic))
        )
        assert expired or abandoned or discarded or orphaned, f"{message} was lost"


WORKLOAD = Mail
PLANTED = [
    (
        "mail doesn't age while agentd is off",
        "swb/log/store.py",
        "off_ms + max(0, world.wall_ms() - wall_ms - (elapsed_ms - then_ms))",
        "off_ms",
    ),
    (
        "nobody is told of mail for a removed host",
        "swb/features/mail/losses.py",
        "            self._tell(sent, mailbox, what)\n        if len(overdue)",
        "        if len(overdue)",
    ),
    (
        "a notice that expires unread goes no further",
        "swb/features/mail/losses.py",
        "elif sent.to_name and operator.id",
        "elif False and operator.id",
    ),
]
