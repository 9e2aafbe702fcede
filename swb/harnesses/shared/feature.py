"""Answers a harness's hooks."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache

from msgspec import field, json

from swb import harnesses
from swb.features.claims import Editor, Edits
from swb.features.mail import Mail
from swb.features.sessions import Mailbox
from swb.features.sessions.shapes import Peer
from swb.features.teams import Teams
from swb.harnesses.shared.delivery import Delivery, Offer, SessionDelivery
from swb.harnesses.shared.greeting import Greeting
from swb.harnesses.shared.harness import Harness
from swb.harnesses.shared.identity import Identity, stated_agent
from swb.harnesses.shared.payload import MOMENTS, Moment, Payload
from swb.harnesses.shared.waking import NOTICE, Waking
from swb.node import Answer, Feature, Node, Request, operation
from swb.protocol.caller import Caller
from swb.protocol.envelope import time_at
from swb.protocol.errors import InvalidArgument
from swb.protocol.text import one_line, suggestion

PROMPTED = "prompted"  # Channels wait on this key, since a prompt may name their session.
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
    by_plugin: list[str] = field(default_factory=list)  # Those whose last hook was a plugin's.


@dataclass
class _HookCall:
    event: str
    moment: Moment
    payload: Payload
    harness: Harness
    session: SessionDelivery
    # A worker lends its identity to the harnesses that it runs, but answers its own mail.
    borrowed: bool

    @property
    def editor(self) -> Editor:
        return Editor(self.session.id, self.payload.session_id, self.payload.subagent)


class Harnesses(Feature):
    def setup(self, node: Node) -> None:
        self._mail = node.feature(Mail)
        self._sessions = self._mail.sessions
        self._edits, self._greeting = node.feature(Edits), node.feature(Greeting)
        self._identity = node.feature(Identity)
        self._delivery = node.feature(Delivery)
        self._waking = node.feature(Waking)
        self._started_ms = node.world.wall_ms()
        self._last_hook_ms: dict[str, int] = {}
        self._by_plugin: dict[str, bool] = {}
        node.feature(Teams).harnesses += harnesses.headless_names()

    @operation(mcp=False)
    async def diagnose(self, request: Diagnose) -> Diagnosis:
        """What `swb doctor` needs to know of a shell's session and of hooks. It reads no mail."""
        me, count = await self._identity.of_shell(request.caller), self._mail.inboxes.count
        return Diagnosis(
            self._sessions.describe(me),
            me.id in self._delivery.sessions and self._delivery.sessions[me.id].hooked,
            count(me.id),
            count(me.id, unshown=True),
            time_at(self._started_ms),
            {harness: time_at(at_ms) for harness, at_ms in self._last_hook_ms.items()},
            [harness for harness, by_plugin in self._by_plugin.items() if by_plugin],
        )

    async def hook(self, harness: str, event: str, payload: Payload, caller: Caller) -> HookAnswer:
        kind, events = harnesses.named(harness), every_event()
        if (moment := kind.events.get(event) or events.get(event)) is None:
            raise InvalidArgument(f"No hook event {one_line(event)!r}.{suggestion(event, events)}")
        mailbox = await self._mailbox(harness, moment, payload, caller)
        self._last_hook_ms[harness] = self.node.world.wall_ms()
        self._by_plugin[harness] = kind.plugin_variable in caller.env
        if mailbox is None:
            return HookAnswer()
        self._sessions.liveness.touch(mailbox)
        session = self._delivery.to(mailbox)
        call = _HookCall(event, moment, payload, kind, session, borrowed=mailbox.harness != harness)
        if not (payload.subagent or call.borrowed or moment is Moment.END):
            self._sessions.follow(mailbox, payload.folder, payload.model_name)
        await self._follow_edits(call)
        if moment in (Moment.BEFORE_TOOL, Moment.AFTER_TOOL):
            return await self._around_tool(call)
        if payload.subagent or call.borrowed:
            return HookAnswer()
        self._waking.find_route(session, caller)
        session.hooked = True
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

    async def _mailbox(
        self, harness: str, moment: Moment, payload: Payload, caller: Caller
    ) -> Mailbox | None:
        identity = self._identity
        if stated_agent(caller):
            return await identity.stated(caller, register=moment is Moment.START)
        session_id = caller.env.get("SWB_SESSION_ID") or payload.session_id
        if not session_id:  # A harness may leave it out of some events.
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
            model=payload.model_name,
            source=payload.source or "startup",
        )
        if mailbox and moment is not Moment.START:
            self._greeting.greet(mailbox)
        return mailbox

    async def _follow_edits(self, call: _HookCall) -> None:
        # A refusal may end the turn with no hook. What has changed by the next prompt is then
        # more likely its user's own work.
        if call.moment not in (Moment.PROMPT, Moment.START):
            await self._edits.report(call.editor)
        amid_tools = call.moment in (Moment.BEFORE_TOOL, Moment.AFTER_TOOL)
        if not amid_tools or call.event == call.harness.after_all_tools:
            self._edits.forget_intended(call.editor)

    def _start(self, call: _HookCall) -> HookAnswer:
        # Compaction may come in the middle of a turn.
        if call.moment is Moment.START and call.payload.source != "compact":
            call.session.set_busy(call.harness.starts_in_first_turn)
        self._greeting.greet(call.session.mailbox)
        return self._show(call)

    def _prompt(self, call: _HookCall) -> HookAnswer:
        session, prompt = call.session, call.payload.prompt_text
        self.node.wake(PROMPTED)
        session.saw_in_prompt(prompt)
        if not any(mark in prompt for mark in _NOT_TYPED):
            session.wakes = 0
        session.open_subagents, session.obstacle = 0, None
        answer = self._show(call)
        if prompt.startswith(NOTICE) and not (answer.output or session.busy or session.open_offer):
            return _json({"decision": "block", "reason": "swb: that mail has been read already."})
        session.set_busy(True)
        session.changed()
        return answer

    async def _around_tool(self, call: _HookCall) -> HookAnswer:
        session, payload, before = call.session, call.payload, call.moment is Moment.BEFORE_TOOL
        if payload.tool_name and payload.tool_name == call.harness.subagent_tool:
            session.open_subagents = max(0, session.open_subagents + (1 if before else -1))
        subagent = payload.subagent or ("subagent" if session.open_subagents else None)
        warning = ""
        if before and (paths := call.harness.edited_paths(payload)):
            advice = await self._edits.before_edit(call.editor, paths, subagent)
            if advice.block:
                return _json(call.harness.refusal(call.event, advice.text))
            warning = advice.text
        if subagent or call.borrowed:
            # The mail and the notes are its parent's, or its worker's.
            if warning and call.harness.can_show(call.moment, payload):
                return _json(call.harness.context(call.event, warning, payload))
            return HookAnswer()
        if warning:
            session.notes[warning] = warning
        session.hooked = True
        session.set_busy(True)
        return self._show(call)

    def _stop(self, call: _HookCall) -> HookAnswer:
        session = call.session
        session.open_subagents = 0
        if (
            call.moment is Moment.STOP
            and call.harness.continues_at_stop
            and session.due()
            and (offer := session.offer())
        ):
            session.spend_wake()
            return _json({"decision": "block", "reason": offer.text}, offer)
        session.set_busy(False)
        return HookAnswer()

    async def _wait(self, call: _HookCall) -> HookAnswer:
        session, payload = call.session, call.payload
        if payload.source == "compact":
            return HookAnswer()
        self._stop(call)
        if session.headless:
            return HookAnswer()
        if payload.stop_hook_active and call.harness.drops_second_wake:
            session.set_obstacle("its harness takes one wake between prompts")
            return HookAnswer()
        session.obstacle = None
        offer = await self._waking.hold_hook(session, call.harness.longest_wait_s)
        return HookAnswer(offer.text, offer.token) if offer else HookAnswer()

    def _show(self, call: _HookCall) -> HookAnswer:
        if not call.harness.can_show(call.moment, call.payload):
            return HookAnswer()
        offer = call.session.offer(mail=call.moment in call.harness.shows_mail_at)
        if offer is None:
            return HookAnswer()
        return _json(call.harness.context(call.event, offer.text, call.payload), offer)


@cache
def every_event() -> dict[str, Moment]:
    """A harness that has no module, such as a fork of one that has, may use any of these."""
    return MOMENTS | {e: m for each in harnesses.known().values() for e, m in each.events.items()}


def _json(output: Mapping[str, object], offer: Offer | None = None) -> HookAnswer:
    return HookAnswer(json.encode(output).decode(), offer.token if offer else "")


FEATURES: list[type[Feature]] = [Identity, Delivery, Greeting, Waking, Harnesses]
