"""What only each host knows: its own links, and how much mail waits in its inboxes.

Hosts are asked when someone looks, so a mesh with no page open spends nothing on this.
"""

import asyncio
from collections import Counter

from msgspec import Struct, field

from swb.features.hosts import Hosts
from swb.features.hosts.shapes import HostRow, ListHosts
from swb.features.mail import Inboxes, Mail
from swb.features.overview.concerns import MAX_PER_KIND, Concern
from swb.features.overview.conversations import MAIL_CHANGES
from swb.features.sessions import NOTICES, Directory
from swb.node import Answer, Feature, Node, Request, operation
from swb.node.requests import PeerReply, PeerRequest, RequestId, on_request
from swb.protocol.text import counted

# A host that takes longer is shown with its previous report. A late reply is kept for next time.
PAGE_WAIT_S, REPLY_S = 0.5, 5
COUNT_UP_TO = 100


class Report(PeerReply, tag="overview.report", kw_only=True):
    since = 1
    links: dict[str, float | None]  # The round trip in ms, by the neighbour's id.
    unread: dict[str, int]  # By mailbox.
    # For each ended session with unread mail: how many messages, and the thread of the oldest.
    stranded: dict[str, tuple[int, str]]
    id: RequestId = field(name="round", default="")


class AskReport(PeerRequest[Report], tag="overview.asked"):
    since = 1
    id: RequestId = field(name="round", default="")


class ReadMesh(Request):
    pass


class Link(Struct):
    ends: tuple[str, str]  # Host ids.
    round_trip_ms: float | None


class MeshState(Answer):
    hosts: list[HostRow]
    links: list[Link]
    unread: dict[str, int]  # By agent id, counted up to 100.
    concerns: list[Concern]


class Reports(Feature):
    def setup(self, node: Node) -> None:
        self._directory = node.feature(Directory)
        self._inboxes = node.feature(Inboxes)
        self._history = node.feature(Mail).history
        self._reports: dict[str, Report] = {}

    @operation(read_only=True, mcp=False, changed_by=[*MAIL_CHANGES, "host", "power", "presence"])
    async def overview_mesh(self, request: ReadMesh) -> MeshState:
        """Ask every host for its links and its sessions' unread mail."""
        await asyncio.gather(*(self._ask(member.id) for member in self.node.members.others()))
        self._reports[self.node.host] = await self._report(AskReport(), self.node.host)
        hosts = (await self.node.feature(Hosts).hosts(ListHosts())).hosts
        reports = {host.id: self._reports[host.id] for host in hosts if host.id in self._reports}
        mailboxes = self._directory.mailboxes
        unread = {
            mailboxes[mailbox].agent_id: count
            for host, report in reports.items()
            for mailbox, count in report.unread.items()
            if mailbox in mailboxes and mailboxes[mailbox].host == host
        }
        concerns = self._stranded(reports) + await self._of_hosts(hosts)
        return MeshState(hosts, self._links(reports), unread, concerns)

    async def _ask(self, host: str) -> None:
        async def ask() -> None:
            if report := await self.node.requests.ask(host, AskReport(), REPLY_S):
                self._reports[host] = report

        await asyncio.wait([self.node.spawn(ask())], timeout=PAGE_WAIT_S)

    @on_request
    async def _report(self, request: AskReport, host: str) -> Report:
        links = {peer: link.round_trip_ms for peer, link in self.node.links.items()}
        local = self._directory.local()
        unread = self._inboxes.count_unshown([mailbox.id for mailbox in local], COUNT_UP_TO)
        report = Report(links=links, unread=unread, stranded={})
        for mailbox in local:
            if mailbox.ended and mailbox.id in report.unread:
                self._add_stranded(report, mailbox.id)
            if len(report.stranded) == MAX_PER_KIND:
                break
        return report

    def _add_stranded(self, report: Report, mailbox: str) -> None:
        """Nobody waits for an answer to a notice or a room's post, so those don't count."""
        entries = self._inboxes.waiting(mailbox, unshown=True, limit=COUNT_UP_TO)
        messages = [entry.sent.envelope for entry in entries]
        if direct := [m for m in messages if not (m.room or m.from_.startswith(f"{NOTICES}:"))]:
            report.stranded[mailbox] = (len(direct), direct[0].thread_id)

    def _links(self, reports: dict[str, Report]) -> list[Link]:
        links: dict[frozenset[str], Link] = {}
        for host, report in reports.items():
            for peer, round_trip_ms in report.links.items():
                if self.node.reaches(host) and self.node.reaches(peer):
                    links.setdefault(frozenset((host, peer)), Link((host, peer), round_trip_ms))
        return list(links.values())

    def _stranded(self, reports: dict[str, Report]) -> list[Concern]:
        concerns = []
        for report in reports.values():
            for mailbox_id, (count, thread_id) in report.stranded.items():
                if (mailbox := self._directory.mailboxes.get(mailbox_id)) and mailbox.ended:
                    mail = counted(count, "message", cap=COUNT_UP_TO)
                    title = f"{self._directory.label(mailbox)} ended with {mail} unread"
                    detail = "Resume that session, or tell someone else. Unread mail expires."
                    concerns.append(Concern("stranded", title, detail, thread_id))
        return concerns

    async def _of_hosts(self, hosts: list[HostRow]) -> list[Concern]:
        """A sleeping laptop is no concern, until mail waits for it."""
        away = [host.id for host in hosts if not host.connected]
        waiting = await self._recent_mail_waiting_for(away) if away else Counter()
        concerns = []
        for host in hosts:
            if waiting[host.id]:
                mail = counted(waiting[host.id], "recent message")
                title = f"{host.name} can't be reached, with {mail} to collect"
                detail = host.problem or "Its mail goes out when it is back."
                concerns.append(Concern("host", title, detail, host.name))
            elif host.problem and (host.id == self.node.host or host.id in self.node.links):
                title = f"{host.name} has a problem"
                concerns.append(Concern("host", title, host.problem, host.name))
        return concerns

    async def _recent_mail_waiting_for(self, hosts: list[str]) -> Counter[str]:
        waiting: Counter[str] = Counter()
        async for rows, _ in self._history.walk_back(None, None):
            for local_id, _ in rows:
                sent = self._inboxes.read(local_id)
                theirs = [h for h in hosts if any(m.startswith(h) for m in sent.recipients)]
                if theirs and self._inboxes.state(sent) == "stored":
                    waiting.update(theirs)
            if rows:
                break
        return waiting
