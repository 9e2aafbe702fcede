"""Claims and handoffs as they are logged.

Each event carries the whole claim or handoff, and the fold keeps the version that is furthest
along. So order of arrival doesn't matter, and a host restored from a backup can't undo progress.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from swb.features.claims.subjects import Subject
from swb.log.projection import Event
from swb.log.records import HostId, WallMs
from swb.protocol.ids import Count, Ulid, host_of
from swb.protocol.limits import HOUR_MS

DEFAULT_LEASE_MS = 4 * HOUR_MS
# The lease of a claim that is on offer. It lasts a weekend, as the mail that offers it does.
OFFER_LEASE_MS = 72 * HOUR_MS
MAX_RELATED = 100
# Even at four bytes each, a note fits in the mail that offers it.
MAX_NOTE_CHARS = 3800

Note = Annotated[str, Meta(max_length=MAX_NOTE_CHARS)]
Certainty = Literal["provisional", "confirmed"]
# `void` is a request that never became a claim of its own: it was refused, left undecided by a
# crash, or merged into a claim that its session already held.
State = Literal["requested", "void", "held", "released", "lapsed", "lost", "forced"]
HandoffState = Literal[
    "offered", "accepting", "declining", "withdrawing",
    "accepted", "declined", "withdrawn", "cancelled",
]  # fmt: skip


class Claim(Struct, frozen=True, omit_defaults=True, gc=False):
    id: Ulid
    holder: str  # A mailbox. Only its host changes the claim, or one that it is offered to.
    subject: Subject
    state: State
    lease_ms: WallMs = 0
    expires_ms: WallMs = 0
    note: Note = ""
    rank: str = ""  # The stamp of the event that first logged it. The lowest wins.
    certainty: Certainty | None = None  # None for an ordinary claim.
    unreached: tuple[HostId, ...] = ()
    handoffs: Count = 0
    grace_ends_ms: WallMs | None = None  # Set while its holder is crashed.

    @property
    def host(self) -> str:
        return host_of(self.holder)

    @property
    def exclusive(self) -> bool:
        return self.certainty is not None

    @property
    def lapses_ms(self) -> int:
        return min(self.expires_ms, self.grace_ends_ms or self.expires_ms)

    @property
    def is_open(self) -> bool:
        return self.state in ("requested", "held")

    @property
    def progress(self) -> str:
        """Sorts the versions of one claim by how far along they are."""
        if self.state == "held":
            step = {None: 2, "provisional": 3, "confirmed": 4}[self.certainty]
        else:
            step = {"requested": 0, "void": 1}.get(self.state, 5)
        return f"{self.handoffs:014x}{step}"

    def leased_from(self, now_ms: int) -> "Claim":
        lease_ms = self.lease_ms or DEFAULT_LEASE_MS
        return replace(self, lease_ms=lease_ms, expires_ms=now_ms + lease_ms, grace_ends_ms=None)

    def beats(self, other: "Claim") -> bool:
        """Whether another session's overlapping claim has to give way to this one."""
        return other.exclusive and self.precedence < other.precedence

    @property
    def precedence(self) -> tuple[bool, str]:
        return self.certainty != "confirmed", self.rank


class Handoff(Struct, frozen=True, omit_defaults=True):
    id: Ulid
    claim_id: Ulid
    giver: str
    receiver: str
    state: HandoffState
    note: Note = ""
    reason: Note = ""  # Why it was declined, withdrawn or cancelled.
    receiver_decides: bool = False  # False if either host spoke protocol 1.
    related: Annotated[tuple[Ulid, ...], Meta(max_length=MAX_RELATED)] = ()  # Claims that go too.

    @property
    def claim_ids(self) -> tuple[str, ...]:
        return self.claim_id, *self.related

    @property
    def decider(self) -> str:
        """The host that logs the outcome."""
        return host_of(self.receiver if self.receiver_decides else self.giver)

    @property
    def is_reply(self) -> bool:
        """Whether it is what the other host asks of the one that decides."""
        return self.state in ("accepting", "declining", "withdrawing")

    @property
    def is_open(self) -> bool:
        return self.state == "offered" or self.is_reply

    @property
    def progress(self) -> str:
        return "1" if self.is_reply else {"offered": "0", "accepted": "3"}.get(self.state, "2")


class ClaimChanged(Event, tag="claim.changed"):
    audited = tuple(f"claim.{name}" for name in ("holder", "subject", "state", "certainty"))

    claim: Claim

    @property
    def topic(self) -> str:
        return f"claim:{self.claim.id}"


class HandedOver(ClaimChanged, tag="claim.handed_over"):
    """The giver's host moves the claim, in a handoff of protocol 1."""

    audited = (*ClaimChanged.audited, "handoff.giver", "handoff.receiver", "handoff.state")
    handoff: Handoff


class HandoffChanged(Event, tag="claim.handoff_changed"):
    """A handoff of protocol 1, which the giver's host decides."""

    audited = ("handoff.giver", "handoff.receiver", "handoff.state")
    handoff: Handoff

    @property
    def topic(self) -> str:
        return f"claim:{self.handoff.claim_id}"


class OfferChanged(HandoffChanged, tag="claim.offer_changed"):
    """A handoff that the receiver's host decides.

    That host moves the claims with a `ClaimChanged` each, in the same record. Hosts of protocol 1
    follow those, and skip this kind.
    """


class Forced(Event, tag="claim.forced"):
    """An operator's release. Any host may log one, and it ends the claim whoever holds it."""

    audited = ("by",)
    claim_id: Ulid
    by: Note

    @property
    def topic(self) -> str:
        return f"claim:{self.claim_id}"
