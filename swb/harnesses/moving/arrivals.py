"""The target's side: open the worktree, start the harness, and decide whether a move succeeds."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path

from msgspec.structs import replace

from swb.features.hosts import Powers
from swb.features.sessions import Directory, Mailbox, Move, Takeover
from swb.features.snapshots import Snapshots
from swb.harnesses.moving import messages, sites, tmux
from swb.harnesses.moving.messages import AskToMove, NotStarted, OpenSession, expect
from swb.harnesses.moving.shapes import Opened
from swb.harnesses.moving.startup import Arrival, Startup, Waiting
from swb.harnesses.shared.delivery import Delivery
from swb.harnesses.shared.feature import Harnesses
from swb.harnesses.shared.greeting import Greeting
from swb.harnesses.shared.harness import Harness
from swb.harnesses.shared.interactive import Command, Import, Site
from swb.harnesses.shared.payload import Moment, Payload
from swb.node import Feature, Node, Stream, on_stream
from swb.protocol.errors import (
    Conflict,
    Forbidden,
    InvalidArgument,
    RateLimited,
    StorageFull,
    SwbError,
    Unreachable,
    error_from_json,
)
from swb.protocol.text import as_name
from swb.repos import git
from swb.repos.addresses import repo_name
from swb.repos.folders import worktree_of
from swb.repos.snapshots import Snapshot
from swb.system.drafts import draft_folder

MAX_AT_ONCE = 8
CATCH_UP_S = 10
RETRY_S = 1
LOOK_AGAIN_S = 60


def _ending(move_id: str) -> str:
    return f"-{move_id[-6:].lower()}"


class Arrivals(Feature):
    def setup(self, node: Node) -> None:
        self._powers, self._takeover = node.feature(Powers), node.feature(Takeover)
        self._directory, self._delivery = node.feature(Directory), node.feature(Delivery)
        self._snapshots, self._off_loop = node.feature(Snapshots), node.world.in_thread
        self._arrivals: dict[str, Arrival] = {}  # By the request's id.
        # Moves to this host that it asked for itself, for which the source needs no power.
        self.invited: dict[str, AskToMove] = {}
        node.feature(Harnesses).gates.append(self._decide_before_prompt)

    @cached_property
    def _tmux(self) -> tmux.Tmux:
        state_dir = self.node.settings.state_dir
        return tmux.Tmux(state_dir / "tmux.sock", sites.environment(state_dir))

    async def start(self) -> None:
        self.node.spawn(self._refuse_abandoned_forever())

    @on_stream
    async def _open_session(self, request: OpenSession, host: str, stream: Stream) -> None:
        request, is_invited = await self._authorized(request, host)
        here = f"On {self.node.name}"
        try:
            opened = await self._open(request, host, stream, is_invited=is_invited)
            await stream.send_message(messages.Started(opened))
        except NotStarted as error:
            await stream.send_message(messages.Stuck(f"{here}: {error}", error.screen))
        except SwbError as error:
            raise error_from_json({"code": error.code, "error": f"{here}: {error}"}) from None
        except OSError as error:
            raise StorageFull(f"{here}: {error}. Check its disk, and that file.") from None

    async def _authorized(self, request: OpenSession, host: str) -> tuple[OpenSession, bool]:
        """Gives also whether this host asked for it."""
        if request.mailbox:
            await self.node.barrier.catch_up(host, CATCH_UP_S)
            old = self._directory.mailboxes.get(request.mailbox)
            if not old or (old.host, old.harness) != (host, request.harness):
                raise Forbidden(f"{self.node.name} knows of no such session on that host.")
        invitation = self.invited.pop(request.id, None)
        if invitation and invitation.mailbox == request.mailbox:
            return replace(request, prompt=invitation.prompt), True
        action = "session.move" if request.mailbox else "session.start"
        await self._powers.use(host, "run", by=request.by, action=action, id=request.id)
        return request, False

    async def _open(
        self, request: OpenSession, host: str, stream: Stream, *, is_invited: bool
    ) -> Opened:
        harness = sites.harness_called(request.harness)
        site = await self._off_loop(partial(self._check_able, harness, request))
        if len(self._arrivals) >= MAX_AT_ONCE or request.id in self._arrivals:
            raise RateLimited(f"{MAX_AT_ONCE} sessions are starting already. Try again soon.")
        old = self._directory.mailboxes.get(request.mailbox or "")
        name = as_name((old.name if old else repo_name(request.repo)).replace(".", "-"))
        label = (name[:40].strip("-_") or harness.name) + _ending(request.id)
        arrival = self._arrivals[request.id] = Arrival(request, host, harness, site, label)
        scratch, undo = ExitStack(), ExitStack()
        async with AsyncExitStack() as finish:
            finish.callback(self._forget, arrival)
            finish.push_async_callback(self._off_loop, scratch.close)
            finish.push_async_callback(self._undo_unless_kept, arrival, undo)
            drafts = self.node.settings.state_dir
            folder = await self._off_loop(lambda: scratch.enter_context(draft_folder(drafts)))
            await stream.send_message(messages.Able())
            text = await self._prepare(arrival, stream, folder, undo)
            await stream.send_message(messages.Ready())
            await expect(stream, messages.Go)
            if request.mailbox:
                await self._wait_for_offer(arrival)
            if not is_invited:  # It may have been taken back during the transfer.
                self._powers.require(host, "run")
            undo.callback(self._tmux.close, label)
            await self._off_loop(partial(self._tmux.open, label, text, folder))
            return await self._see_it_start(arrival)

    def _check_able(self, harness: Harness, request: OpenSession) -> Site:
        git.plumbing()
        self._tmux.require()
        site = sites.site_for_new_session(harness, self.node.settings.state_dir)
        if request.mailbox and not harness.interactive.moves:
            raise Conflict(f"swb can't resume {harness.title}: upgrade swb on {self.node.name}.")
        if request.prompt and not _takes_prompt(harness, request):
            raise InvalidArgument(
                f"{harness.title} can't be given this prompt. Leave it out, then attach and type."
            )
        if request.mailbox and not harness.trusts_hooks(site.settings):
            raise Conflict(f"{harness.title} doesn't trust swb's hooks. {harness.still_to_do}")
        return site

    def _forget(self, arrival: Arrival) -> None:
        del self._arrivals[arrival.request.id]
        self.node.wake("moves")

    async def _undo_unless_kept(self, arrival: Arrival, undo: ExitStack) -> None:
        arrival.is_closing = True
        if decision := arrival.decision:
            # If agentd stops first, the log says at its next start whether the session stays.
            await asyncio.wait([decision], timeout=CATCH_UP_S)
            arrival.is_kept = (
                not decision.done() or decision.cancelled() or not decision.exception()
            )
        if not arrival.is_kept:
            await self._off_loop(undo.close)

    # Before anything runs

    async def _prepare(
        self, arrival: Arrival, stream: Stream, folder: Path, undo: ExitStack
    ) -> str:
        """Gives the script that starts it."""
        request, store = arrival.request, self._snapshots.store
        tree: messages.Tree = await expect(stream, messages.Tree)
        clones = await self._snapshots.clones_of(request.repo)
        holds = partial(store.holds, request.repo, tree.snapshot, clones, tree.candidates)
        await stream.send_message(await self._off_loop(holds))
        sent = await messages.receive_files(self.node, stream, files := folder / "files")
        arrival.pause = sent.pause
        pack = files / messages.PACK
        cwd = await self._off_loop(
            partial(self._unpack, arrival, tree.snapshot, pack, clones, undo)
        )
        interactive, command = arrival.harness.interactive, Command([])
        if request.mailbox and sent.session_id:
            came = Import(arrival.site, files / messages.CONVERSATION, sent.session_id, cwd, undo)
            command = await self._off_loop(partial(_resume, arrival.harness, came))
        prompt = request.prompt.strip()
        if sent.is_unfinished and not (prompt or sent.pause):
            prompt = f"[swb] You have been moved to {self.node.name}. Carry on with your work."
        if prompt and _takes_prompt(arrival.harness, request):
            interactive.add_prompt(command, prompt)
            command.silent = None
        elif prompt:
            arrival.notes.append("Its turn was ended for the move. Attach, and tell it to go on.")
        arrival.silent = command.silent
        site, arguments = arrival.site, command.arguments
        own = {k: v for k, v in site.environment.items() if k not in ("TERM", "SHELL")}
        variables = own | command.variables
        return tmux.script([site.program, *arguments], interactive.login_check, cwd, variables)

    def _unpack(
        self, arrival: Arrival, snapshot: Snapshot, pack: Path, clones: list[str], undo: ExitStack
    ) -> Path:
        """Gives the folder to start in."""
        store, label = self._snapshots.store, arrival.label
        repository = store.receive(arrival.request.repo, snapshot, pack, clones)
        root = store.worktree_folder(label)
        worktree = arrival.worktree = store.open(repository, snapshot, label, root)
        undo.callback(lambda: store.remove(worktree, snapshot))
        cwd = messages.inside(root, arrival.request.inside).resolve()
        if not cwd.is_relative_to(root):
            raise InvalidArgument(f"{arrival.request.inside} leads out of the worktree.")
        cwd.mkdir(parents=True, exist_ok=True)  # One that is empty or ignored is in no snapshot.
        own = Path(worktree_of(str(repository.folder))) if repository.is_clone else None
        if dropped := sites.drop_foreign_permissions(arrival.harness, root, cwd, own):
            arrival.notes += dropped
            snapshot = store.source(root).take()
        return cwd

    def _move(self, arrival: Arrival) -> Move:
        return Move(arrival.request.id, arrival.request.mailbox or "", self.node.host)

    async def _wait_for_offer(self, arrival: Arrival) -> None:
        """With it come the claims and tasks that the session held at the time."""
        move = self._move(arrival)
        is_caught_up = await self.node.barrier.catch_up(arrival.source, CATCH_UP_S)
        if not is_caught_up or self._takeover.moves.undecided(move.mailbox) != move:
            raise Unreachable("The session's host went out of reach before it could start.")

    # Starting

    async def _see_it_start(self, arrival: Arrival) -> Opened:
        request, worktree = arrival.request, arrival.worktree
        assert worktree
        attach = self._tmux.attach_command(arrival.label)
        try:
            mailbox = await Startup(self.node, self._tmux, arrival).wait()
        except Waiting as waiting:
            if request.mailbox:
                remedy = (
                    f"To deal with that, run `swb start {request.harness} --on {self.node.name}` "
                    "and attach. Then move again."
                )
            else:
                arrival.is_kept, remedy = True, f"It waits there. To answer, run: {attach}"
                await self._off_loop(partial(self._tmux.leave_running, arrival.label))
            raise NotStarted(f"{waiting} {remedy}", waiting.screen) from None
        if request.mailbox:
            assert mailbox
            mailbox = await self._decide(arrival, mailbox)
        arrival.is_kept = True
        with suppress(SwbError):
            await self._off_loop(partial(self._tmux.leave_running, arrival.label))
        if not mailbox:
            arrival.notes.append(f"{arrival.harness.title} joins the roster at its first prompt.")
        agent_id, name = (mailbox.agent_id, mailbox.name) if mailbox else (None, None)
        place = (self.node.name, worktree.path, worktree.branch)
        return Opened(agent_id, name, *place, attach, arrival.notes)

    # Deciding

    async def _decide_before_prompt(
        self, harness: Harness, event: str, moment: Moment, payload: Payload
    ) -> Mapping[str, object] | None:
        """So that a session which starts with a prompt does no work that it doesn't hold."""
        if moment is not Moment.PROMPT or not self._arrivals:
            return None
        mailbox = self._directory.by_session(harness.name, payload.session_id or "")
        for arrival in list(self._arrivals.values()):
            if mailbox and arrival.request.mailbox and arrival.has(mailbox):
                try:
                    await self._decide(arrival, mailbox)
                except SwbError as error:
                    return {"decision": "block", "reason": f"[swb] The move failed. {error}"}
        return None

    async def _decide(self, arrival: Arrival, mailbox: Mailbox) -> Mailbox:
        if not arrival.decision:
            if arrival.is_closing:
                raise Conflict("It took too long to start.")
            accept = partial(self._takeover.accept, self._move(arrival), mailbox.id)
            arrival.decision = self.node.write(accept)
            arrival.decision.add_done_callback(lambda _: self._welcome(arrival))
        return await asyncio.shield(arrival.decision)

    def _welcome(self, arrival: Arrival) -> None:
        assert arrival.decision and arrival.worktree
        if arrival.decision.cancelled() or arrival.decision.exception():
            return
        mailbox, source = arrival.decision.result(), self.node.members.name(arrival.source)
        self.node.feature(Greeting).greet(mailbox)
        session = self._delivery.to(mailbox)
        session.notes["moved"] = (
            f"[swb] You were moved from {source} to {self.node.name}. Your checkout is now "
            f"{arrival.worktree.path}, on the branch {arrival.worktree.branch}, with your "
            "uncommitted changes. Earlier paths, ignored files and running jobs did not come."
        )
        # It is the same session, so it waits for its person only if it did before.
        session.set_pause(arrival.pause)

    async def _refuse_abandoned_forever(self) -> None:
        """Every move that fails ends here, as do those that a crash or a cut link left open."""

        def abandoned() -> Move | None:
            # After damage, its own decision may be among what peers have yet to send back.
            moves = () if self.node.log.missing else self._takeover.moves.all_undecided()
            ours = (move for move in moves if move.target == self.node.host)
            return next((move for move in ours if move.id not in self._arrivals), None)

        while True:
            if move := await self.node.wait_for(["moves"], abandoned, LOOK_AGAIN_S):
                try:
                    # First, since the original goes on as soon as its host hears of this.
                    await self._off_loop(partial(self._tmux.close, _ending(move.id)))
                    await self.node.write(partial(self._takeover.refuse, move))
                except (SwbError, OSError):
                    await asyncio.sleep(RETRY_S)


def _resume(harness: Harness, conversation: Import) -> Command:
    try:
        return harness.interactive.resume(conversation)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Conflict(
            f"This record of {harness.title}'s is in a form that swb doesn't know. Upgrade swb."
        ) from None


def _takes_prompt(harness: Harness, request: OpenSession) -> bool:
    interactive = harness.interactive
    return interactive.resumes_with_prompt if request.mailbox else interactive.takes_prompt
