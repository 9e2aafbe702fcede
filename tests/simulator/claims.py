"""Claims' promises, checked by replaying every host's events in the order they were committed:

two confirmed exclusive claims never overlap, and only a release, a lapse, a handoff, a forced
release or its host's removal ends one.
"""

import asyncio
from itertools import combinations

from msgspec.structs import replace

from swb.features.claims import Handoffs, Ledger
from swb.features.claims.events import (
    ClaimChanged,
    Forced,
    HandedOver,
    HandoffChanged,
    OfferChanged,
)
from swb.features.mail import Sent
from swb.features.sessions import Sessions
from swb.features.sessions.directory import MailboxUpdated
from swb.mesh.members import Removed
from swb.protocol.ids import host_of
from swb.protocol.limits import DAY_MS, KEEP_ABANDONED_DAYS
from tests.simulator.offers import Offers
from tests.simulator.workload import Workload

# What each subject covers. The two halves don't overlap, and each overlaps the third.
COVERS = {
    "ENG-1": {"ticket"},
    "api:src/**": {"src/a.py", "src/b.md"},
    "api:docs/**": {"docs/a.py"},
    "api:**/*.py": {"src/a.py", "docs/a.py"},
    "api:src/b.md": {"src/b.md"},
}


def conflict(a, b):
    return a.holder != b.holder and COVERS[str(a.subject)] & COVERS[str(b.subject)]


def _version(claim):
    return claim.id, claim.lapses_ms


