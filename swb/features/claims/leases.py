"""Ends the claims of this host's sessions when their time is up or their holder has gone."""

import math
from itertools import islice

from msgspec.structs import replace

from swb.features.claims.events import Claim, Handoff
from swb.features.claims.ledger import Ledger
from swb.features.sessions import Directory, Mailbox
from swb.node import Feature, Node
from swb.protocol.ids import host_of
from swb.protocol.limits import MINUTE_MS

GRACE_MS = 15 * MINUTE_MS
# A session may hold thousands of claims. A write changes this many, so that hooks needn't wait.
CLAIMS_PER_WRITE = 100


class Leases(Feature):
    def setup(self, node: Node) -> None:
        self._ledger = node.feature(Ledger)
        self._directory = node.feature(Directory)
        self._ledger.on_claim.append(self._claim_changed)
        self._ledger.on_handoff.append(self._offer_changed)
        self._directory.on_change.append(self._mailbox_changed)

    def reload(self) -> None:
        self._due: dict[str, None] = {}
        self._next_lapse_ms: float = 0
        self._settled_in: object = None  # The transaction that last used up CLAIMS_PER_WRITE.

    def _claim_changed(self, _before: Claim | None, claim: Claim) -> None:
        if claim.host == self.node.host and claim.state == "held":
            self._due[claim.id] = None
            self._next_lapse_ms = min(self._next_lapse_ms, self._lapses_ms(claim))

    def _offer_changed(self, offer: Handoff) -> None:
        if host_of(offer.giver) == self.node.host:
            self._due |= dict.fromkeys(offer.claim_ids)

    def _lapses_ms(self, claim: Claim) -> int:
        return self.node.log.calendar_ms() + claim.lapses_ms - self._ledger.now_for(claim)

    def _mailbox_changed(self, before: Mailbox | None, mailbox: Mailbox) -> None:
        if mailbox.host == self.node.host and (before is None or before.ended != mailbox.ended):
            self._due |= dict.fromkeys(claim.id for claim in self._ledger.of_holder(mailbox.id))

    async def tick(self) -> None:
        self._find_lapsed()
        if self._due:
            self.node.write_soon(self.settle)

    def _find_lapsed(self) -> None:
        if self.node.log.calendar_ms() >= self._next_lapse_ms:
            own = [claim for claim in self._ledger.of_this_host() if claim.state == "held"]
            self._due |= {claim.id: None for claim in own if self._next_version(claim)}
            self._next_lapse_ms = min(map(self._lapses_ms, own), default=math.inf)

    def settle(self) -> None:
        # Other hosts take our word for a lapse, and may hear from us before our first tick.
        self._find_lapsed()
        if not self._due or self._settled_in is self.node.log.changes:
            return
        for claim_id in list(islice(self._due, CLAIMS_PER_WRITE)):
            if claim := self._ledger.open.get(claim_id):
                self.bring_up_to_date(claim)
            del self._due[claim_id]
        if self._due:
            self._settled_in = self.node.log.changes
            self.node.spawn(self._settle_rest())

    async def _settle_rest(self) -> None:
        await self.node.write(self.settle)

    def bring_up_to_date(self, claim: Claim) -> None:
        """Inside a write: log what has happened to one of this host's claims."""
        if claim.host != self.node.host or not (changed := self._next_version(claim)):
            return
        self._ledger.save(changed)
        if changed.state == "forced":
            operator = self._ledger.forced[claim.id]
            text = f"{operator} forced the release of your claim on {claim.subject}."
            self._ledger.tell(claim.holder, text, wakes=True)
        elif changed.state == "lapsed":
            text = f"Your claim on {claim.subject} lapsed. Claim it again if you still need it."
            self._ledger.tell(claim.holder, text, wakes=False)

    def _next_version(self, claim: Claim) -> Claim | None:
        if claim.state != "held":
            return None
        now_ms = self._ledger.now_for(claim)
        holder = self._directory.mailboxes.get(claim.holder)
        if holder is None and self.node.log.missing:
            return None  # Its record may be among those that peers have yet to send back.
        ended = holder.ended if holder else "crashed"
        if claim.id in self._ledger.forced:
            return replace(claim, state="forced")
        is_offered = self._ledger.awaits_receiver(claim)
        if ended == "ended" and not is_offered:
            return replace(claim, state="released")
        if now_ms >= claim.lapses_ms:
            return replace(claim, state="lapsed")
        if not is_offered and claim.expires_ms > now_ms + claim.lease_ms + MINUTE_MS:
            return self._ledger.leased(claim)  # It has the long lease of an offer that is off.
        if bool(ended) != bool(claim.grace_ends_ms):
            grace_ends_ms = claim.expires_ms if is_offered else now_ms + GRACE_MS
            return replace(claim, grace_ends_ms=grace_ends_ms if ended else None)
        return None
