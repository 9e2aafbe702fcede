"""Replaces a running agentd with the package that was installed over it, or that its link leads to.

agentd runs the new code in its own process, so a service manager sees no exit. Its listening
sockets stay open meanwhile, and a call that arrives then waits and is answered by the new version.
"""

import asyncio
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import swb
from swb.api.server import Agentd
from swb.system import installation, launcher

# Each new connection checks for an upgrade. A host that gets none, such as a relay, needs a timer.
LOOK_EVERY_S = 2
SLOWEST_RETRY_S = 600
TRIAL_S = 30

log = logging.getLogger("swb")


Stamp = tuple[int, int] | None


def _stamp(path: str | None) -> Stamp:
    """Differs after any installer has run, even if the version is the same."""
    try:
        found = Path(path).stat() if path else None
    except OSError:
        return None
    return (found.st_ino, found.st_mtime_ns) if found else None


_LOADED = _stamp(swb.__file__)


class Handover:
    def __init__(self) -> None:
        self._listeners: dict[str, socket.socket] = {}
        self._program = installation.find_program()
        self._swb = [self._program] if self._program else [sys.executable, "-P", "-m", "swb"]
        self._tried = self._loaded = (_LOADED, _stamp(self._program))
        self._next = [sys.executable, *sys.orig_argv[1:]]
        if self._program:
            with suppress(OSError):
                launcher.refresh(self._program)

    def attach(self, agentd: Agentd) -> None:
        self._agentd = agentd

    def run_again(self) -> NoReturn:
        """Become the version that was handed over to, or else this one once more."""
        os.execv(self._next[0], self._next)

    def listener(self, name: str, bind: Callable[[], socket.socket]) -> socket.socket:
        """The listener that the version before this one left open, or else a new one."""
        variable = f"SWB_INHERITED_{name}"
        inherited = os.environ.pop(variable, None)
        listener = _Listener(
            int(inherited) if inherited else bind().detach(), self._has_handed_over
        )
        listener.set_inheritable(False)
        self._listeners[variable] = listener
        return listener

    async def watch(self) -> None:
        pause_s = LOOK_EVERY_S
        while True:
            await asyncio.sleep(pause_s)
            if (installed := self._installed()) != self._loaded:
                self._hand_over(await asyncio.to_thread(_why_it_cannot_start, self._swb), installed)
                pause_s = min(2 * pause_s, SLOWEST_RETRY_S)

    def _installed(self) -> tuple[Stamp, Stamp]:
        return _stamp(swb.__file__), _stamp(self._program)

    def _has_handed_over(self) -> bool:
        if (installed := self._installed()) != self._tried and not self._agentd.stopping.is_set():
            # This blocks the loop on purpose: the old code is to answer nothing more.
            self._hand_over(_why_it_cannot_start(self._swb), installed)
        return self._agentd.restart

    def _hand_over(self, obstacle: str | None, installed: tuple[Stamp, Stamp]) -> None:
        self._tried = installed
        if obstacle:
            log.warning("the installed swb can't start, so this version carries on: %s", obstacle)
        elif not self._agentd.stopping.is_set():
            log.info("agentd %s is handing over to the installed swb", swb.__version__)
            self._next = [*self._swb, *sys.argv[1:]]
            for variable, listener in self._listeners.items():
                os.set_inheritable(kept := os.dup(listener.fileno()), True)
                os.environ[variable] = str(kept)
            self._agentd.restart = True
            self._agentd.stopping.set()


class _Listener(socket.socket):
    def __init__(self, descriptor: int, has_handed_over: Callable[[], bool]) -> None:
        super().__init__(fileno=descriptor)
        self._has_handed_over = has_handed_over

    def accept(self) -> tuple[socket.socket, Any]:
        if self._has_handed_over():
            raise BlockingIOError  # The caller stays in the kernel's queue, for the new version.
        return super().accept()


def _why_it_cannot_start(command: list[str]) -> str | None:
    """An installer may be half done, or may have left out a dependency."""
    try:
        trial = subprocess.run(
            [*command, "serve", "--trial"], capture_output=True, text=True, timeout=TRIAL_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if trial.returncode:
        return trial.stderr.strip().rpartition("\n")[2] or f"exit status {trial.returncode}"
    return None
