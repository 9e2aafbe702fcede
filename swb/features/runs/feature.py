"""Starting a run from this host, and the `run` operation, which does so for a model."""

import asyncio
import signal
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from swb.features.mail import Mail
from swb.features.runs import shapes
from swb.features.runs.call import Call
from swb.features.runs.messages import AskWanted, RunCommand, Wanted
from swb.features.sessions import Checkouts, Mailbox, Sessions
from swb.node import Feature, Node, on_request, operation
from swb.protocol.errors import InvalidArgument, NotFound, RateLimited, SwbError, Unreachable
from swb.protocol.limits import HOUR_MS
from swb.repos.snapshots import Held
from swb.thin.run import FAILED

# agentd may have been started just for this, and be dialing still.
FIRST_LINK_S = 3
MAX_RECORDINGS = 64
RESULT_KEPT_MS = HOUR_MS
# Of what a model is shown. A build's first error is near the start, and its summary at the end.
HEAD_BYTES, TAIL_BYTES = 4_000, 12_000
MAX_LISTED = 50


class Recording:
    """The console of a run that nobody watches. It has no input."""

    def __init__(self, call: Call, mailbox: str) -> None:
        self.call = call
        self.mailbox = mailbox
        self.task: asyncio.Task[None] | None = None
        self.outcome: int | SwbError | None = None
        self.ended_ms = float("inf")
        self.waiters = 0
        self._output, self._skipped = bytearray(), 0
        self._notes: list[str] = []

    async def read(self) -> bytes:
        return b""

    async def write(self, data: bytes, *, is_error: bool) -> None:
        self._output += data
        if (excess := len(self._output) - HEAD_BYTES - TAIL_BYTES) > 0:
            del self._output[HEAD_BYTES : HEAD_BYTES + excess]
            self._skipped += excess

    async def say(self, text: str, *, is_passing: bool = False) -> None:
        if not is_passing and len(self._notes) < MAX_LISTED:
            self._notes.append(text)

    def take(self) -> shapes.Ran:
        if self._skipped:
            self._output[HEAD_BYTES:HEAD_BYTES] = f"\n[{self._skipped:,} bytes left out]\n".encode()
        ran = shapes.Ran(self._output.decode(errors="replace"), notes=self._notes)
        self._output, self._skipped, self._notes = bytearray(), 0, []
        return ran


