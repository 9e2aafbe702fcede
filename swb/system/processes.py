"""Tells a process from a later one that has the same pid."""

import psutil

# The start time, by the wall clock and since boot. Setting the clock moves the first on Linux and
# the second on macOS, so either one matching is enough.
Started = tuple[float, float]

_TOLERANCE_S = 1.5


def started(pid: int) -> Started | None:
    """None if there is no such process here, or only its zombie."""
    try:
        process = psutil.Process(pid)
        if pid == 0 or process.status() == psutil.STATUS_ZOMBIE:
            return None
        return process.create_time(), round(process.create_time() - psutil.boot_time(), 2)
    except psutil.Error:
        return None


def is_running(pid: int, then: Started) -> bool:
    now = started(pid)
    return now is not None and any(
        abs(a - b) < _TOLERANCE_S for a, b in zip(now, then, strict=True)
    )
