"""A conversation that is open in several processes has one mailbox, which ends with the last.

The mailbox is bound to the process in which its person last typed. The others get no mail.
"""

import asyncio

from msgspec import Struct

from swb import harnesses
from swb.features.sessions import Mailbox, Pause, Sessions
from swb.features.sessions.shapes import Register
from swb.harnesses.shared.delivery import Delivery
from swb.harnesses.shared.identity import Identity, is_contained, stated_agent
from swb.node import Feature, Node
from swb.protocol.caller import Caller
from swb.system import processes

_STORED_AS = "terminals"


class Terminal(Struct):
    """A process that has a conversation open, and not its mailbox."""

    session_id: str
    process: processes.Started
    proc_start: str | None
    pause: Pause | None
    headless: bool = False


class Terminals(Feature):
    def setup(self, node: Node) -> None:
        self._sessions = node.feature(Sessions)
        self._identity, self._delivery = node.feature(Identity), node.feature(Delivery)
        self._others: dict[str, dict[int, Terminal]] = {}  # By mailbox and pid, the latest last.
        self._sessions.liveness.on_death.append(self._died)

    async def start(self) -> None:
        self._others = self.node.log.local(_STORED_AS, dict[str, dict[int, Terminal]]) or {}

    def is_other(self, caller: Caller, mailbox: Mailbox) -> bool:
        """Whether a caller's harness is a process other than the one that has the mailbox."""
        pid = harnesses.named(mailbox.harness).pid(caller)
        if pid == mailbox.pid or not mailbox.process or stated_agent(caller):
            return False
        if pid in self._others.get(mailbox.id, ()):
            return True
        is_own = self._identity.is_own(caller, mailbox)
        return not (is_own or is_contained(caller) or processes.started(pid) is None)

    def opened(self, caller: Caller, mailbox: Mailbox) -> bool:
        """Note a process that starts a conversation. True if another still has it open."""
        harness = harnesses.named(mailbox.harness)
        pid = harness.pid(caller)
        if not mailbox.process or pid == mailbox.pid or is_contained(caller):
            return False
        if not (started := processes.started(pid)) or self._sessions.liveness.has_died(mailbox):
            return False
        headless = harness.is_one_off(caller, pid)
        if self._identity.is_own(caller, mailbox) and not headless:  # It is the shared server.
            return False
        stamp = caller.env.get("SWB_PROC_START")
        self._set(mailbox, pid, Terminal(mailbox.session_id, started, stamp, "new", headless))
        return True

    def interrupted(self, caller: Caller, mailbox: Mailbox) -> None:
        pid = harnesses.named(mailbox.harness).pid(caller)
        if terminal := self._others.get(mailbox.id, {}).get(pid):
            terminal.pause = "stopped"
            self._set(mailbox, pid, terminal)

    def closed(self, caller: Caller, mailbox: Mailbox) -> None:
        self._set(mailbox, harnesses.named(mailbox.harness).pid(caller), None)

    async def typed_in(self, caller: Caller, mailbox: Mailbox) -> Mailbox:
        """Bind a mailbox to the caller's process, unless a script runs that."""
        harness = harnesses.named(mailbox.harness)
        if harness.is_one_off(caller, pid := harness.pid(caller)):
            return mailbox
        if mailbox.process:
            session = self._delivery.to(mailbox)
            pause = None if session.pause == "approval" else session.pause
            stamp, headless = mailbox.proc_start, session.headless
            left = Terminal(mailbox.session_id, mailbox.process, stamp, pause, headless)
            self._set(mailbox, mailbox.pid, left)
        return await self._bind(mailbox, pid, caller.env.get("SWB_PROC_START"))

    async def wait_for_mailbox(
        self, caller: Caller, mailbox: Mailbox, timeout_s: float | None
    ) -> bool:
        """Hold another terminal's waiting hook. True if the mailbox has come to that terminal."""
        harness = harnesses.named(mailbox.harness)
        pid = harness.pid(caller)
        if harness.is_headless(caller, pid):
            return False

        def current() -> Mailbox | None:
            return self._identity.current(mailbox.harness, mailbox.session_id)

        def has_come() -> bool:
            return (found := current()) is not None and found.pid == pid

        await self.node.wait_for(["sessions"], lambda: has_come() or not current(), timeout_s)
        return has_come()

    async def hand_over(self, mailbox: Mailbox) -> bool:
        """Its process is leaving the conversation. True if another has it open, and takes over."""
        session = self._delivery.sessions.get(mailbox.id)
        stopped = session and session.pause == "stopped"
        for pid, terminal in reversed(self._others.get(mailbox.id, {}).items()):
            is_open = terminal.session_id == mailbox.session_id and not terminal.headless
            if is_open and processes.is_running(pid, terminal.process):
                moved = await self._bind(mailbox, pid, terminal.proc_start)
                self._delivery.to(moved).set_pause("stopped" if stopped else terminal.pause)
                return True
        return False

    async def _died(self, mailbox: Mailbox) -> bool:
        harness, session = harnesses.named(mailbox.harness), self._delivery.sessions.get(mailbox.id)
        if session and harness.hooks_run_in_a_server:
            for pid in await asyncio.to_thread(harness.other_terminals, mailbox):
                if (started := processes.started(pid)) and not self._identity.with_pid(pid):
                    was_typed_in = started[0] * 1000 < session.person_ms
                    pause = session.pause if was_typed_in else "new"
                    self._set(mailbox, pid, Terminal(mailbox.session_id, started, None, pause))
        is_current = self._sessions.directory.mailboxes.get(mailbox.id) == mailbox
        return not is_current or await self.hand_over(mailbox)

    async def _bind(self, mailbox: Mailbox, pid: int, stamp: str | None) -> Mailbox:
        self._set(mailbox, pid, None)
        request = Register(mailbox.harness, mailbox.session_id, pid, proc_start=stamp)
        return self._sessions.directory.own((await self._sessions.bind(request)).agent_id)

    def _set(self, mailbox: Mailbox, pid: int, terminal: Terminal | None) -> None:
        if not (self._others.get(mailbox.id, {}).pop(pid, None) or terminal):
            return
        if terminal:
            self._others.setdefault(mailbox.id, {})[pid] = terminal
        running = {
            mailbox_id: {p: t for p, t in terminals.items() if processes.is_running(p, t.process)}
            for mailbox_id, terminals in self._others.items()
        }
        self._others = {mailbox_id: each for mailbox_id, each in running.items() if each}
        self.node.write_soon(lambda: self.node.log.set_local(_STORED_AS, self._others or None))
