"""Starts a turn in an idle session, by the best route that its harness has."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import psutil

from swb.features.mail.inboxes import InboxEntry
from swb.features.sessions import Mailbox, Sessions
from swb.harnesses import codex
from swb.harnesses.delivery import Delivery, Line, Offer
from swb.harnesses.identity import command_line, harness_pid, has_headless_words, is_contained
from swb.node.feature import Feature
from swb.node.node import Node
from swb.protocol.caller import Caller
from swb.protocol.text import one_line
from swb.thin import knock

NOTICE = "[swb] Mail has come"
# How long a harness gets to start the turn before the roster says that something holds it up.
ANSWER_S = 15
CHANNEL_ANSWER_S = 2
LOOK_AGAIN_S = (0.05, 0.1, 0.2, 0.5, 1.0)
RETRY_S = 2
INTERRUPT_CHECK_S = 5
LEASE_RENEWAL_S = 300

_CHANNEL_FLAGS = {"--channels", "--dangerously-load-development-channels"}


def _is_headless(mailbox: Mailbox, caller: Caller) -> bool:
    if mailbox.harness == "claude" and "CLAUDE_CODE_SESSION_ATTENDED" in caller.env:
        return caller.env["CLAUDE_CODE_SESSION_ATTENDED"] == "0"
    return mailbox.process is not None and has_headless_words(mailbox.harness, mailbox.pid)


def channel_event(entry: InboxEntry, text: str) -> dict[str, Any]:
    message = entry.sent.envelope
    meta = {"from": message.from_, "ticket": message.ticket, "msg_id": message.msg_id}
    meta |= {"thread_id": message.thread_id, "authority": message.authority}
    return {"method": "notifications/claude/channel", "params": {"content": text, "meta": meta}}


@dataclass
class Route:
    wake: Callable[[Line], Awaitable[None]]
    # Asks the harness itself, for when no hook has said that the turn is over.
    is_idle: Callable[[Line], Awaitable[bool]]
    interrupts_go_unreported: bool = False


class Waking(Feature):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._delivery = node.feature(Delivery)
        self._liveness = node.feature(Sessions).liveness
        self._routed: dict[str, Line] = {}

    def is_routed(self, line: Line) -> bool:
        return self._routed.get(line.id) is line

    def route(self, mailbox: Mailbox, caller: Caller) -> None:
        """Learn how to wake a session from what its hook or its channel knows."""
        line = self._delivery.line(mailbox)
        choose = {"claude": self._claude, "codex": self._codex}.get(mailbox.harness)
        if not line.headless and not (line.hooked and line.has_route):
            line.headless = _is_headless(mailbox, caller)
        if self.is_routed(line) or choose is None or line.headless:
            return
        if route := choose(mailbox, caller):
            self._routed[line.id], line.has_route = line, True
            self._delivery.changed(line)
            self.node.spawn(self._serve(line, route))

    async def _serve(self, line: Line, route: Route) -> None:
        delivery, looks = self._delivery, 0
        try:
            while delivery.is_open(line):
                await self._wait_for_mail(line, route)
                await delivery.gather(line)
                try:
                    if delivery.due(line) and await route.is_idle(line) and self._may_wake(line):
                        await route.wake(line)
                        looks = 0
                        continue
                    pause_s = LOOK_AGAIN_S[min(looks, len(LOOK_AGAIN_S) - 1)]
                except (OSError, codex.CodexUnavailable) as error:
                    self._delivery.obstruct(
                        line, f"the last wake failed: {one_line(str(error), 100)}"
                    )
                    pause_s = RETRY_S
                looks = 0 if await self._next_turn(line, pause_s) else looks + 1
        finally:
            if self.is_routed(line):
                del self._routed[line.id]

    async def _wait_for_mail(self, line: Line, route: Route) -> None:
        delivery = self._delivery
        timeout_s = INTERRUPT_CHECK_S if route.interrupts_go_unreported else None
        while not await delivery.wait(
            line, lambda: delivery.due(line) or not delivery.is_open(line), timeout_s
        ):
            if line.busy and await route.is_idle(line):
                delivery.set_busy(line, False)

    def _may_wake(self, line: Line) -> bool:
        if not self._delivery.due(line):
            return False
        mailbox = self._delivery.mailbox(line)
        return not (mailbox.ended or self._liveness.has_died(mailbox))

    async def _next_turn(self, line: Line, timeout_s: float | None) -> bool:
        turns = line.turns
        return await self._delivery.wait(
            line, lambda: line.turns != turns or not self._delivery.is_open(line), timeout_s
        )

    # Claude Code

    def _claude(self, mailbox: Mailbox, caller: Caller) -> Route | None:
        inbox = caller.env.get("CLAUDE_CODE_MESSAGING_SOCKET")
        if is_contained(caller):
            wake = partial(self._knock, partial(self._order, "claude"))
            return Route(wake, _hooks_say_idle) if inbox else None
        status = partial(claude_says, caller, "status")
        words = [word.partition("=")[0] for word in command_line(mailbox.pid)]
        channel_loaded = bool(_CHANNEL_FLAGS.intersection(words))

        async def is_idle(line: Line) -> bool:
            if line.busy is False:
                return True
            # A hook may be a moment ahead of the file, so believe the file only if it persists.
            otherwise = "busy" if line.busy else "idle"
            if (status() or otherwise) != "idle" or await self._next_turn(line, 0.3):
                return False
            return (status() or otherwise) == "idle"

        async def wake_claude(line: Line) -> None:
            nonlocal channel_loaded
            if channel_loaded:
                # The flag only asks. Without a login, Claude Code drops the events in silence.
                channel_loaded = await self._push(line, status) or not inbox
            elif inbox:
                await self._knock(partial(self._off_loop, partial(knock.claude, inbox)), line)

        return Route(wake_claude, is_idle, True) if inbox or channel_loaded else None

    async def _push(self, line: Line, status: Callable[[], str | None]) -> bool:
        """One channel event starts the turn, and its hooks bring the rest of a burst."""
        self._delivery.set_busy(line, False)
        offer = self._delivery.offer(line, at_most=1)
        assert offer
        line.orders.append(channel_event(offer.entries[0], offer.text))
        self._delivery.spend_wake(line)
        if await self._next_turn(line, CHANNEL_ANSWER_S):
            return True
        if status() == "busy":
            self._delivery.confirm(offer.token)
            return True
        self._delivery.withdraw(line, offer)
        return False

    # Knocking: a notice starts the turn, and the prompt's hook shows the mail.

    async def _knock(self, post: Callable[[Line, str], Awaitable[None]], line: Line) -> None:
        self._delivery.set_busy(line, False)
        turns, entry = line.turns, self._delivery.due(line)[:1]
        # The id makes each notice new: Claude Code drops a repeat.
        notice = f"{NOTICE} ({self.node.world.ulid()[-8:]}). If it isn't shown, call swb `inbox`."
        await post(line, notice)
        self._delivery.spend_wake(line)

        def answered() -> bool:
            return line.turns != turns or self._delivery.due(line)[:1] != entry

        if not await self._delivery.wait(line, answered, ANSWER_S):
            # It may sit behind a dialog. Another notice would only add to the pile.
            self._delivery.obstruct(line, "its harness is holding a wake for its user to approve")
            await self._delivery.wait(line, answered)
            self._delivery.obstruct(line, None)

    async def _off_loop(self, post: Callable[[str], None], _line: Line, notice: str) -> None:
        await asyncio.to_thread(post, notice)

    async def _order(self, harness: str, line: Line, notice: str) -> None:
        """A container's sockets are out of our reach, so its channel knocks."""
        thread = self._delivery.mailbox(line).session_id
        line.orders.append({"knock": harness, "thread": thread, "notice": notice})

    # Codex

    def _codex(self, mailbox: Mailbox, caller: Caller) -> Route | None:
        if is_contained(caller):
            return Route(partial(self._knock, partial(self._order, "codex")), _hooks_say_idle)
        home, parent = codex.home(caller.env), harness_pid(caller, "codex")
        if "app-server" in command_line(parent):
            return Route(partial(self._start_turn, home), partial(self._thread_is_idle, home))
        with suppress(psutil.Error):
            if mailbox.process and (process := psutil.Process(parent)).name().startswith("codex"):
                queue = partial(knock.codex, process.exe(), home, mailbox.session_id)
                return Route(partial(self._knock, partial(self._off_loop, queue)), _hooks_say_idle)
        return None

    async def _thread_is_idle(self, home: str, line: Line) -> bool:
        if line.obstacle == codex.LEFT:
            return False
        async with codex.app_server(home) as server:
            status = (await server.thread(self._delivery.mailbox(line).session_id)).status.type
        if status == "notLoaded":
            self._delivery.obstruct(line, "Codex has closed its thread")
        # A running turn takes the text after its current tool, for a session without hooks.
        return status in ("idle", "systemError") or (status == "active" and not line.hooked)

    async def _start_turn(self, home: str, line: Line) -> None:
        async with codex.app_server(home) as server:
            if self._may_wake(line) and (offer := self._delivery.offer(line)):
                self._delivery.spend_wake(line)
                await server.start_turn(self._delivery.mailbox(line).session_id, offer.text)
                self._delivery.confirm(offer.token)
                if line.hooked:
                    self._delivery.set_busy(line, True)

    # Hooks and plugins that wait

    async def park(self, line: Line, timeout_s: float) -> Offer | None:
        """Hold a hook until there is mail to wake its session with, or a turn starts anyway."""
        delivery = self._delivery
        line.turns += 1  # Releases the hook that was parked before.
        line.has_route, turns = True, line.turns
        delivery.changed(line)

        def released() -> bool:
            return line.turns != turns or not delivery.is_open(line)

        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while not released():
                        self._liveness.touch(delivery.mailbox(line))
                        await delivery.wait(
                            line, lambda: released() or delivery.due(line), LEASE_RENEWAL_S
                        )
                        await delivery.gather(line)
                        if not released() and self._may_wake(line):
                            delivery.spend_wake(line)
                            delivery.set_busy(line, True)
                            return delivery.offer(line)
            return None
        finally:
            if not released():
                self._delivery.obstruct(line, "its hook has stopped waiting")


def claude_says(caller: Caller, field: str) -> str | None:
    """From the file in which each Claude Code notes its session id and whether it is idle."""
    folder = Path(caller.env.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
    path = folder / f"sessions/{harness_pid(caller, 'claude')}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(msgspec.json.decode(path.read_bytes())[field])
    return None


async def _hooks_say_idle(line: Line) -> bool:
    return not line.busy
