"""Works out which session a shell, a hook or a channel belongs to, and registers new ones."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec
import psutil

from swb.features.sessions import Mailbox, Sessions
from swb.features.sessions.directory import OPERATOR
from swb.features.sessions.shapes import Register, Registered
from swb.harnesses import codex
from swb.harnesses.adapters import ADAPTERS, adapter_for
from swb.node.feature import Feature
from swb.node.node import Node
from swb.node.operations import Request, Verb, doc, operation
from swb.protocol.caller import Caller
from swb.protocol.errors import InvalidArgument, Unregistered
from swb.thin.connection import process_space

# Stands for the session id of a harness whose hooks haven't given one.
UNNAMED = "channel-"


class WhoAmI(Request):
    caller: Caller
    register: Annotated[bool, doc("Register this session if it isn't.")] = False


class Process(NamedTuple):
    pid: int
    watchable: bool  # If not, a lease applies.


def is_contained(caller: Caller) -> bool:
    """Whether its pids and paths mean nothing here, as in a dev container."""
    return caller.space not in ("", process_space())


def stated_agent(caller: Caller) -> str:
    """Launchers such as Compose pass a variable that isn't set as an empty one."""
    return caller.env.get("SWB_AGENT_ID", "").strip()


def _stamp(caller: Caller) -> str | None:
    """Tells apart processes of two containers that have the same pid."""
    return caller.space if is_contained(caller) else caller.env.get("SWB_PROC_START")


def harness_pid(caller: Caller, harness: str) -> int:
    """The installed hooks, the plugins and the channel all give SWB_HARNESS_PID."""
    names = ["SWB_SESSION_PID", "SWB_HARNESS_PID", *["CLAUDE_PID"] * (harness == "claude")]
    values = (caller.env.get(name, "").strip() for name in names)
    return next((int(v) for v in values if v.isascii() and v.isdigit() and len(v) < 10), 0)


def command_line(pid: int) -> list[str]:
    with suppress(psutil.Error):
        return psutil.Process(pid).cmdline() if pid else []
    return []


def has_headless_words(harness: str, pid: int) -> bool:
    words = {word.partition("=")[0] for word in command_line(pid)}
    return bool(words & adapter_for(harness).headless_words)


