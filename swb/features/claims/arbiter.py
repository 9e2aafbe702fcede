"""Decides this host's claims, with no central server. docs/claims.md says why that is safe."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Literal, NamedTuple

from msgspec.structs import replace

from swb.features.claims.events import Claim
from swb.features.claims.leases import CLAIMS_PER_WRITE, Leases
from swb.features.claims.ledger import CHANGED, Ledger
from swb.features.sessions import Repositories
from swb.node import Feature, Node
from swb.node.barrier import BARRIER_S, Barrier

# Longer than a barrier, so that an earlier request that waits on a silent host gets its verdict.
WAIT_FOR_EARLIER_S = BARRIER_S + 1


class Verdict(NamedTuple):
    outcome: Literal["recorded", "renewed", "refused"]
    claim: Claim
    others: list[Claim]  # Those that it overlaps, or that it was refused for.


class ClaimArbiter(Feature):
    def setup(self, node: Node) -> None:
        self._ledger = node.feature(Ledger)
        self._leases = node.feature(Leases)
        self._ledger.on_claim.append(self._claim_changed)
        node.feature(Repositories).on_change.append(self._repositories_changed)
        self._deciding: set[str] = set()
        self._routes: object = None
        self._review: asyncio.Task[None] | None = None

    def reload(self) -> None:
        own = self._ledger.of_this_host()
        # These dicts are ordered sets of the ids of this host's claims.
        self._provisional = {claim.id: None for claim in own if claim.certainty == "provisional"}
        self._beaten: dict[str, None] = {}  # A stronger claim seems to overlap each.
        self._requests = {claim.id: None for claim in own if claim.state == "requested"}
        # Any host's claims to compare with their rivals. True if new, so rivals' holders are told.
        self._to_compare = {claim.id: False for claim in own if claim.exclusive}

    # A session's call

    async def take(self, wanted: Claim) -> Verdict:
        """Record, renew or refuse a claim. One with no `lease_ms` renews for as long as before."""
        if not wanted.exclusive:
            return await self.node.write(partial(self._grant, wanted))
        self._deciding.add(wanted.id)
        try:
            asked = await self.node.write(partial(self._request, wanted))
            if isinstance(asked, Verdict) and self._is_refused_by_other_hosts(asked):
                # The holder may have just released it. Catch up, and then try once more.
                await self.node.barrier.with_everyone()
                asked = await self.node.write(partial(self._request, wanted))
            if isinstance(asked, Verdict):
                return asked
            barrier = await self.node.barrier.with_everyone()
            await self.node.wait_for(
                [CHANGED, "routes"], partial(self._can_decide, asked), WAIT_FOR_EARLIER_S
            )
            return await self.node.write(partial(self._decide, wanted, asked, barrier))
        finally:
            self._deciding.discard(wanted.id)

    def _is_refused_by_other_hosts(self, verdict: Verdict) -> bool:
        all_remote = all(claim.host != self.node.host for claim in verdict.others)
        return verdict.outcome == "refused" and all_remote

    def _request(self, wanted: Claim) -> Verdict | Claim:
        if any(claim.exclusive for claim in self._ledger.held_on(wanted.holder, wanted.subject)):
            return self._grant(wanted)
        if holders := self._ledger.held_rivals(wanted):
            return Verdict("refused", wanted, holders)
        return self._ledger.save(self._ledger.leased(wanted), state="requested")

    def _can_decide(self, request: Claim) -> bool:
        rivals = self._ledger.rivals(request)
        return bool(self._ledger.held(rivals)) or not self._being_decided(rivals, before=request)

    def _being_decided(self, rivals: list[Claim], before: Claim) -> list[Claim]:
        return [
            rival
            for rival in rivals
            if rival.state == "requested" and rival.rank < before.rank
            if self.node.reaches(rival.host)
        ]

    def _decide(self, wanted: Claim, request: Claim, barrier: Barrier) -> Verdict:
        for rival in self._ledger.rivals(request):
            self._leases.bring_up_to_date(rival)
        rivals = self._ledger.rivals(request)
        unreached = {*self.node.barrier.unheard(barrier)}
        # A host that has just answered logs its own lapses, so its word beats our calendar.
        held = [
            rival
            for rival in rivals
            if self._ledger.is_held(rival)
            or (rival.state == "held" and rival.host not in unreached)
        ]
        if holders := held or self._being_decided(rivals, before=request):
            return Verdict("refused", self._ledger.save(request, state="void"), holders)
        stronger = [rival for rival in rivals if rival.beats(request)]
        # If the host slept through the barrier, a rival's request may have been pruned since.
        is_stale = self._ledger.now_for(request) >= request.expires_ms
        unreached.update(rival.host for rival in stronger if not self.node.reaches(rival.host))
        verdict = self._grant(
            replace(
                wanted,
                rank=request.rank,
                certainty="provisional" if unreached or stronger or is_stale else "confirmed",
                unreached=tuple(sorted(unreached)),
            )
        )
        if verdict.claim.id != request.id:
            self._ledger.save(request, state="void")
        return verdict

    def _grant(self, wanted: Claim) -> Verdict:
        others = self._ledger.held_rivals(wanted)
        held = next(iter(self._ledger.held_on(wanted.holder, wanted.subject)), None)
        if held is None:
            return Verdict("recorded", self._ledger.save(self._ledger.leased(wanted)), others)
        claim = replace(
            wanted if wanted.exclusive and not held.exclusive else held,
            id=held.id,
            handoffs=held.handoffs,
            note=wanted.note or held.note,
            lease_ms=wanted.lease_ms or held.lease_ms,
        )
        return Verdict("renewed", self._ledger.save(self._ledger.leased(claim)), others)

    # What other hosts' claims mean for ours

    def _claim_changed(self, before: Claim | None, claim: Claim) -> None:
        self._provisional.pop(claim.id, None)
        self._requests.pop(claim.id, None)
        if claim.host == self.node.host and claim.is_open:
            if claim.state == "requested":
                self._requests[claim.id] = None
            if claim.certainty == "provisional":
                self._provisional[claim.id] = None
        if claim.state == "held":
            is_new = before is None or before.state != "held" or before.holder != claim.holder
            self._to_compare[claim.id] = is_new or self._to_compare.get(claim.id, False)

    def _repositories_changed(self) -> None:
        """Claims that were made in two repositories may now be in one."""
        for claim in self._ledger.of_this_host():
            if claim.exclusive:
                self._to_compare.setdefault(claim.id, False)

    def settle(self) -> None:
        for request in self._open(self._abandoned()):
            self._ledger.save(request, state="void")
        while self._to_compare:
            claim_id, is_new = self._to_compare.popitem()
            for claim in self._ledger.held(self._open([claim_id])):
                self._compare(claim, is_new=is_new)
        if self._beaten:
            self._start_review()

    def _abandoned(self) -> list[str]:
        """Requests left undecided by a crash, or by a caller that hung up."""
        return [request for request in self._requests if request not in self._deciding]

    def _compare(self, claim: Claim, *, is_new: bool) -> None:
        to_tell: dict[str, Claim] = {}
        for rival in self._ledger.held_rivals(claim):
            if claim.host == self.node.host and rival.beats(claim):
                self._beaten[claim.id] = None
            if rival.host != self.node.host:
                continue
            if claim.beats(rival):
                self._beaten[rival.id] = None
            elif is_new and not rival.beats(claim):
                to_tell.setdefault(rival.holder, rival)
        for holder, own in to_tell.items():
            text = f"{self._ledger.summary(claim)}, which overlaps your claim on {own.subject}."
            self._ledger.tell(holder, text, wakes=False)

    async def tick(self) -> None:
        # Whether a rival counts as held can turn on whether its host is in reach.
        if self._routes is not self.node.routes:
            self._routes = self.node.routes
            self._to_compare = dict.fromkeys(self._provisional, False) | self._to_compare
        if self._to_compare or self._abandoned():
            self.node.write_soon(self.settle)
        if self._beaten or self._could_confirm():
            self._start_review()

    def _could_confirm(self) -> bool:
        return (
            bool(self._provisional)
            and all(self.node.reaches(member.id) for member in self.node.members.others())
            and any(not self._stronger(c) for c in self._ledger.held(self._open(self._provisional)))
        )

    def _start_review(self) -> None:
        if self.node.log.missing:
            return  # The record of a holder, who must be told, may be among what was damaged.
        if self._review is None or self._review.done():
            self._review = self.node.spawn(self._review_claims())

    async def _review_claims(self) -> None:
        """Confirm or give up claims. A barrier comes first, as a rival may since have let go."""
        # Read inside a write, so that they are committed before the barrier sends our heads.
        claims = await self.node.write(lambda: self._open(self._provisional | self._beaten))
        barrier = await self.node.barrier.with_everyone()
        # Strongest first, so that no claim loses to one that is itself about to lose.
        claims.sort(key=lambda claim: claim.precedence)
        for start in range(0, len(claims), CLAIMS_PER_WRITE):
            await self.node.write(
                partial(self._confirm_or_give_up, claims[start : start + CLAIMS_PER_WRITE], barrier)
            )
        self._beaten = {claim.id: None for claim in self._open(self._beaten)}

    def _confirm_or_give_up(self, claims: list[Claim], barrier: Barrier) -> None:
        for earlier in claims:
            self._beaten.pop(earlier.id, None)
            claim = self._ledger.open.get(earlier.id)
            if not (claim and claim.host == self.node.host and self._ledger.is_held(claim)):
                continue
            stronger = self._stronger(claim)
            all_replied = not self.node.barrier.unheard(barrier)
            is_known_to_all = all_replied and claim.handoffs == earlier.handoffs
            if winners := self._ledger.held(stronger):
                self._ledger.save(claim, state="lost")
                text = (
                    f"You lost your exclusive claim on {claim.subject}, as it turns out that "
                    f"{self._ledger.summary(winners[0])}. Stop, and agree with them."
                )
                self._ledger.tell(claim.holder, text, wakes=True)
            elif claim.certainty == "provisional" and is_known_to_all and not stronger:
                self._ledger.save(claim, certainty="confirmed", unreached=())

    def _stronger(self, claim: Claim) -> list[Claim]:
        return [rival for rival in self._ledger.rivals(claim) if rival.beats(claim)]

    def _open(self, claim_ids: Iterable[str]) -> list[Claim]:
        return [claim for each in claim_ids if (claim := self._ledger.open.get(each))]
