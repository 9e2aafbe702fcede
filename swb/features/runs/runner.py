"""The side of a run on the host that does it."""

import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from swb.features.hosts import Powers
from swb.features.runs import command, messages, outputs
from swb.features.runs.conversation import Conversation, draft_file
from swb.features.runs.copies import Copies
from swb.features.runs.messages import AskWanted, RunCommand
from swb.features.snapshots import Snapshots
from swb.node import Feature, Node, Stream, on_stream
from swb.protocol.errors import (
    Conflict,
    Forbidden,
    InvalidArgument,
    RateLimited,
    StorageFull,
    SwbError,
    error_from_json,
)
from swb.protocol.limits import HOUR_MS
from swb.protocol.text import first_few
from swb.repos.repository import Repository
from swb.repos.snapshots import Held, Incomplete, Snapshot

MAX_RUNS = 32
# How long a run goes on, or its result is kept, while its caller's host is out of reach.
ABANDONED_HOURS = 12
ASK_EVERY_S = 2


class Runner(Feature):
    config_table = "run"

    def setup(self, node: Node) -> None:
        self._powers = node.feature(Powers)
        self._snapshots = node.feature(Snapshots)
        self._copies = Copies(node)
        self._runs: dict[tuple[str, str], Conversation] = {}  # By the caller's host, and id.
        self._trim_at_ms = 0.0

    async def tick(self) -> None:
        if self.node.world.steady_ms() >= self._trim_at_ms:
            self._trim_at_ms = self.node.world.steady_ms() + HOUR_MS
            self.node.spawn(self._copies.trim())

    @on_stream
    async def _run_command(self, request: RunCommand, host: str, stream: Stream) -> None:
        conversation = self._runs.get((host, request.id)) or self._begin(request, host)
        await conversation.carry_on(stream)
        if conversation.ended:
            raise conversation.ended

    def _begin(self, request: RunCommand, host: str) -> Conversation:
        node = self.node
        self._powers.require(host, "run")
        if request.is_resuming or self._powers.was_used(request.id):
            raise Conflict(
                f"{node.name} no longer has this run: its agentd restarted, which ends the "
                f"command, or it waited {ABANDONED_HOURS} hours for this host. The command may "
                "have done part or all of its work, and was not run again."
            )
        if len(self._runs) >= MAX_RUNS:
            raise RateLimited(f"{node.name} has {MAX_RUNS} runs already. Try again when one ends.")
        conversation = Conversation(node, node.members.name(host), messages.FromCaller)
        self._runs[host, request.id] = conversation
        node.spawn(self._work(conversation, request, host))
        node.spawn(self._watch_caller(conversation, request.id, host))
        return conversation

    async def _watch_caller(self, conversation: Conversation, run: str, host: str) -> None:
        """End the run when its caller has gone, or may no longer have it."""
        node, attached_ms = self.node, self.node.world.steady_ms()

        def has_lost_power() -> bool:
            return "run" not in self._powers.held(host)

        def is_settled() -> bool:
            return bool(conversation.ended or conversation.stream or has_lost_power())

        keys = [conversation, "powers"]
        while not conversation.ended:
            if has_lost_power():
                conversation.end(Forbidden(f"{node.name} took back `run`, and ended the command."))
            elif conversation.stream:
                await node.wait_woken(keys)
                attached_ms = node.world.steady_ms()
            elif node.world.steady_ms() - attached_ms > ABANDONED_HOURS * HOUR_MS:
                conversation.end(Conflict("The caller's host stayed out of reach."))
            elif not await node.wait_for(keys, is_settled, ASK_EVERY_S):
                reply = await node.requests.ask(host, AskWanted(run), ASK_EVERY_S)
                if reply and not reply.is_wanted:
                    conversation.end(Conflict("The caller has gone."))
        del self._runs[host, run]

    async def _work(self, conversation: Conversation, request: RunCommand, host: str) -> None:
        try:
            await self._powers.use(host, "run", by=request.by, action="run.command", id=request.id)
            with self._copies.borrowed(host, request) as root:
                repository, held = await self._update_copy(conversation, request, root)
                folder = _folder_in(root, request.inside)
                before = await self._find_outputs(request, folder)
                await conversation.send(messages.Started(held))
                code = await command.execute(self.node, conversation, request, folder)
                await self._send_outputs(conversation, request, folder, before)
            conversation.send_now(messages.Exited(code))
            self.node.spawn(self._tidy(repository))
        except Exception as error:
            failure = self._explain(error)
            conversation.send_now(messages.Failed(failure.code, str(failure)))
        await self._copies.trim()

    def _explain(self, error: Exception) -> SwbError:
        here = f"On {self.node.name}"
        if isinstance(error, SwbError):
            return error_from_json({"code": error.code, "error": f"{here}: {error}"})
        if isinstance(error, OSError):
            return StorageFull(f"{here}: {error}. Check its disk, and that file's permissions.")
        self.node.report(error)
        return SwbError(f"{here}, agentd failed. Its log has the details.")

    async def _update_copy(
        self, conversation: Conversation, request: RunCommand, root: Path
    ) -> tuple[Repository, Held]:
        store, off_loop = self._snapshots.store, self.node.world.in_thread

        def holds(offer: messages.Offer) -> Held:
            return store.repository(request.repo, offer.snapshot, []).holds(offer.commits)

        def update(snapshot: Snapshot, pack: Path) -> tuple[Repository, Held]:
            repository = store.repository(request.repo, snapshot, [])
            held = repository.receive(snapshot, pack)
            store.copy(root).update(repository, snapshot)
            return repository, held

        with draft_file(self.node) as pack:
            await off_loop(lambda: store.copy(root).look())  # While the caller takes its snapshot.
            while True:
                message = await conversation.receive(messages.Offer | messages.Tree)
                if isinstance(message, messages.Offer):
                    await conversation.send(
                        messages.Holding(await off_loop(partial(holds, message)))
                    )
                    continue
                await conversation.receive_file(pack, outputs.MAX_BYTES)
                try:
                    return await off_loop(partial(update, message.snapshot, pack))
                except Incomplete:
                    await conversation.send(messages.Lacking())

    async def _find_outputs(self, request: RunCommand, folder: Path) -> dict[str, object]:
        globs = outputs.parse(request.get)
        return (
            await self.node.world.in_thread(partial(outputs.versions, folder, globs))
            if globs
            else {}
        )

    async def _send_outputs(
        self,
        conversation: Conversation,
        request: RunCommand,
        folder: Path,
        before: dict[str, object],
    ) -> None:
        after, odd = await self._find_outputs(request, folder), []
        for path, version in after.items():
            if not outputs.is_plain(folder / path):
                odd.append(os.fsencode(path).decode(errors="replace"))
                continue
            with (folder / path).open("rb") as file:
                found = os.fstat(file.fileno())
                age_ms = max(0, round((time.time() - found.st_ctime) * 1000))
                is_executable, is_old = bool(found.st_mode & 0o100), before.get(path) == version
                await conversation.send(
                    messages.File(os.fsencode(path), is_executable, age_ms if is_old else None)
                )
                await conversation.send_file(file)
        if odd:
            note = f"--get brings only plain files, so not {first_few(odd)}."
            await conversation.send(messages.Note(note))
        elif request.get and not after:
            await conversation.send(messages.Note(f"--get matched nothing on {self.node.name}."))

    async def _tidy(self, repository: Repository) -> None:
        await self.node.world.in_thread(repository.tidy)


def _folder_in(root: Path, inside: str) -> Path:
    folder = root / inside
    if not folder.resolve().is_relative_to(root.resolve()):
        raise InvalidArgument(f"{inside} leads out of the copy.")
    with suppress(FileExistsError):  # One that is empty or ignored is in no snapshot.
        folder.mkdir(parents=True)
    return folder
