"""Child processes that never outlive their job, whatever they start themselves."""

import asyncio
import functools
import os
import shutil
import signal
import subprocess
from asyncio.subprocess import PIPE, SubprocessStreamProtocol
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from swb.protocol.errors import InvalidArgument
from swb.system import processes
from swb.workers.backend import Unavailable
from swb.workers.keys import Redactor

GRACE_S = 2
ERROR_TAIL_CHARACTERS = 2000
# More is kept than is shown, since a secret that has lost its start can't be recognised.
KEPT_ERROR_BYTES = 32_000
LONGEST_LINE_BYTES = 64 << 20

# Ends our children if the worker dies. Each line of input names the process groups now running.
_WATCHDOG = f"""
while read -r line; do groups=$line; done
[ -n "$groups" ] || exit
kill -s TERM -- $groups; sleep {GRACE_S}; kill -s KILL -- $groups
"""
_running_groups: set[int] = set()


def require_program(program: str) -> str:
    if path := shutil.which(program):
        return path
    raise InvalidArgument(f"{program} is not on PATH. Install it, or add its folder to PATH.")


@functools.cache
def _watchdog() -> subprocess.Popen[bytes]:
    return processes.watchdog(_WATCHDOG)


def _tell_watchdog() -> None:
    pipe = _watchdog().stdin
    assert pipe
    with suppress(BrokenPipeError):
        pipe.write(" ".join(f"-{group}" for group in _running_groups).encode() + b"\n")


class Child(SubprocessStreamProtocol):
    """A process that leads its own group, with pipes. Only the end of its errors is kept."""

    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader
    transport: asyncio.SubprocessTransport

    def __init__(self) -> None:
        super().__init__(LONGEST_LINE_BYTES, asyncio.get_running_loop())
        # Unlike Process.wait(), this does not wait for a grandchild that holds the pipes open.
        self.exited = asyncio.Event()
        self._errors = b""
        self._errors_ended = asyncio.Event()

    @property
    def errors(self) -> str:
        text = self._errors.decode(errors="replace").strip()
        return text and Redactor().error(text)[-ERROR_TAIL_CHARACTERS:]

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == 2:
            self._errors = (self._errors + data)[-KEPT_ERROR_BYTES:]
        else:
            super().pipe_data_received(fd, data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 2:
            self._errors_ended.set()
        super().pipe_connection_lost(fd, exc)

    async def wait(self) -> None:
        """Wait for its exit and, if it failed, for the rest of its errors, which can lag."""
        await self.exited.wait()
        if self.transport.get_returncode():
            # A grandchild that left the group may hold the pipe open.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._errors_ended.wait(), GRACE_S)

    def process_exited(self) -> None:
        self._signal_group(signal.SIGKILL)
        self.exited.set()
        _running_groups.discard(self.transport.get_pid())
        _tell_watchdog()
        super().process_exited()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        assert isinstance(transport, asyncio.SubprocessTransport)
        self.transport = transport

    async def end(self) -> None:
        if self.exited.is_set():
            return
        # Harnesses run their shell commands in groups of their own.
        descendants = []
        with suppress(psutil.Error):
            descendants = psutil.Process(self.transport.get_pid()).children(recursive=True)
        self._signal_group(signal.SIGTERM)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.exited.wait(), GRACE_S)
        finally:
            self._signal_group(signal.SIGKILL)
            for descendant in descendants:
                with suppress(psutil.Error):
                    descendant.kill()
        await self.exited.wait()

    def _signal_group(self, number: int) -> None:
        if self.exited.is_set():
            return  # Its id may by now be another group's.
        # macOS says EPERM for a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.transport.get_pid(), number)


@asynccontextmanager
async def started(
    command: Sequence[str], folder: Path, environment: Mapping[str, str]
) -> AsyncIterator[Child]:
    try:
        transport, child = await asyncio.get_running_loop().subprocess_exec(
            Child,
            *command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            cwd=folder,
            env={**environment, "PWD": str(folder)},
            start_new_session=True,
        )
    except OSError as error:
        raise Unavailable(f"Can't start {command[0]}: {error}") from None
    if not child.exited.is_set():
        _running_groups.add(transport.get_pid())
        _tell_watchdog()
    try:
        yield child
    finally:
        try:
            await child.end()
        finally:
            transport.close()
            _running_groups.discard(transport.get_pid())
            _tell_watchdog()


@dataclass(frozen=True)
class Finished:
    status: int
    output: bytes
    errors: str
    overflowed: bool
    """It wrote more than it may, and was stopped."""

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")

    def complaint(self, program: str) -> str:
        how = f"exited with {self.status}" if self.status >= 0 else f"got signal {-self.status}"
        return f"{program} {how}. {self.errors}".strip()


async def run(
    command: Sequence[str],
    text: str,
    *,
    folder: Path,
    environment: Mapping[str, str],
    max_bytes: int,
) -> Finished:
    """Run a command to its end with `text` as its input."""
    async with started(command, folder, environment) as child:
        child.stdin.write(text.encode(errors="replace"))
        child.stdin.close()
        try:
            output = await child.stdout.readexactly(max_bytes + 1)
        except asyncio.IncompleteReadError as end:
            output = end.partial
            await child.wait()
    status = child.transport.get_returncode()
    assert status is not None
    return Finished(status, output[:max_bytes], child.errors, len(output) > max_bytes)
