"""Answers a harness's hooks."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from msgspec import json

from swb.features.claims import Claims
from swb.features.mail import Mail
from swb.features.sessions import Mailbox
from swb.features.sessions.shapes import Peer
from swb.harnesses.adapters import MOMENTS, Adapter, Moment, Payload, adapter_for
from swb.harnesses.codex_threads import CodexThreads
from swb.harnesses.delivery import Delivery, Line, Offer
from swb.harnesses.greeting import Greeting
from swb.harnesses.identity import Identity, stated_agent
from swb.harnesses.waking import NOTICE, Waking
from swb.node.feature import Feature
from swb.node.node import Node
from swb.node.operations import Answer, Request, operation
from swb.protocol.caller import Caller
from swb.protocol.envelope import time_at
from swb.protocol.errors import InvalidArgument
from swb.protocol.text import one_line, suggestion
from swb.repos.checkouts import find_checkout

PROMPTED = "prompted"  # A key for channels, which learn their session from a prompt's hook.
# What marks a prompt as some program's and not a person's. Only a person refills the wake budget.
_NOT_TYPED = ("[swb]", "<task-notification>", "<cross-session-message", "<channel ")


@dataclass
class HookAnswer:
    """What the hook prints, and the token that it sends back once it has."""

    output: str = ""
    receipt: str = ""


class Diagnose(Request):
    caller: Caller


class Diagnosis(Answer):
    session: Peer
    hooked: bool  # Whether any hook of this session has run since agentd started.
    unacked: int
    unshown: int
    started: datetime
    last_hook: dict[str, datetime]  # By harness, since agentd started.


@dataclass
class _Call:
    event: str
    moment: Moment
    payload: Payload
    caller: Caller
    adapter: Adapter
    mailbox: Mailbox
    line: Line
    # A worker lends its identity to the harnesses that it runs, but answers its own mail.
    borrowed: bool


class Harnesses(Feature):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._mail = node.feature(Mail)
        self._sessions = self._mail.sessions
        self._claims, self._greeting = node.feature(Claims), node.feature(Greeting)
        self._identity = node.feature(Identity)
        self._delivery = node.feature(Delivery)
        self._waking = node.feature(Waking)
        self._started_ms = node.world.wall_ms()
        self._last_hook_ms: dict[str, int] = {}

    @operation(mcp=False)
    async def diagnose(self, request: Diagnose) -> Diagnosis:
        """What `swb doctor` needs to know of a shell's session and of hooks. It reads no mail."""
        me, count = await self.identify(request.caller), self._mail.inboxes.count
        return Diagnosis(
            self._sessions.describe(me),
            me.id in self._delivery.lines and self._delivery.lines[me.id].hooked,
            count(me.id),
            count(me.id, unshown=True),
            time_at(self._started_ms),
            {harness: time_at(at_ms) for harness, at_ms in self._last_hook_ms.items()},
        )

    async def identify(self, caller: Caller) -> Mailbox:
        return await self._identity.of_shell(caller)

    async def hook(self, harness: str, event: str, payload: Payload, caller: Caller) -> HookAnswer:
        if (moment := MOMENTS.get(event)) is None:
            raise InvalidArgument(f"No hook event {one_line(event)!r}.{suggestion(event, MOMENTS)}")
        mailbox = await self._session(harness, moment, payload, caller)
        self._last_hook_ms[harness] = self.node.world.wall_ms()
        if mailbox is None:
            return HookAnswer()
        self._sessions.liveness.touch(mailbox)
        line = self._delivery.line(mailbox)
        adapter, borrowed = adapter_for(harness), mailbox.harness != harness
        call = _Call(event, moment, payload, caller, adapter, mailbox, line, borrowed)
        if moment in (Moment.BEFORE_TOOL, Moment.AFTER_TOOL):
            return self._around_tool(call)
        if payload.subagent or call.borrowed:
            return HookAnswer()
        self._waking.route(mailbox, caller)
        line.hooked = True
        match moment:
            case Moment.START | Moment.COMPACTED:
                return self._start(call)
            case Moment.PROMPT:
                return self._prompt(call)
            case Moment.WAIT:
                return await self._wait(call)
            case Moment.END:
                # After /clear the next session takes the mailbox over, with its claims.
                if payload.reason != "clear":
                    await self._sessions.close(mailbox)
                return HookAnswer()
            case _:
                return self._stop(call)

    async def _session(
        self, harness: str, moment: Moment, payload: Payload, caller: Caller
    ) -> Mailbox | None:
        identity = self._identity
        if stated_agent(caller):
            return await identity.stated(caller, register=moment is Moment.START)
        session_id = caller.env.get("SWB_SESSION_ID") or payload.session_id
        if not session_id:  # Junie leaves it out of some events.
            if found := identity.of_process(caller, harness):
                return found
            raise InvalidArgument("The hook's payload has no `session_id`.")
        known = identity.current(harness, session_id)
        if moment is not Moment.START:
            ended = not known and self._mail.directory.by_session(harness, session_id)
            # A late hook revives nothing, but a new prompt shows that the session is running.
            if known or moment is Moment.END or (ended and moment is not Moment.PROMPT):
                if moment is Moment.END and known and not identity.is_own(caller, known):
                    return None
                return known
        mailbox = await identity.session(
            caller,
            harness,
            session_id,
            cwd=payload.folder,
            model=payload.model if isinstance(payload.model, str) else None,
            source=payload.source or "startup",
        )
        if mailbox and moment is not Moment.START:
            self._greeting.greet(mailbox)
        return mailbox

    def _start(self, call: _Call) -> HookAnswer:
        # Compaction may come in the middle of a turn.
        if call.moment is Moment.START and call.payload.source != "compact":
            # Codex starts a session as part of its first turn.
            self._delivery.set_busy(call.line, call.mailbox.harness == "codex")
        self._greeting.greet(call.mailbox)
        return self._show(call)

    def _prompt(self, call: _Call) -> HookAnswer:
        line, prompt = call.line, call.payload.prompt_text
        self.node.wake(PROMPTED)
        self._delivery.saw_in_prompt(line, prompt)
        if not any(mark in prompt for mark in _NOT_TYPED):
            line.wakes = 0
        line.open_subagents, line.obstacle = 0, None
        answer = self._show(call)
        if prompt.startswith(NOTICE) and not (answer.output or line.busy or line.offer):
            return _json({"decision": "block", "reason": "swb: that mail has been read already."})
        self._delivery.set_busy(line, True)
        self._delivery.changed(line)
        return answer

    def _around_tool(self, call: _Call) -> HookAnswer:
        line, payload, before = call.line, call.payload, call.moment is Moment.BEFORE_TOOL
        if payload.tool_name and payload.tool_name == call.adapter.subagent_tool:
            line.open_subagents = max(0, line.open_subagents + (1 if before else -1))
        subagent = payload.subagent or ("subagent" if line.open_subagents else None)
        warning = ""
        if before and (paths := payload.edited_paths):
            advice = self._claims.before_edit(call.mailbox, paths, subagent)
            if advice.block:
                return _json(call.adapter.refusal(call.event, advice.text))
            warning = advice.text
        if subagent or call.borrowed:
            # The mail and the notes are its parent's, or its worker's.
            if warning and call.adapter.can_show(call.moment, payload):
                return _json(call.adapter.context(call.event, warning, payload))
            return HookAnswer()
        if warning:
            line.notes[warning] = warning
        line.hooked = True
        self._delivery.set_busy(line, True)
        return self._show(call)

    def _stop(self, call: _Call) -> HookAnswer:
        line, delivery = call.line, self._delivery
        self._follow_branch(call)
        line.open_subagents = 0
        if (
            call.moment is Moment.STOP
            and call.adapter.continues_at_stop
            and delivery.due(line)
            and (offer := delivery.offer(line))
        ):
            delivery.spend_wake(line)
            return _json({"decision": "block", "reason": offer.text}, offer)
        delivery.set_busy(line, False)
        return HookAnswer()

    async def _wait(self, call: _Call) -> HookAnswer:
        line, payload = call.line, call.payload
        if payload.source == "compact":
            return HookAnswer()
        self._stop(call)
        if payload.stop_hook_active and call.adapter.drops_second_wake:
            self._delivery.obstruct(line, "its harness takes one wake between prompts")
            return HookAnswer()
        line.obstacle = None
        offer = await self._waking.park(line, call.adapter.longest_wait_s)
        return HookAnswer(offer.text, offer.token) if offer else HookAnswer()

    def _show(self, call: _Call) -> HookAnswer:
        if not call.adapter.can_show(call.moment, call.payload):
            return HookAnswer()
        offer = self._delivery.offer(call.line, mail=call.moment in call.adapter.shows_mail_at)
        if offer is None:
            return HookAnswer()
        return _json(call.adapter.context(call.event, offer.text, call.payload), offer)

    def _follow_branch(self, call: _Call) -> None:
        mailbox = call.mailbox
        if not mailbox.cwd:
            return
        if (checkout := find_checkout(mailbox.cwd)) != mailbox.checkout:
            self.node.write_soon(partial(self._sessions.move, mailbox, checkout))


def _json(output: Mapping[str, object], offer: Offer | None = None) -> HookAnswer:
    return HookAnswer(json.encode(output).decode(), offer.token if offer else "")


FEATURES: list[type[Feature]] = [Identity, Delivery, Greeting, Waking, CodexThreads, Harnesses]
