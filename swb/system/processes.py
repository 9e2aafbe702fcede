"""Starting and ending a process, and telling it from a later one that has the same pid."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil

# The start time, by the wall clock and since boot. The kernel keeps one of them: the first on macOS
# and the second on Linux. Setting the clock moves the other, which is therefore never compared.
Started = tuple[float, float]

_TOLERANCE_S = 1.5


def start(
    command: Sequence[str], log: Path | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Start a child in its own session, where it misses our Ctrl-C and can outlive us.

    It has no input, and its output is appended to `log`. `options` go to `Popen`.
    """
    options = {"stdin": subprocess.DEVNULL, "start_new_session": True, **options}
    with log.open("ab") if log else nullcontext() as output:
        return subprocess.Popen(command, stdout=output, stderr=output, **options)


def watchdog(script: str, *arguments: str) -> subprocess.Popen[bytes]:
    """Start a shell script that cleans up after us. Its input ends when we die, even by SIGKILL."""
    command = ["/bin/sh", "-c", script, *arguments]
    env = {"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])}
    return start(command, Path(os.devnull), stdin=subprocess.PIPE, bufsize=0, env=env)


def end(pid: int, timeout_s: int) -> None:
    """Ask a process to end, and kill it if it hasn't within the timeout.

    A stored pid may be another machine's, or from before a reboot. So first prove that the process
    is swb's, with `has_open` or `has_argument`.
    """
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        process.terminate()
        process.resume()  # A stopped process can't act on the request.
        for _ in range(timeout_s * 50):
            # A container's init often reaps nothing, so an ended process may stay as a zombie.
            if process.status() == psutil.STATUS_ZOMBIE:
                return
            with suppress(psutil.TimeoutExpired):
                process.wait(0.02)
                return
        process.kill()
        psutil.wait_procs([process], 1)


def has_open(pid: int, path: Path) -> bool:
    with suppress(psutil.Error, ValueError, OverflowError):
        for file in psutil.Process(pid).open_files():
            with suppress(OSError):
                if path.samefile(file.path):
                    return True
    return False


def has_argument(pid: int, word: str) -> bool:
    with suppress(psutil.Error):
        return word in psutil.Process(pid).cmdline()
    return False


def with_argument(word: str) -> list[int]:
    return [pid for pid in psutil.pids() if has_argument(pid, word)]


def started(pid: int) -> Started | None:
    """None if there is no such process here, or only its zombie."""
    try:
        process = psutil.Process(pid)
        if pid == 0 or process.status() == psutil.STATUS_ZOMBIE:
            return None
        # psutil tells processes apart by this. Its public `create_time()` follows the clock.
        kept: float = process._proc.create_time(monotonic=True)  # type: ignore[attr-defined]
    except psutil.Error:
        return None
    boot = psutil.boot_time()
    return (boot + kept, round(kept, 2)) if psutil.LINUX else (kept, round(kept - boot, 2))


def steady_start(times: Started) -> float:
    """The start time that stays the same when the clock is set."""
    return times[1 if psutil.LINUX else 0]


def is_running(pid: int, then: Started) -> bool:
    now = started(pid)
    return now is not None and abs(steady_start(now) - steady_start(then)) < _TOLERANCE_S