class Runs(Feature):
    def setup(self, node: Node) -> None:
        self._sessions = node.feature(Sessions)
        self._checkouts = node.feature(Checkouts)
        self._mail = node.feature(Mail)
        self.calls: WeakValueDictionary[str, Call] = WeakValueDictionary()
        self._held: dict[Any, Held] = {}
        self._recordings: dict[str, Recording] = {}

    async def prepare(
        self, me: Mailbox, on: str, command: list[bytes], cwd: str, get: list[str], *, merge: bool
    ) -> Call:
        """With `merge`, the command's errors come as part of its output."""
        node = self.node
        if (host := node.members.find(on)) == node.host:
            raise InvalidArgument(f"{node.name} is this host. Name another, from `swb hosts`.")
        if any(b"\0" in word for word in command):
            raise InvalidArgument("A command can't hold a NUL character.")
        location, _ = await self._checkouts.look(cwd, lambda files: files.locate(cwd))
        if not location or ".git" in Path(location.inside).parts:
            raise InvalidArgument(
                f"{cwd or 'This folder'} is in no git working tree, so there is nothing to copy. "
                "Go to one, or run `git init`."
            )
        if not await node.wait_for(["routes"], lambda: node.reaches(host), FIRST_LINK_S):
            name = node.members.name(host)
            raise Unreachable(f"{name} is out of reach, so nothing was run. `swb hosts` says why.")
        checkout, id = location.checkout, node.world.ulid()
        request = RunCommand(
            id, me.agent_id, command, checkout.repo, checkout.root, location.inside, get, merge
        )
        call = self.calls[id] = Call(node, host, request, self._held)
        return call

    @on_request
    async def _is_wanted(self, request: AskWanted, host: str) -> Wanted:
        call = self.calls.get(request.run)
        return Wanted(bool(call and call.is_wanted))

    @operation(tools="run", tool_fields=["on", "command", "get", "run_id", "stop"])
    async def run(self, request: shapes.Run) -> shapes.Ran:
        """Run a command on another host, in a copy of your working tree as it stands."""
        me = self._sessions.running_caller(request.me)
        recording = self._find(me, request) if request.run_id else await self._start(me, request)
        assert recording.task
        if request.stop:
            recording.call.interrupt(signal.SIGTERM)
        recording.waiters += 1
        try:
            await asyncio.wait([recording.task], timeout=request.wait_seconds)
        except asyncio.CancelledError:  # As when a person interrupts the tool.
            if not request.run_id:  # Nobody has learned its id.
                self._drop(recording)
            raise
        finally:
            recording.waiters -= 1
        return self._report(recording)

    def _find(self, me: Mailbox, request: shapes.Run) -> Recording:
        if request.command or request.get:
            raise InvalidArgument("Give `run_id` without `command` or `get`.")
        recording = self._recordings.get(request.run_id or "")
        if not recording or recording.mailbox != me.id:
            raise NotFound(
                "You have no such run. Its result is given once and kept for an hour, and a "
                "restart of agentd ends it."
            )
        return recording

    async def _start(self, me: Mailbox, request: shapes.Run) -> Recording:
        if not (request.on and request.command) or request.stop:
            raise InvalidArgument("Give `on` and `command`, or the `run_id` of an earlier call.")
        if len(self._recordings) >= MAX_RECORDINGS:
            raise RateLimited(f"{MAX_RECORDINGS} runs are going or unread. Read or stop some.")
        command, cwd = [b"/bin/sh", b"-c", request.command.encode()], request.cwd or me.cwd or ""
        call = await self.prepare(me, request.on, command, cwd, request.get, merge=True)
        recording = self._recordings[call.request.id] = Recording(call, me.id)
        recording.task = self.node.spawn(self._record(recording))
        return recording

    async def _record(self, recording: Recording) -> None:
        call = recording.call
        try:
            recording.outcome = await call.run(recording)
        except SwbError as error:
            recording.outcome = error
        except Exception as error:
            self.node.report(error)
            recording.outcome = SwbError("agentd failed. Its log has the details.")
        recording.ended_ms = self.node.world.steady_ms()
        mailbox = self._sessions.directory.mailboxes.get(recording.mailbox)
        if mailbox and not recording.waiters:
            text = (
                f"Your run on {call.host_name} is over. Call `run` with run_id {call.request.id}."
            )
            self.node.write_soon(lambda: self._mail.notify(mailbox, text, passes_on=False))

    def _report(self, recording: Recording) -> shapes.Ran:
        ran, outcome = recording.take(), recording.outcome
        if outcome is None:
            ran.run_id = recording.call.request.id
            ran.notes.append("It is still running. Mail will tell you when it is over.")
            return ran
        self._drop(recording)
        if isinstance(outcome, SwbError):
            if not ran.output:
                raise outcome
            ran.notes.append(str(outcome))
        ran.exit_code_ = outcome if isinstance(outcome, int) else FAILED
        ran.files = recording.call.files[:MAX_LISTED]
        return ran

    def _drop(self, recording: Recording) -> None:
        self._recordings.pop(recording.call.request.id, None)
        if recording.task:
            recording.task.cancel()

    async def tick(self) -> None:
        for recording in list(self._recordings.values()):
            mailbox = self._sessions.directory.mailboxes.get(recording.mailbox)
            is_stale = self.node.world.steady_ms() - recording.ended_ms > RESULT_KEPT_MS
            if is_stale or not mailbox or mailbox.ended in ("ended", "crashed"):
                self._drop(recording)