class Claims(Workload):
    def __init__(self, sim):
        super().__init__(sim)
        self.granted = []
        self.releasing = set()
        self._ends_ms, self._seen = {}, 0

    def actions(self):
        return {
            self.claim: 8,
            self.race: 4,
            self.release: 8,
            self.hand_over: 5,
            self.hand_over_and_leave: 2,
            self.force: 1,
            self.claim_and_leave: 1,
        }

    async def claim(self, host=None, me=None, subject=None):
        if host is None:
            host, me = self.sim.any_session()
        answer = await host.call(
            "claim",
            me=me,
            subject=subject or self.random.choice(list(COVERS)),
            exclusive=self.random.random() < 0.9,
            lease_hours=self.random.choice([None, None, 24, 2 / 3600]),
        )
        assert bool(answer.held_by) == (answer.outcome == "refused")
        if answer.certainty:
            self.granted.append(answer)
            self.sim.fired[f"{answer.certainty} claim"] += 1
            if self.random.random() < 0.5:
                await asyncio.sleep(self.random.random())
                await self._release(host, me, answer.claim_id)

    async def race(self):
        subject = self.random.choice([None, *COVERS])
        racers = [self.sim.any_session() for _ in range(3)]
        await asyncio.gather(*(self.attempt(self.claim(*racer, subject)) for racer in racers))

    async def _any_claim(self):
        host = self.sim.any_host()
        own = [c for c in (await host.call("claims")).claims if c.holder in host.sessions]
        return host, self.random.choice(own) if own else None

    async def release(self):
        host, claim = await self._any_claim()
        if claim:
            await self._release(host, claim.holder, claim.claim_id)

    async def _release(self, host, me, claim_id):
        self.releasing.add(claim_id)
        await host.call("release", me=me, claim_id=claim_id)

    async def force(self):
        _, claim = await self._any_claim()
        if claim:
            fields = {"me": "operator", "claim_id": claim.claim_id, "force": True}
            await self.sim.any_host().call("release", **fields)

    async def hand_over(self):
        host, claim = await self._any_claim()
        if not claim:
            return
        target, receiver = self.sim.any_session()
        note = self.random.randbytes(4).hex()
        fields = {"me": claim.holder, "claim_id": claim.claim_id, "to": receiver, "note": note}
        offer = await self._offer(host, **fields)

        async def maybe(chance, host, operation, me):
            await asyncio.sleep(self.random.choice([0, 0.01, 0.3]))
            if self.random.random() < chance:
                return await self.attempt(host.call(operation, me=me, handoff_id=offer.handoff_id))
            return None

        taken, _, withdrawn = await asyncio.gather(
            maybe(0.9, target, "claim", receiver),
            maybe(0.1, target, "release", receiver),
            maybe(0.3, host, "release", claim.holder),
        )
        withdrawn = withdrawn and withdrawn.state == "withdrawn"
        if taken and taken.outcome == "recorded":
            self.sim.fired["handoff"] += 1
            assert not withdrawn or host.restores, f"{offer} was both accepted and withdrawn"

    async def _offer(self, host, **fields):
        if host.up:  # Some are decided by the giver's host, as with a host of protocol 1.
            is_new = self.random.random() < 0.8
            host.node.feature(Handoffs).can_decide = lambda _host: is_new
        asked_ms = self.sim.now_ms()
        offer = await host.call("handoff", **fields)
        # If weeks have gone by during the call, the others may have pruned the offer.
        if offer.safe_to_close and self.sim.now_ms() - asked_ms < DAY_MS:
            self.sim.fired["safe to close"] += 1
            others = [each for each in self.sim.hosts if each is not host]
            assert any(
                not each.up or each.restores or each.node.feature(Ledger).handoff(offer.handoff_id)
                for each in others
            ), f"only its giver holds {offer}"
        return offer

    async def hand_over_and_leave(self):
        host, me = await self._new_session()
        target, receiver = self.sim.any_session()
        subject = self.random.choice(list(COVERS))
        if not (await host.call("claim", me=me, subject=subject, exclusive=True)).claim_id:
            return
        offer = await self._offer(host, me=me, claim_id=subject, to=receiver, note="left")
        await self._leave(host, me)
        await asyncio.sleep(self.random.choice([0.3, 5]))
        taken = await target.call("claim", me=receiver, handoff_id=offer.handoff_id)
        assert taken.outcome != "pending" or not offer.safe_to_close, f"{offer} needs its giver"
        self.sim.fired["handoff from a giver that left"] += taken.outcome == "recorded"

    async def claim_and_leave(self):
        host, me = await self._new_session()
        await self.claim(host, me)
        await self._leave(host, me)

    async def _new_session(self):
        host, session_id = self.sim.any_host(), self.random.randbytes(4).hex()
        fields = {"harness": "temp", "pid": 0, "session_id": session_id, "name": f"t{session_id}"}
        return host, (await host.call("register", **fields)).agent_id

    async def _leave(self, host, me):
        def leave(node):
            sessions = node.feature(Sessions)
            ended = self.random.choice(["ended", "crashed"])
            return node.write(
                lambda: sessions.save(replace(sessions.directory.own(me), ended=ended))
            )

        await host.run(leave)

    # Checks

    def check_always(self):
        """However wrong a clock is, no host takes a lease to be over before it is."""
        if not self.sim.ages_are_exact:
            return
        for event, origin in self.sim.logged[self._seen :]:
            if isinstance(event, ClaimChanged):
                left_ms = event.claim.lapses_ms - origin.wall_ms
                self._ends_ms[_version(event.claim)] = self.sim.written_ms[origin.stamp] + left_ms
        self._seen = len(self.sim.logged)
        for ledger in [host.node.feature(Ledger) for host in self.sim.hosts if host.up]:
            for claim in filter(ledger.stands, ledger.open.values()):
                left_ms = self._ends_ms.get(_version(claim), 0) - self.sim.now_ms()
                if claim.state == "held" and left_ms > 1000:
                    assert ledger.is_held(claim), f"{claim} has {left_ms} ms left"

    async def check_healed(self):
        self._replay()
        await asyncio.sleep(3)  # Provisional claims are looked at again once a tick.
        await self.sim.settle()
        self._replay()
        self._check_answers()
        for host in self.sim.members:
            ledger = host.node.feature(Ledger)
            held = ledger.held(ledger.open.values())
            for a, b in combinations([claim for claim in held if claim.exclusive], 2):
                assert not conflict(a, b), f"{host} still has both {a} and {b}"
            # A joiner that died half-way is a member that never answers.
            absent = not all(host.node.reaches(member.id) for member in host.node.members.others())
            for claim in filter(ledger.stands, ledger.of_this_host()):
                assert claim.state == "held", f"{claim} was never decided"
                doubted = absent or any(rival.beats(claim) for rival in ledger.rivals(claim))
                assert claim.certainty != "provisional" or doubted, f"{claim} was never confirmed"

    def check_ended(self):
        for host in self.sim.members:
            ledger = host.node.feature(Ledger)
            assert not ledger.of_this_host(), f"{host} still has {ledger.of_this_host()}"
            for offer in ledger.offers.values():
                if offer.state == "accepting" and host_of(offer.receiver) == host.id:
                    raise AssertionError(f"the receiver of {offer} still waits")
                assert offer.decider != host.id, f"{offer} was never decided"

    def _counted(self):
        """The events that the mesh kept: not lost in a restore, nor past a removed host's cut."""
        heads = self.sim.members[0].heads
        return [(e, o) for e, o in self.sim.logged if o.seq <= heads.get(o.stream, 0)]

    def _replay(self):
        claims, born, forced, removed, ended, accepted, doubtful = (
            {},
            {},
            set(),
            set(),
            set(),
            {},
            set(),
        )
        hosts, ends_ms = {host.id: host for host in self.sim.hosts}, {}
        offers = Offers(self.sim)
        for event, origin in self._counted():
            now_ms = self.sim.born[origin.stamp]
            match event:
                case Removed():
                    removed.add(event.host)
                case Forced():
                    forced.add(event.claim_id)
                case MailboxUpdated() if event.mailbox.ended == "ended":
                    ended.add(event.mailbox.id)
                case OfferChanged():
                    offers.note(event.handoff)
                case HandoffChanged() if event.handoff.state == "accepting":
                    accepted[event.handoff.id] = event.handoff
            if not isinstance(event, ClaimChanged):
                continue
            claim, before = event.claim, claims.get(event.claim.id)
            if before and claim.handoffs < before.handoffs:
                continue  # Its giver had yet to hear that it was accepted.
            # A restored host acts on a past state until its peers bring it up to date.
            if before and self._acts_on_the_past(hosts[origin.host], origin, claim.id):
                doubtful.add(claim.id)
            claims[claim.id], born[claim.id] = claim, now_ms
            if claim.id in doubtful:
                continue
            rivals = [
                other
                for other in claims.values()
                if other.certainty == "confirmed" and conflict(claim, other)
            ]
            if isinstance(event, HandedOver):
                is_local = claim.host == origin.host
                reply = event.handoff if is_local else accepted[event.handoff.id]
                assert (before.holder, before.state) == (reply.giver, "held")
                assert (claim.holder, claim.note) == (reply.receiver, reply.note)
                assert (claim.rank, claim.certainty) == (
                    before.rank,
                    before.certainty,
                ) or not before.rank
            elif before and claim.holder != before.holder:
                offers.check_move(before, claim, origin)
                before = None
            elif before:
                assert before.is_open, f"{before} was over, and came back as {claim}"
                assert before.holder == claim.holder and claim.host == origin.host
            if before and before.certainty == "confirmed":
                assert {
                    "held": claim.certainty == "confirmed",
                    "released": claim.id in self.releasing
                    or (claim.holder in ended and not offers.open_for(claim)),
                    "lapsed": not self.sim.ages_are_exact or now_ms + 1000 >= ends_ms[claim.id],
                    "forced": claim.id in forced,
                    "lost": any(other.id in doubtful for other in rivals),
                }[claim.state], f"{before} became {claim}"

            ends_ms[claim.id] = self.sim.written_ms[origin.stamp] + claim.lapses_ms - origin.wall_ms

            def is_in_force(claim, now_ms=now_ms):
                pruned = now_ms - born[claim.id] > KEEP_ABANDONED_DAYS * DAY_MS
                over = claim.id in forced or claim.id in doubtful or claim.host in removed
                return (claim.state, claim.certainty) == ("held", "confirmed") and not (
                    over or pruned
                )

            if is_in_force(claim):
                assert not (both := list(filter(is_in_force, rivals))), f"{claim} overlaps {both}"

    def _acts_on_the_past(self, host, origin, claim_id):
        if not host.restores:
            return False
        earlier = [
            (self.sim.born[o.stamp], o)
            for e, o in self.sim.logged
            if e.topic == f"claim:{claim_id}" and o.stream != origin.stream
        ]
        return any(self.sim.restored_since(host, at_ms) for at_ms, _ in earlier)

    def _check_answers(self):
        logged = {
            (event.claim.id, event.claim.certainty)
            for event, _ in self.sim.logged
            if isinstance(event, ClaimChanged) and event.claim.state == "held"
        }
        for answer in self.granted:
            assert (answer.claim_id, answer.certainty) in logged, f"{answer} was never committed"
        told = {
            (origin.stream, origin.seq, recipient)
            for event, origin in self.sim.logged
            if isinstance(event, Sent)
            for recipient in event.recipients
        }
        for event, origin in self.sim.logged:
            if isinstance(event, ClaimChanged) and event.claim.state in ("lost", "forced"):
                self.sim.fired[f"{event.claim.state} claim"] += 1
                assert host_of(event.claim.holder) == origin.host
                notice = (origin.stream, origin.seq, event.claim.holder)
                assert notice in told, f"nobody was told of {event.claim}"


