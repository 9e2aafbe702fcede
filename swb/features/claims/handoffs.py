"""Passing a claim to another session. The giver's host alone decides how each offer ends."""

from msgspec.structs import replace

from swb.features.claims.events import Claim, HandedOver, Handoff, HandoffChanged, HandoffState
from swb.features.claims.ledger import CHANGED, Ledger
from swb.features.sessions import Directory, Mailbox
from swb.node import Feature, Node
from swb.protocol.errors import Conflict, Forbidden, InvalidArgument
from swb.protocol.ids import host_of

WAIT_FOR_GIVER_S = 3.0


class Handoffs(Feature):
    def setup(self, node: Node) -> None:
        self._ledger = node.feature(Ledger)
        self._directory = node.feature(Directory)
        self._ledger.on_handoff.append(self._handoff_changed)
        self._ledger.on_claim.append(self._recheck_offers)
        self._directory.on_change.append(self._recheck_offers)
        # Offers whose receiver is waiting in a call, and so needs no notice of the outcome.
        self._awaited: set[str] = set()

    def reload(self) -> None:
        self._finished: list[Handoff] = []
        # `Members.revision` when the open offers were last checked. None forces a check.
        self._checked_revision: int | None = None

    # What sessions do. All but `accept` run inside a write.

    def offer(self, claim: Claim, receiver: Mailbox, note: str) -> Handoff:
        if receiver.id == claim.holder:
            raise InvalidArgument("`to` is yourself, and you already hold the claim.")
        if obstacle := self._obstacle(claim, receiver.id):
            raise Conflict(f"The claim on {claim.subject} can't be handed over: {obstacle}.")
        for earlier in [o for o in self._ledger.offers.values() if o.claim_id == claim.id]:
            if (earlier.giver, earlier.receiver, earlier.note) == (claim.holder, receiver.id, note):
                return earlier
            if earlier.giver == claim.holder:
                self._save(earlier, "withdrawn", "a newer offer replaced it")
        offer = Handoff(
            self.node.world.ulid(), claim.id, claim.holder, receiver.id, "offered", note
        )
        self.node.emit(HandoffChanged(offer))
        text = (
            f"{self._ledger.label(claim.holder)} offers you its claim on {claim.subject}. Accept "
            f"with `claim`, or decline with `release`, giving handoff_id {offer.id}."
        )
        text += f" Note:\n{note}" if note else ""
        # Only this session can accept. If it ends, the offer does, and the giver is told.
        self._ledger.tell(receiver.id, text, wakes=True, passes_on=False)
        return offer

    async def accept(self, me: Mailbox, offer: Handoff) -> Handoff:
        """Gives the offer as it then stands: still `accepting` if the giver's host is silent."""
        if offer.receiver != me.id:
            raise Forbidden(f"Only {self._ledger.label(offer.receiver)} can accept {offer.id}.")

        def reply() -> None:
            current = self._ledger.offers.get(offer.id)
            if current and current.state == "offered":
                self._save(current, "accepting")

        def is_settled() -> bool:
            giver_is_away = not self.node.reaches(host_of(offer.giver))
            return giver_is_away or self._current(offer).state != "accepting"

        self._awaited.add(offer.id)
        try:
            await self.node.write(reply)
            await self.node.wait_for([CHANGED, "routes"], is_settled, WAIT_FOR_GIVER_S)
        finally:
            self._awaited.discard(offer.id)
        # Read inside a write, to see an outcome that is still being committed. It had no notice.
        return await self.node.write(lambda: self._current(offer))

    def call_off(self, me: Mailbox, offer: Handoff, reason: str) -> Handoff:
        """Withdraw an offer that `me` made, or decline one that it got."""
        offer = self._current(offer)
        if me.id not in (offer.giver, offer.receiver):
            raise Forbidden(f"Handoff {offer.id} is between two other sessions.")
        if offer.state == "accepted" or (offer.state == "accepting" and me.id == offer.receiver):
            raise Conflict(
                f"{self._ledger.label(offer.receiver)} has already accepted handoff {offer.id}, "
                "and can release the claim or hand it back."
            )
        if me.id == offer.giver and offer.is_open:
            return self._save(offer, "withdrawn", reason)
        return self._save(offer, "declining", reason) if offer.state == "offered" else offer

    def _current(self, offer: Handoff) -> Handoff:
        offer = self._ledger.handoff(offer.id) or offer
        if offer.is_open and host_of(offer.giver) in self.node.members.removed:
            return replace(offer, state="cancelled", reason="the giver's host was removed")
        return offer

    def _save(self, offer: Handoff, state: HandoffState, reason: str = "") -> Handoff:
        offer = replace(offer, state=state, reason=reason)
        self.node.emit(HandoffChanged(offer))
        return offer

    # Deciding offers, and announcing their outcomes

    def _recheck_offers(self, *_change: object) -> None:
        self._checked_revision = None

    def _handoff_changed(self, handoff: Handoff) -> None:
        self._recheck_offers()
        if not handoff.is_open:
            self._finished.append(handoff)

    async def tick(self) -> None:
        if self._ledger.offers and self._checked_revision != self.node.members.revision:
            self.node.write_soon(self.settle)
        if self._abandoned():
            self.node.write_soon(self._stop_waiting)

    def _abandoned(self) -> list[Handoff]:
        """Offers accepted here, whose claim has ended with its host out of reach."""
        return [
            offer
            for offer in self._ledger.offers.values()
            if offer.state == "accepting" and host_of(offer.receiver) == self.node.host
            if not (self.node.reaches(host_of(offer.giver)) or self._ledger.is_on_offer(offer))
        ]

    def _stop_waiting(self) -> None:
        for offer in self._abandoned():
            self._save(offer, "declining", "the claim ended before the giver's host answered")
            claim = self._ledger.claim(offer.claim_id)
            text = (
                f"The host of {self._ledger.label(offer.giver)} never answered, and its claim on "
                f"{claim.subject if claim else offer.claim_id} has ended. If you still want the "
                "work, claim it yourself."
            )
            self._ledger.tell(offer.receiver, text, wakes=True)

    def settle(self) -> None:
        if self._checked_revision != self.node.members.revision:
            self._checked_revision = self.node.members.revision
            for offer in list(self._ledger.offers.values()):
                if host_of(offer.giver) == self.node.host:
                    self._advance(offer)
        while self._finished:
            self._tell_outcome(self._finished.pop(0))

    def _advance(self, offer: Handoff) -> None:
        claim = self._ledger.open.get(offer.claim_id)
        if offer.state == "declining":
            self._save(offer, "declined", offer.reason)
        elif not (claim and self._ledger.is_on_offer(offer)):
            self._save(offer, "cancelled", "the claim ended first")
        elif obstacle := self._obstacle(claim, offer.receiver):
            self._save(offer, "cancelled", obstacle)
        elif offer.state == "accepting":
            moved = replace(
                claim.leased_from(self.node.world.wall_ms()),
                holder=offer.receiver,
                note=offer.note or claim.note,
                handoffs=claim.handoffs + 1,
            )
            self.node.emit(HandedOver(moved, replace(offer, state="accepted")))

    def _obstacle(self, claim: Claim, receiver_id: str) -> str | None:
        receiver = self._directory.mailboxes.get(receiver_id)
        is_over = not receiver or receiver.ended == "ended" or receiver.successor
        if is_over or host_of(receiver_id) in self.node.members.removed:
            return f"{self._ledger.label(receiver_id)} has ended"
        # One session's claims may overlap each other. With two holders they would conflict.
        for kept in self._ledger.overlapping(claim.subject):
            would_conflict = kept.beats(claim) or claim.beats(kept)
            if would_conflict and kept.holder == claim.holder and kept.state == "held":
                return f"the giver must first release {kept.subject}, which overlaps it"
        return None

    def _tell_outcome(self, offer: Handoff) -> None:
        claim = self._ledger.claim(offer.claim_id)
        subject = claim.subject if claim else f"claim {offer.claim_id}"
        outcome = f"was {offer.state}: {offer.reason}" if offer.reason else f"was {offer.state}."
        if host_of(offer.giver) == self.node.host and offer.state != "withdrawn":
            text = f"Your offer of {subject} to {self._ledger.label(offer.receiver)} {outcome}"
            self._ledger.tell(offer.giver, text, wakes=offer.state != "accepted")
        here = host_of(offer.receiver) == self.node.host
        if here and offer.state != "declined" and offer.id not in self._awaited:
            text = f"The offer of {subject} from {self._ledger.label(offer.giver)} {outcome}"
            if offer.state == "accepted":
                text += f" You now hold it, as claim {offer.claim_id}."
            self._ledger.tell(offer.receiver, text, wakes=offer.state == "accepted")
