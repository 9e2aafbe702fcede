"""The counts and concerns that every view of the dashboard shows."""

from collections import Counter

from swb import __version__
from swb.features.claims import Claim, Ledger
from swb.features.hosts import HOW_TO_ACKNOWLEDGE, HOW_TO_MEND, Storage
from swb.features.mail import Mail
from swb.features.overview.concerns import MAX_PER_KIND, Concern
from swb.features.overview.conversations import Conversations
from swb.features.overview.overlaps import OverlapFinder
from swb.features.overview.plans import Plans
from swb.features.overview.reports import COUNT_UP_TO
from swb.features.sessions import Directory, Liveness, Mailbox
from swb.features.tasks import Board
from swb.node import Answer, Feature, Node, Request, operation
from swb.protocol.envelope import Envelope
from swb.protocol.text import one_line

NAMED_RIVALS = 3
QUOTED_MAIL = 3


class ReadSummary(Request):
    pass


class Overview(Answer):
    host: str
    version: str
    operator: str  # The agent id under which the page acts.
    counts: dict[str, int]
    sessions_by_host: dict[str, int]  # By host id.
    concerns: list[Concern]
    contested: list[str]  # The ids of the claims behind those concerns.
    mesh: str | None  # Its name, on a machine that is in several.


class Summary(Feature):
    def setup(self, node: Node) -> None:
        self._directory = node.feature(Directory)
        self._liveness = node.feature(Liveness)
        self._mail = node.feature(Mail)
        self._ledger = node.feature(Ledger)
        self._finder = OverlapFinder(self._ledger)
        self._operator = node.feature(Conversations).operator

    @operation(
        read_only=True, mcp=False, changed_by=["mail", "mailbox", "claim", "task", "presence"]
    )
    async def overview(self, request: ReadSummary) -> Overview:
        """Count what is going on in the mesh, and list what needs a person."""
        overlaps = await self._finder.overlaps()
        mailboxes, is_gone = self._directory.mailboxes, self._directory.is_gone
        sessions = [m for m in mailboxes.values() if not is_gone(m) and not m.is_operator]
        yours = self._mail.inboxes.waiting(self._operator, waking=True, limit=COUNT_UP_TO)
        counts = {
            "sessions": len(sessions),
            "claims": len(self._ledger.held(self._ledger.open.values())),
            "tasks": len(self.node.feature(Board).open),
            "yours": len(yours),
        }
        concerns = [*self._data(), *self.node.feature(Plans).concerns()]
        concerns += [*map(self._overlap, overlaps), *self._unwakeable(sessions)]
        concerns += [self._for_you(entry.sent.envelope) for entry in yours[:QUOTED_MAIL]]
        contested = [claim.id for overlap in overlaps for claim in overlap]
        by_host = Counter(session.host for session in sessions)
        operator = mailboxes[self._operator].agent_id
        host, mesh = self.node.name, self.node.settings.mesh
        return Overview(host, __version__, operator, counts, by_host, concerns, contested, mesh)

    def _data(self) -> list[Concern]:
        report, host = self.node.feature(Storage).report(), self.node.name
        said = [
            (f"Part of swb failed on {host}", f"{each}. {HOW_TO_MEND}") for each in report.failures
        ]
        if report.loss:
            said.insert(0, (f"Data was lost on {host}", f"{report.loss} {HOW_TO_ACKNOWLEDGE}"))
        return [Concern("data", title, detail, host) for title, detail in said[:MAX_PER_KIND]]

    def _overlap(self, claims: list[Claim]) -> Concern:
        named = [
            f"{self._ledger.label(claim.holder)} holds {claim.subject}"
            + (" exclusively" if claim.exclusive else "")
            for claim in claims[:NAMED_RIVALS]
        ]
        if len(claims) > NAMED_RIVALS:
            named.append(f"and {len(claims) - NAMED_RIVALS} more")
        subject = str(claims[0].subject)
        return Concern("claim", f"{subject} is contested", "; ".join(named), subject)

    def _unwakeable(self, sessions: list[Mailbox]) -> list[Concern]:
        concerns = []
        for session in sessions:
            presence = self._liveness.presence(session)
            if presence and presence.out_of_wakes and self.node.reaches(session.host):
                label = self._directory.label(session)
                detail = f"{one_line(presence.obstacle or '')}. A prompt typed there refills it."
                concerns.append(Concern("wakes", f"Mail no longer wakes {label}", detail, label))
        return concerns[:MAX_PER_KIND]

    def _for_you(self, message: Envelope) -> Concern:
        sender, text = self._mail.label(message.from_), one_line(message.body)
        if message.room:
            return Concern(
                "mention", f"{sender} mentioned you in {message.room}", text, message.room
            )
        return Concern("yours", f"{sender} wrote to you", text, message.thread_id)
