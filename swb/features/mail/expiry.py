"""What becomes of open mail: it passes on when its session ends or moves, or it expires.

Only a mailbox's host can put mail in it. So when a session moves, the old host logs that it has
passed each message on, and the new host then takes it. Later mail it takes at once.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from swb.features.mail.inboxes import InboxEntry, Inboxes, Sent, Step
from swb.features.sessions import Directory, Mailbox
from swb.node import Feature, Node
from swb.protocol.ids import host_of
from swb.protocol.limits import MINUTE_MS

# How long a host that has just woken or been restored gets to collect the receipts that it missed.
PATIENCE_MS = MINUTE_MS
# Messages dealt with in one transaction, so that one session's backlog holds nobody up.
AT_ONCE = 50
SCAN_ROWS = 500
# After a pass over much mail the next one waits, so that scanning stays a small share of the time.
REST_PER_SLICE_MS = 100


class MailExpiry(Feature):
    def setup(self, node: Node) -> None:
        self._directory = node.feature(Directory)
        self._inboxes = node.feature(Inboxes)
        self._directory.on_change.append(self._mailbox_changed)
        self._inboxes.on_added.append(self._added)
        self._inboxes.on_left_behind.append(self._note_left_behind)
        self._rest_until_ms = self._first_pass_ms = 0
        # Called inside the write in which a message expires unshown, with its mailbox.
        self.on_lost: list[Callable[[Sent, str], None]] = []

    def reload(self) -> None:
        self._next_expiry_ms = 0.0
        self._left_behind: list[tuple[str, str, bool]] = []
        # By mailbox: the local id after which there may be mail to pass on.
        self._forwards = {mailbox.id: 0 for mailbox in self._directory.local() if mailbox.ended}

    def _mailbox_changed(self, _before: Mailbox | None, mailbox: Mailbox) -> None:
        if mailbox.ended and mailbox.host == self.node.host:
            self._forwards[mailbox.id] = 0

    def _added(self, mailbox: str, local_id: int, expires_ms: int) -> None:
        self._next_expiry_ms = min(self._next_expiry_ms, expires_ms)
        if (owner := self._directory.mailboxes.get(mailbox)) is None or owner.ended:
            self._forwards[mailbox] = min(self._forwards.get(mailbox, local_id), local_id - 1)

    def _note_left_behind(self, topic: str, mailbox: str, was_shown: bool) -> None:
        self._left_behind.append((topic, mailbox, was_shown))

    # Passing on

    def settle(self) -> None:
        while self._forwards:
            self._pass_on(*self._forwards.popitem())
        left_behind, self._left_behind = self._left_behind, []
        for each in left_behind:
            self._take_after_move(*each)

    def _take_after_move(self, topic: str, mailbox_id: str, was_shown: bool) -> None:
        def now_at(each: str) -> str:
            found = self._directory.mailboxes.get(each)
            return self._directory.after_moves(found).id if found else each

        new, sent = now_at(mailbox_id), self._inboxes.by_topic(topic)
        if host_of(new) != self.node.host or not sent or new in sent.recipients:
            return
        steps = self._inboxes.steps(topic)
        earlier = [step for each, step in steps.items() if now_at(each) == new]
        if new not in steps and max(earlier, default=0) < Step.EXPIRED:
            was_shown = was_shown or Step.SHOWN in earlier
            self._inboxes.advance(topic, new, Step.SHOWN if was_shown else Step.INHERITED)

    def _pass_on(self, mailbox: str, after: int) -> None:
        owner = self._directory.mailboxes.get(mailbox)
        has_moved = bool(owner and self._directory.moved_to(owner))
        entries = self._inboxes.waiting(mailbox, unshown=not has_moved, after=after, limit=AT_ONCE)
        for entry in entries:
            if has_moved:
                self._inboxes.advance(entry.sent.topic, mailbox, Step.PASSED_ON)
            elif (successor := self._successor(mailbox, entry)) not in (None, mailbox):
                self._inboxes.advance(entry.sent.topic, str(successor), Step.INHERITED)
                self._inboxes.advance(entry.sent.topic, mailbox, Step.PASSED_ON)
            elif entry.sent.is_notice and entry.sent.to_name and self._has_ended(mailbox):
                # It stays here too, for a resume or a successor.
                self._inboxes.advance(entry.sent.topic, self._directory.operator.id, Step.INHERITED)
        if len(entries) == AT_ONCE:
            self.node.write_soon(partial(self._pass_on, mailbox, entries[-1].local_id))

    def _has_ended(self, mailbox_id: str) -> bool:
        mailbox = self._directory.mailboxes.get(mailbox_id)
        return mailbox is None or bool(mailbox.ended)

    def _successor(self, mailbox_id: str, entry: InboxEntry) -> str | None:
        """Mail that was sent to a name goes to the session that has that name now."""
        if not entry.sent.to_name:
            return None
        if mailbox := self._directory.mailboxes.get(mailbox_id):
            return mailbox.successor
        # The sender was away for so long that the mailbox has been pruned.
        name = entry.sent.to_name.strip().removeprefix("@").partition("@")[0]
        holder = self._directory.holder_of(name, self.node.host)
        return holder.id if holder and not self._directory.moved_to(holder) else None

    # Expiry

    async def start(self) -> None:
        query = "SELECT 1 FROM local_inbox WHERE expires_ms <= ? AND NOT shown"
        overdue = self.db.execute(query, (self.node.log.calendar_ms(),)).fetchone()
        if overdue and self.node.members.others():
            self._first_pass_ms = PATIENCE_MS

    async def tick(self) -> None:
        log = self.node.log
        # After damage or a restore, acked mail looks unshown until peers send its receipts back.
        if log.missing or self.node.awake_ms() < self._first_pass_ms:
            return
        if log.calendar_ms() >= max(self._next_expiry_ms, self._rest_until_ms):
            self._next_expiry_ms = float("inf")
            self.node.spawn(self._expire())

    async def _expire(self) -> None:
        """One pass over the open mail, which also finds when the next is due.

        An index would spare the pass, and cost every delivery.
        """
        after, next_ms, slices = ("", 0, 0), float("inf"), 0
        try:
            # Mail in a commit that is under way has already been counted, and can't yet be read.
            await self.node.write(lambda: None)
            while rows := self.db.execute(
                "SELECT mailbox, shown, local_id, expires_ms FROM local_inbox "
                "WHERE (mailbox, shown, local_id) > (?, ?, ?) ORDER BY 1, 2, 3 LIMIT ?",
                (*after, SCAN_ROWS),
            ).fetchall():
                after, now_ms, slices = rows[-1][:3], self.node.log.calendar_ms(), slices + 1
                next_ms = min([next_ms, *(row[3] for row in rows if row[3] > now_ms)])
                due = [(row[0], row[2]) for row in rows if row[3] <= now_ms]
                for start in range(0, len(due), AT_ONCE):
                    await self.node.write(partial(self._log_expiry, due[start : start + AT_ONCE]))
                await asyncio.sleep(0)
        except Exception:
            next_ms = 0
            raise
        finally:
            self._next_expiry_ms = min(self._next_expiry_ms, next_ms)
            self._rest_until_ms = self.node.log.calendar_ms() + slices * REST_PER_SLICE_MS

    def _log_expiry(self, due: list[tuple[str, int]]) -> None:
        for mailbox, local_id in due:
            if not (entry := self._inboxes.entry(mailbox, local_id)):
                continue
            if self._inboxes.has_followed(mailbox, self._inboxes.steps(entry.sent.topic)):
                self._inboxes.advance(entry.sent.topic, mailbox, Step.PASSED_ON)
            else:
                self._inboxes.advance(entry.sent.topic, mailbox, Step.EXPIRED)
                for listener in () if entry.shown else self.on_lost:
                    listener(entry.sent, mailbox)