WORKLOAD = Claims
PLANTED = [
    (
        "another host's lease is judged by this host's wall clock",
        "swb/features/claims/ledger.py",
        "return clock_ms + self.node.log.calendar_ms()",
        "return self.node.world.wall_ms()",
    ),
    (
        "a lease that runs out is never logged as over",
        "swb/features/claims/leases.py",
        "if now_ms >= claim.lapses_ms:",
        "if False:",
    ),
    (
        "a giver's exit ends the claim that it has offered",
        "swb/features/claims/leases.py",
        'if ended == "ended" and not is_offered:',
        'if ended == "ended":',
        "claims",
    ),
    (
        "a giver's host withdraws an offer without asking the receiver's",
        "swb/features/claims/handoffs.py",
        "                self._save(current, wish, reason)",
        '                self._save(current, wish if wish == "accepting" else "cancelled", reason)',
        "claims",
    ),
    (
        "a claim is offered again while its first receiver may accept",
        "swb/features/claims/handoffs.py",
        "if earlier := next(filter(None, map(self._ledger.offer_of, claims)), None):",
        "if earlier := None:",
        "claims",
        "faults",
    ),
    (
        "a giver is told that it may close before another host holds its offer",
        "swb/features/claims/handoff_calls.py",
        "elif wait_s and (await node.barrier.with_everyone()).passed:",
        "elif wait_s:",
        "claims",
    ),
    (
        "an accepted claim loses its rank",
        "swb/features/claims/handoffs.py",
        "holder=offer.receiver,",
        'holder=offer.receiver, rank="0",',
        "claims",
    ),
]
