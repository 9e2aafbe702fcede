"""Every claim and handoff in the mesh, folded from the log. The open ones are also in memory."""

from collections.abc import Callable, Iterable

from msgspec import json
from msgspec.structs import replace

from swb.features.claims import events
from swb.features.claims.index import SubjectIndex
from swb.features.claims.patterns import parse_pattern
from swb.features.claims.subjects import Subject
from swb.features.mail import Mail
from swb.features.sessions import Directory
from swb.node import Feature, Node, Origin, folds, keep_highest
from swb.protocol.errors import InvalidArgument
from swb.protocol.ids import host_of
from swb.protocol.limits import DAY_MS, KEEP_ABANDONED_DAYS, KEEP_FINISHED_DAYS, SECOND_MS
from swb.protocol.text import one_line

# Woken by every commit that changes a claim or a handoff.
CHANGED = "claims"
# How far a reachable host's word outweighs our calendar. Any later, it may have pruned the claim.
_TRUST_HOLDER_MS = (KEEP_ABANDONED_DAYS - 1) * DAY_MS

_decode_claim = json.Decoder(events.Claim).decode
_decode_handoff = json.Decoder(events.Handoff).decode


class Ledger(Feature):
    schema = (
        """CREATE TABLE claims (
            id TEXT PRIMARY KEY, version TEXT NOT NULL, open INTEGER NOT NULL,
            local_changed_ms INTEGER NOT NULL, claim BLOB NOT NULL,
            local_clock_ms INTEGER NOT NULL  -- its author's wall clock less our `calendar_ms`
        ) WITHOUT ROWID""",
        "CREATE INDEX open_claims ON claims (id) WHERE open",
        """CREATE TABLE handoffs (
            claim_id TEXT, id TEXT, version TEXT NOT NULL, open INTEGER NOT NULL,
            local_changed_ms INTEGER NOT NULL, handoff BLOB NOT NULL, PRIMARY KEY (id, claim_id)
        ) WITHOUT ROWID""",
        "CREATE INDEX handoffs_by_claim ON handoffs (claim_id)",
        "CREATE TABLE forced_claims (id TEXT PRIMARY KEY, operator TEXT NOT NULL) WITHOUT ROWID",
    )

    def setup(self, node: Node) -> None:
        self._directory = node.feature(Directory)
        self._mail = node.feature(Mail)
        self.relatives = self._directory.relatives
        # Called from the fold: with a claim's last open version and its new one, and a handoff.
        self.on_claim: list[Callable[[events.Claim | None, events.Claim], None]] = []
        self.on_handoff: list[Callable[[events.Handoff], None]] = []

    def reload(self) -> None:
        self.open: dict[str, events.Claim] = {}
        self._by_holder: dict[str, dict[str, events.Claim]] = {}
        self._index = SubjectIndex(self.relatives)
        self.forced: dict[str, str] = dict(self.db.execute("SELECT * FROM forced_claims"))
        self._clocks_ms: dict[str, int] = {}
        for claim, clock_ms in self.db.execute(
            "SELECT claim, local_clock_ms FROM claims WHERE open"
        ):
            self._remember(_decode_claim(claim), clock_ms)
        offers = self.db.execute("SELECT id, handoff FROM handoffs WHERE open")
        self.offers = {handoff_id: _decode_handoff(handoff) for handoff_id, handoff in offers}
        self._offers_by_claim: dict[tuple[str, str], events.Handoff] | None = None

    # Questions

    def stands(self, claim: events.Claim) -> bool:
        """Whether it is open, and neither a forced release nor its host's removal has ended it."""
        removed = claim.host in self.node.members.removed and claim.host != self.node.host
        return claim.is_open and claim.id not in self.forced and not removed

    def now_for(self, claim: events.Claim) -> int:
        """The time to compare a claim's own times with: when it was written, plus its age.

        Neither this host's wall clock nor a later change of its author's comes into it.
        """
        if (clock_ms := self._clocks_ms.get(claim.id)) is None:
            return self.node.world.wall_ms()
        return clock_ms + self.node.log.calendar_ms()

    def is_held(self, claim: events.Claim) -> bool:
        """Whether it stands, and its time has not run out."""
        until_ms = claim.expires_ms
        if claim.host == self.node.host:
            # Only the holder's host knows whether a crashed holder has resumed in its grace period.
            until_ms = claim.lapses_ms
        elif self._logs_lapses_at_once(claim.host):
            # Its word counts, since our clock may have been set forward while we were off.
            until_ms += _TRUST_HOLDER_MS
        return claim.state == "held" and self.now_for(claim) < until_ms and self.stands(claim)

    def _logs_lapses_at_once(self, host: str) -> bool:
        member = self.node.members.all.get(host)
        return member is not None and member.profile.protocol > 1 and self.node.reaches(host)

    def is_on_offer(self, offer: events.Handoff) -> bool:
        """Whether the giver still holds the claim."""
        claim = self.open.get(offer.claim_id)
        return claim is not None and claim.holder == offer.giver and self.is_held(claim)

    def offer_of(self, claim: events.Claim) -> events.Handoff | None:
        """The open offer in which its holder is giving it away."""
        if self._offers_by_claim is None:
            self._offers_by_claim = {
                (offer.giver, claim_id): offer
                for offer in self.offers.values()
                for claim_id in offer.claim_ids
            }
        return self._offers_by_claim.get((claim.holder, claim.id))

    def awaits_receiver(self, claim: events.Claim) -> bool:
        """Whether it must last with its holder gone, because its receiver may yet accept it."""
        return bool((offer := self.offer_of(claim)) and offer.receiver_decides)

    def leased(self, claim: events.Claim) -> events.Claim:
        """With a lease that starts now."""
        claim = claim.leased_from(now_ms := self.node.world.wall_ms())
        if self.awaits_receiver(claim):
            return replace(claim, expires_ms=now_ms + events.OFFER_LEASE_MS)
        return claim

    def held(self, claims: Iterable[events.Claim]) -> list[events.Claim]:
        return [claim for claim in claims if self.is_held(claim)]

    def of_holder(self, mailbox: str) -> list[events.Claim]:
        return list(self._by_holder.get(mailbox, {}).values())

    def of_this_host(self) -> list[events.Claim]:
        return [claim for claim in self.open.values() if claim.host == self.node.host]

    def held_on(self, mailbox: str, subject: Subject) -> list[events.Claim]:
        """A session's claims on just this subject. A handoff can leave it more than one."""
        near = self.overlapping(subject)
        return self.held(
            c for c in near if c.holder == mailbox and c.subject.is_same(subject, self.relatives)
        )

    def overlapping(self, subject: Subject) -> list[events.Claim]:
        """The standing claims and requests that overlap a subject, the strongest first."""
        return self._standing(self._index.overlapping(subject))

    def covering(self, file: Subject) -> list[events.Claim]:
        return self.held(self._standing(self._index.covering(file)))

    def rivals(self, claim: events.Claim) -> list[events.Claim]:
        """Other sessions' claims and requests that overlap this one."""
        return [other for other in self.overlapping(claim.subject) if other.holder != claim.holder]

    def held_rivals(self, claim: events.Claim) -> list[events.Claim]:
        return self.held(self.rivals(claim))

    def _standing(self, claim_ids: Iterable[str]) -> list[events.Claim]:
        claims = filter(self.stands, (self.open[claim_id] for claim_id in claim_ids))
        return sorted(claims, key=lambda claim: (not claim.exclusive, claim.precedence))

    def claim(self, claim_id: str) -> events.Claim | None:
        row = self.db.execute("SELECT claim FROM claims WHERE id = ?", (claim_id,)).fetchone()
        return _decode_claim(row[0]) if row else None

    def handoff(self, handoff_id: str) -> events.Handoff | None:
        row = self.db.execute("SELECT handoff FROM handoffs WHERE id = ?", (handoff_id,)).fetchone()
        return _decode_handoff(row[0]) if row else None

    def accepted(self, claim: events.Claim) -> list[events.Handoff]:
        """The handoffs that brought it to its holder, newest first."""
        query = "SELECT handoff FROM handoffs WHERE instr(handoff, ?) ORDER BY id DESC"
        rows = self.db.execute(query, (claim.id.encode(),)) if claim.handoffs else ()
        found = (_decode_handoff(handoff) for (handoff,) in rows)
        return [each for each in found if (each.state, each.receiver) == ("accepted", claim.holder)]

    def recent(self) -> tuple[list[events.Claim], list[events.Handoff]]:
        """The claims and handoffs that are open or finished in the last week."""
        week_ms = KEEP_FINISHED_DAYS * DAY_MS
        since = (self.node.log.calendar_ms() - week_ms,)
        rows = self.db.execute(
            "SELECT claim FROM claims WHERE NOT open AND local_changed_ms > ?", since
        )
        finished = [_decode_claim(claim) for (claim,) in rows]
        unfinished = [
            claim
            for claim in self.open.values()
            if self.is_held(claim) or claim.expires_ms > self.now_for(claim) - week_ms
        ]
        rows = self.db.execute(
            "SELECT handoff FROM handoffs WHERE local_changed_ms > ? OR open", since
        )
        return (
            [claim for claim in finished + unfinished if claim.state not in ("requested", "void")],
            [_decode_handoff(handoff) for (handoff,) in rows],
        )

    def label(self, mailbox_id: str) -> str:
        if mailbox := self._directory.mailboxes.get(mailbox_id):
            return self._directory.label(mailbox)
        return f"unknown@{self.node.members.name(host_of(mailbox_id))}"

    def summary(self, claim: events.Claim) -> str:
        """A few words for a notice: who holds what, and why."""
        kind = "an exclusive claim" if claim.exclusive else "a claim"
        note = f" ({one_line(claim.note)})" if claim.note else ""
        return f"{self.label(claim.holder)} has {kind} on {claim.subject}{note}"

    # Inside a write

    def save(self, claim: events.Claim, **changes: object) -> events.Claim:
        claim, before = replace(claim, **changes), self.open.get(claim.id)
        step_ms = self.node.world.wall_ms() - self.now_for(claim)
        if before and before.expires_ms == claim.expires_ms and abs(step_ms) > SECOND_MS:
            # The lease was given by a clock that differs from the one that will date this event.
            grace_ends_ms = claim.grace_ends_ms and claim.grace_ends_ms + step_ms
            claim = replace(
                claim, expires_ms=claim.expires_ms + step_ms, grace_ends_ms=grace_ends_ms
            )
        self.node.emit(events.ClaimChanged(claim))
        return self.open.get(claim.id, claim)

    def tell(self, mailbox_id: str, text: str, *, wakes: bool, passes_on: bool = True) -> None:
        if mailbox := self._directory.mailboxes.get(mailbox_id):
            self._mail.notify(mailbox, text, wakes=wakes, passes_on=passes_on)

    # The fold

    @folds
    def _changed(self, event: events.ClaimChanged, origin: Origin) -> None:
        if event.claim.host == origin.host:
            self._fold_claim(event.claim, origin)

    @folds
    def _handed_over(self, event: events.HandedOver, origin: Origin) -> None:
        claim, handoff = event.claim, event.handoff
        agreed = (claim.id, claim.holder) == (handoff.claim_id, handoff.receiver)
        if agreed and host_of(handoff.giver) == origin.host:
            self._fold_claim(claim, origin)
            self._fold_handoff(handoff, origin)

    @folds
    def _handoff_changed(self, event: events.HandoffChanged, origin: Origin) -> None:
        handoff = event.handoff
        if host_of(handoff.receiver if handoff.is_reply else handoff.giver) == origin.host:
            self._fold_handoff(handoff, origin)

    @folds
    def _offer_changed(self, event: events.OfferChanged, origin: Origin) -> None:
        handoff = event.handoff
        sides = [handoff.giver if handoff.is_open else handoff.receiver]
        if handoff.state == "cancelled":  # As when the receiver's host has been removed.
            sides.append(handoff.giver)
        if origin.host in map(host_of, sides):
            self._fold_handoff(handoff, origin)

    @folds
    def _forced(self, event: events.Forced, origin: Origin) -> None:
        operator = min(event.by, self.forced.get(event.claim_id, event.by))
        self.forced[event.claim_id] = operator
        self.db.execute("REPLACE INTO forced_claims VALUES (?, ?)", (event.claim_id, operator))
        if claim := self.open.get(event.claim_id):
            self._announce(claim, claim)

    def _fold_claim(self, claim: events.Claim, origin: Origin) -> None:
        try:
            for place in claim.subject.places:
                parse_pattern(place.pattern)
        except InvalidArgument:
            return
        if not claim.rank:
            claim = replace(claim, rank=origin.stamp)
        clock_ms = origin.wall_ms - origin.local_written_ms
        if self._keep("claims", claim, origin, claim=json.encode(claim), local_clock_ms=clock_ms):
            before = self._unlist(claim.id)
            if claim.is_open:
                self._remember(claim, clock_ms)
            else:
                self._index.discard(claim.id)
            self._announce(before, claim)

    def _fold_handoff(self, handoff: events.Handoff, origin: Origin) -> None:
        row = {"claim_id": handoff.claim_id, "handoff": json.encode(handoff)}
        if self._keep("handoffs", handoff, origin, **row):
            self.offers.pop(handoff.id, None)
            self._offers_by_claim = None
            if handoff.is_open:
                self.offers[handoff.id] = handoff
            self.node.changed(CHANGED)
            for listener in self.on_handoff:
                listener(handoff)

    def _keep(
        self, table: str, item: events.Claim | events.Handoff, origin: Origin, **row: object
    ) -> bool:
        """The version that is furthest along wins, and among those the latest."""
        row |= {"id": item.id, "open": item.is_open, "local_changed_ms": origin.local_written_ms}
        version = item.progress + origin.stamp
        return keep_highest(self.db, table, by="version", version=version, **row)

    def _announce(self, before: events.Claim | None, claim: events.Claim) -> None:
        self.node.changed(CHANGED)
        for listener in self.on_claim:
            listener(before, claim)

    def _remember(self, claim: events.Claim, clock_ms: int) -> None:
        self._clocks_ms[claim.id] = clock_ms
        self.open[claim.id] = self._by_holder.setdefault(claim.holder, {})[claim.id] = claim
        self._index.add(claim.id, claim.subject)

    def _unlist(self, claim_id: str) -> events.Claim | None:
        if claim := self.open.pop(claim_id, None):
            del self._clocks_ms[claim_id], self._by_holder[claim.holder][claim_id]
            if not self._by_holder[claim.holder]:
                del self._by_holder[claim.holder]
        return claim

    def kept_days(self, topic: str) -> int:
        # A lease lasts 3 days at most, so a claim still open after a month's silence is over too.
        claim = self.open.get(topic.removeprefix("claim:"))
        return KEEP_ABANDONED_DAYS if claim else KEEP_FINISHED_DAYS

    def forget(self, topic: str) -> None:
        claim_id = topic.removeprefix("claim:")
        self.db.execute("DELETE FROM claims WHERE id = ?", (claim_id,))
        self.db.execute("DELETE FROM forced_claims WHERE id = ?", (claim_id,))
        gone = self.db.execute("DELETE FROM handoffs WHERE claim_id = ? RETURNING id", (claim_id,))
        for (handoff_id,) in gone.fetchall():
            self.offers.pop(handoff_id, None)
            self._offers_by_claim = None
        self.forced.pop(claim_id, None)
        self._unlist(claim_id)
        self._index.discard(claim_id)
