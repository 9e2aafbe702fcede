"""One command on this host, with its pipes and signals tied to the caller's."""

import asyncio
import errno
import os
from asyncio.subprocess import PIPE, STDOUT
from contextlib import suppress
from pathlib import Path

from swb.features.runs.conversation import Conversation
from swb.features.runs.messages import CHUNK_BYTES, Input, Note, Output, RunCommand
from swb.node import Node
from swb.protocol.errors import SwbError
from swb.system import children, variables
from swb.thin.run import SIGNALS

# How long a command has to clean up after a signal.
CLEAN_UP_S = 10
# How long a daemon that the command left behind, holding its pipes, can put off the end.
LINGER_S = 0.5


async def execute(node: Node, conversation: Conversation, request: RunCommand, folder: Path) -> int:
    """Gives the exit code as a shell would. If the conversation ends first, so does the command."""
    options = {"stderr": STDOUT if request.merge_errors else PIPE, "umask": 0o022}
    environ = variables.unpinned(os.environ, str(node.settings.state_dir))
    starting = children.started(children.Child, request.command, folder, environ, **options)
    try:
        async with starting as child:
            return await _Running(node, conversation, child).finish()
    except children.NotStarted as error:
        program = request.command[0].decode(errors="replace")
        is_missing = error.errno == errno.ENOENT
        remedy = " `swb up` there takes the PATH of its shell." * (
            is_missing and "/" not in program
        )
        await conversation.send(
            Note(f"Can't run {program} on {node.name}: {error.strerror}.{remedy}")
        )
        return 127 if is_missing else 126


class _Running:
    def __init__(self, node: Node, conversation: Conversation, child: children.Child) -> None:
        self._node = node
        self._conversation = conversation
        self._child = child

    async def finish(self) -> int:
        child, spawn = self._child, self._node.spawn
        pipes = [(child.stdout, False), *([(child.stderr, True)] if child.stderr else [])]
        outputs = [spawn(self._pass_output(*pipe)) for pipe in pipes]
        tasks = [*outputs, spawn(self._pass_input()), spawn(self._pass_signals())]
        try:
            await child.exited.wait()
            await asyncio.wait(outputs)
        finally:
            for task in tasks:
                task.cancel()
        if self._conversation.ended:
            raise self._conversation.ended
        code = child.transport.get_returncode() or 0
        return code if code >= 0 else 128 - code

    async def _pass_output(self, pipe: asyncio.StreamReader, is_error: bool) -> None:
        clock, lingered_s = asyncio.get_running_loop().time, 0.0
        with suppress(SwbError):
            while lingered_s < LINGER_S:
                started_s, had_exited = clock(), self._child.exited.is_set()
                try:
                    async with asyncio.timeout(LINGER_S):
                        data = await pipe.read(CHUNK_BYTES)
                except TimeoutError:
                    data = None
                if had_exited:  # One long wait may only mean that agentd was slow.
                    lingered_s += min(clock() - started_s, LINGER_S / 2)
                if data == b"":
                    return
                if data:
                    await self._conversation.send(Output(is_error, data))

    async def _pass_input(self) -> None:
        stdin = self._child.stdin
        # Once the command closes its input, the rest is left to wait at the caller's.
        with suppress(SwbError, ConnectionError):
            while data := (await self._conversation.receive(Input)).data:
                stdin.write(data)
                await stdin.drain()
            stdin.close()

    async def _pass_signals(self) -> None:
        conversation, passed = self._conversation, 0
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as patience:
                while not conversation.ended:
                    for number in conversation.signals_received[passed:]:
                        if number in SIGNALS:
                            self._child.signal_group(number)
                        if not passed:
                            patience.reschedule(asyncio.get_running_loop().time() + CLEAN_UP_S)
                        passed += 1
                    await self._node.wait_woken([conversation])
        await self._child.end()
