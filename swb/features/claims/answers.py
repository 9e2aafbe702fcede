"""Claims and handoffs as callers see them."""

from swb.features.claims.events import Claim, Handoff
from swb.features.claims.ledger import Ledger
from swb.features.claims.shapes import Listed, ListedState, Offered, Outcome, Taken
from swb.features.sessions import Directory
from swb.node import Node
from swb.protocol.envelope import time_at
from swb.protocol.text import one_line

# A wide glob can overlap thousands of claims, and a model pays for each that it is shown.
MAX_OTHERS = 50


class Answers:
    def __init__(self, node: Node) -> None:
        self._members = node.members
        self._ledger = node.feature(Ledger)
        self._directory = node.feature(Directory)

    def listed(self, claim: Claim, *, whole_note: bool = True) -> Listed:
        holder = self._directory.mailboxes.get(claim.holder)
        return Listed(
            claim.id,
            str(claim.subject),
            holder.agent_id if holder else claim.holder,
            self._ledger.label(claim.holder),
            claim.exclusive,
            self.state(claim),
            claim.certainty,
            time_at(claim.expires_ms),
            claim.note if whole_note else one_line(claim.note),
            [self._members.name(host) for host in claim.unreached],
        )

    def taken(self, outcome: Outcome, claim: Claim, others: list[Claim]) -> Taken:
        """`others` overlap the claim, or if it wasn't granted, are in its way."""
        shown = [self.listed(other, whole_note=False) for other in others[:MAX_OTHERS]]
        taken = Taken(outcome, None, str(claim.subject), claim.exclusive, None, [], [], [])
        taken.not_listed = len(others) - len(shown)
        if outcome in ("refused", "pending"):
            taken.held_by = shown
            return taken
        taken.claim_id, taken.certainty, taken.overlaps = claim.id, claim.certainty, shown
        taken.unreached = [self._members.name(host) for host in claim.unreached]
        taken.expires_at = time_at(claim.expires_ms)
        if claim.certainty == "provisional":
            doubt = "An earlier claim has not been logged as over"
            if taken.unreached:
                doubt = f"Not heard from: {', '.join(taken.unreached)}"
            taken.warning = f"{doubt}. Go ahead; you will be told if another session came first."
        return taken

    def offered(self, offer: Handoff) -> Offered:
        claim = self._ledger.claim(offer.claim_id)
        return Offered(
            offer.id,
            offer.claim_id,
            str(claim.subject) if claim else "",
            self._ledger.label(offer.giver),
            self._ledger.label(offer.receiver),
            offer.state,
            offer.note,
            offer.reason,
            related=[str(each.subject) for each in map(self._ledger.claim, offer.related) if each],
        )

    def state(self, claim: Claim) -> ListedState:
        if claim.state != "held":
            return "requested" if claim.state == "void" else claim.state
        if self._ledger.is_held(claim):
            return "orphaned" if claim.grace_ends_ms else "active"
        if claim.id in self._ledger.forced:
            return "forced"
        return "lapsed" if self._ledger.stands(claim) else "removed"
