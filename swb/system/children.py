"""Child processes that never outlive their job, whatever they start themselves."""

import asyncio
import functools
import os
import signal
import subprocess
from asyncio.subprocess import PIPE, SubprocessStreamProtocol
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from swb.system import processes

GRACE_S = 2

# Ends our children if this process dies. Each line of input names the process groups now running.
_WATCHDOG = f"""
while read -r line; do groups=$line; done
[ -n "$groups" ] || exit
kill -s TERM -- $groups; sleep {GRACE_S}; kill -s KILL -- $groups
"""
_running_groups: set[int] = set()


@functools.cache
def _watchdog() -> subprocess.Popen[bytes]:
    return processes.watchdog(_WATCHDOG)


def _tell_watchdog() -> None:
    pipe = _watchdog().stdin
    assert pipe
    with suppress(BrokenPipeError):
        pipe.write(" ".join(f"-{group}" for group in _running_groups).encode() + b"\n")


class Child(SubprocessStreamProtocol):
    """A process that leads its own group, with pipes."""

    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader
    transport: asyncio.SubprocessTransport

    def __init__(self, buffer_bytes: int = 1 << 16) -> None:
        super().__init__(buffer_bytes, asyncio.get_running_loop())
        # Unlike Process.wait(), this does not wait for a grandchild that holds the pipes open.
        self.exited = asyncio.Event()

    def process_exited(self) -> None:
        self.signal_group(signal.SIGKILL)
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
        self.signal_group(signal.SIGTERM)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.exited.wait(), GRACE_S)
        finally:
            self.signal_group(signal.SIGKILL)
            for descendant in descendants:
                with suppress(psutil.Error):
                    descendant.kill()
        await self.exited.wait()

    def signal_group(self, number: int) -> None:
        if self.exited.is_set():
            return  # Its id may by now be another group's.
        # macOS says EPERM for a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.transport.get_pid(), number)


C = TypeVar("C", bound=Child)


class NotStarted(OSError):
    pass


@asynccontextmanager
async def started(
    kind: Callable[[], C],
    command: Sequence[str | bytes],
    folder: Path,
    environment: Mapping[str, str],
    **options: Any,
) -> AsyncIterator[C]:
    """Leaving ends it. `options` go to `Popen`."""
    try:
        transport, child = await asyncio.get_running_loop().subprocess_exec(
            kind,
            *command,
            cwd=folder,
            env={**environment, "PWD": str(folder)},
            start_new_session=True,
            **{"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, **options},
        )
    except OSError as error:
        raise NotStarted(error.errno, error.strerror, error.filename) from None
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