class Identity(Feature):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._sessions = node.feature(Sessions)
        self._directory = self._sessions.directory
        self._directory.on_change.append(self._index)
        self._by_pid: dict[int, dict[str, None]] = {}
        self._started: dict[str, float] = {}
        self._registering = asyncio.Lock()  # A harness starts its hooks and its channel at once.

    async def start(self) -> None:
        for mailbox in self._directory.local():
            self._index(None, mailbox)

    def _index(self, before: Mailbox | None, mailbox: Mailbox) -> None:
        running = mailbox.ended in (None, "lapsed")
        if before and before.id in self._started and not (running and before.pid == mailbox.pid):
            del self._started[before.id]
            self._by_pid.get(before.pid, {}).pop(before.id, None)
            if not self._by_pid.get(before.pid):
                self._by_pid.pop(before.pid, None)
        if running and mailbox.host == self.node.host:
            self._started.setdefault(mailbox.id, self.node.world.steady_ms())
            if mailbox.pid:
                self._by_pid.setdefault(mailbox.pid, {})[mailbox.id] = None

    @operation(verb=Verb("whoami", "swb whoami --register", thin=True), mcp=False)
    async def whoami(self, request: WhoAmI) -> Registered:
        """Say which session this shell acts as."""
        caller = request.caller
        if request.register and (stated := await self.stated(caller, register=True)):
            return self._sessions.registered(stated)
        return self._sessions.registered(await self.of_shell(caller))

    async def stated(self, caller: Caller, *, register: bool) -> Mailbox | None:
        """The session that the environment names outright, which wins over anything detected."""
        env = caller.env
        if who := stated_agent(caller):
            try:
                found = self._directory.own(who)
                if not (register and found.ended and who == found.agent_id):
                    return found
            except Unregistered:
                if not register or who.count(":") != 3:
                    raise
            harness, _, pid, session_id = who.split(":")
            caller = msgspec.structs.replace(caller, env={**env, "SWB_SESSION_PID": pid})
        elif session_id := env.get("SWB_SESSION_ID", "").strip():
            harness = env.get("SWB_HARNESS", "").strip().lower() or "shell"
        else:
            return None
        return await self.session(caller, harness, session_id)

    async def of_shell(self, caller: Caller) -> Mailbox:
        if stated := await self.stated(caller, register=False):
            return stated
        # A harness that was started from another's shell carries the variables of both.
        named = {
            harness: session_id
            for harness, adapter in ADAPTERS.items()
            if (session_id := caller.env.get(adapter.session_variable or ""))
        }
        known = {harness: self._directory.by_session(harness, id) for harness, id in named.items()}
        live = {harness: found for harness, found in known.items() if found and not found.ended}
        for above in self._sessions_above(caller):
            if above.harness in live:
                return live[above.harness]
            if adapter_for(above.harness).one_session_per_process:
                return above
        if live:
            return max(live.values(), key=lambda mailbox: self._started.get(mailbox.id, 0))
        for harness, found in known.items():
            # Its hooks aren't running. A variable that outlived its session is another matter.
            unmet = found is None or found.ended == "lapsed"
            if unmet and (found := await self.session(caller, harness, named[harness])):
                return found
        return self._directory.own(OPERATOR)

    def _sessions_above(self, caller: Caller) -> Iterator[Mailbox]:
        if is_contained(caller):
            # Gemini CLI gives its shells no id, and we can't see a container's processes.
            if "GEMINI_CLI" in caller.env:
                inside = [m for m in self._directory.local() if m.proc_start == caller.space]
                if len(found := [m for m in inside if m.harness == "gemini" and not m.ended]) == 1:
                    yield found[0]
            return
        pid = caller.pid
        with suppress(psutil.Error):
            # Every shell descends from process 1, so a session with that pid proves nothing.
            while self._by_pid and pid > 1 and (pid := psutil.Process(pid).ppid()) > 1:
                yield from (mailbox for mailbox in self.with_pid(pid) if mailbox.process)

    def with_pid(self, pid: int) -> list[Mailbox]:
        """The running sessions of a process, the latest first."""
        found = [self._directory.mailboxes.get(each) for each in self._by_pid.get(pid, ())]
        alive = [m for m in found if m and m.pid == pid and m.ended in (None, "lapsed")]
        return [m for m in reversed(alive) if not self._sessions.liveness.has_died(m)]

    def of_process(self, caller: Caller, harness: str) -> Mailbox | None:
        """The session that the caller's harness is in now. Its variables may be stale."""
        return next(self._in_terminal(caller, harness, harness_pid(caller, harness)), None)

    def _in_terminal(self, caller: Caller, harness: str, pid: int) -> Iterator[Mailbox]:
        stamp = _stamp(caller)
        return (m for m in self.with_pid(pid) if (m.harness, m.proc_start) == (harness, stamp))

    def is_own(self, caller: Caller, mailbox: Mailbox) -> bool:
        """False for a process that has lost its session to a resume elsewhere."""
        shared = mailbox.harness == "codex" and not caller.env.get("SWB_SESSION_PID")
        return shared or harness_pid(caller, mailbox.harness) in (0, mailbox.pid)

    def current(self, harness: str, session_id: str) -> Mailbox | None:
        found = self._directory.by_session(harness, session_id)
        running = found and found.ended in (None, "lapsed") and found.session_id == session_id
        return found if running else None

    async def session(
        self,
        caller: Caller,
        harness: str,
        session_id: str,
        *,
        cwd: str | None = None,
        model: str | None = None,
        source: str | None = None,
    ) -> Mailbox | None:
        """A session's mailbox, bound now if need be. None if its terminal is known to have gone.

        `source` is set when the harness says that the session starts.
        """
        if source is None and (found := self.current(harness, session_id)):
            return found
        process = await self.process(caller, harness, session_id)
        if process is None:
            return None
        if source == "startup" and adapter_for(harness).clear_looks_like_startup:
            source = source if has_headless_words(harness, process.pid) else "clear"
        moves = ["clear", *["resume", "fork"] * adapter_for(harness).one_session_per_process]
        fields = {
            "harness": harness,
            "session_id": session_id,
            "pid": process.pid,
            "lease": is_contained(caller) or not process.watchable,
            "proc_start": _stamp(caller),
            "cwd": cwd or caller.cwd or None,
            "model": model,
        }
        async with self._registering:
            # Hooks that are tried by hand share a pid, so a plain startup ends nothing.
            others = [
                mailbox
                for mailbox in self._in_terminal(caller, harness, process.pid)
                if mailbox.session_id != session_id
                and (source in moves or mailbox.session_id.startswith(UNNAMED))
            ]
            before = others[0] if others else None
            try:
                request = msgspec.convert(
                    fields | {"replaces": before and before.agent_id}, Register
                )
            except msgspec.ValidationError as error:
                raise InvalidArgument(f"This session can't be registered: {error}.") from None
            mailbox = self._directory.own((await self._sessions.register(request)).agent_id)
            if before and before.id != mailbox.id:
                await self._sessions.close(before)
        return mailbox

    async def process(self, caller: Caller, harness: str, session_id: str) -> Process | None:
        pid = harness_pid(caller, harness)
        if harness != "codex" or caller.env.get("SWB_SESSION_PID") or is_contained(caller):
            return Process(pid, watchable=True)
        if pid and "app-server" not in command_line(pid):
            return Process(pid, watchable=True)
        # Every terminal's hooks run under one shared app-server, whose pid says nothing of them.
        with suppress(codex.CodexUnavailable):
            async with codex.app_server(codex.home(caller.env)) as server:
                port = await server.terminal_port(session_id)
            if port:
                terminal = await asyncio.to_thread(codex.terminal_on, port)
                return Process(terminal, watchable=True) if terminal else None
        return Process(pid, watchable=False)
