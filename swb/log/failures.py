"""Keeps a bug in one feature from stopping the others.

When a fold or a `settle` raises, its transaction is rolled back and run again without it. So no
table is left half changed, and nothing is paid while nothing fails. An event that was left out
stays in the log, and every start folds the log again until it has gone in.
"""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from swb.log.database import is_storage_failure
from swb.log.projection import Event, Origin
from swb.protocol.text import one_line

if TYPE_CHECKING:
    from swb.log.store import Log

# A `settle` that keeps failing is left out for this long, because each failure costs a rollback.
SETTLE_PAUSE_MS = 5000
_UNFOLDED = "unfolded:"  # With a topic, a local value: why its tables are incomplete.


class RunAgain(Exception):
    """Roll back and run the transaction again. What failed will be left out."""


class Failures:
    def __init__(self, log: "Log") -> None:
        self._log = log
        self._latest: dict[str, str] = {}  # By what failed, since agentd started.
        self._left_out: set[tuple[str, str]] = set()  # A method, and a stamp or a topic.
        self._settle_failures: Counter[str] = Counter()  # In a row.
        self._paused_until_ms: dict[str, float] = {}
        self.is_settle_owed = False

    def note(self, name: str, error: Exception) -> None:
        """Report a bug, once. A failure of the disk is no feature's fault, and is raised."""
        if is_storage_failure(error):
            raise error
        if name not in self._latest:
            self._log.world.report(error)
        self._latest[name] = one_line(f"{type(error).__name__}: {error}", 200)

    def clear(self, name: str) -> None:
        self._latest.pop(name, None)

    def in_words(self) -> list[str]:
        rows = self._log.db.execute(
            "SELECT value, count(*) FROM local WHERE key GLOB ? GROUP BY 1", (f"{_UNFOLDED}*",)
        )
        topics = {name.decode().strip('"'): count for name, count in rows}
        return [
            f"{name} failed ({error})"
            + (f", which leaves {topics[name]:,} of its items incomplete" if name in topics else "")
            for name, error in self._latest.items()
        ]

    # Folds

    def fold(self, event: Event, origin: Origin) -> None:
        """Fold an event that is in the log whatever happens. One of our own can be refused."""
        for method in self._log.projections.folds_of(event):
            if self._left_out and self._is_left_out(method, origin.stamp, event.topic):
                continue
            try:
                method(event, origin)
            except Exception as error:
                raise self._leave_out(method, origin.stamp, error) from error

    def forget(self, topic: str) -> None:
        for method in self._log.projections.forgetters(topic):
            if self._left_out and self._is_left_out(method, topic, topic):
                continue
            try:
                method(topic)
            except Exception as error:
                raise self._leave_out(method, topic, error) from error

    def kept_days(self, topic: str) -> int | None:
        """None if the tables may be wrong about it, since pruning deletes it on every host."""
        if self._log.local(_UNFOLDED + topic, str):
            return None
        try:
            return self._log.projections.kept_days(topic)
        except Exception as error:
            self.note(f"kept_days of {topic.partition(':')[0]}", error)
            return None

    def any_unfolded(self) -> bool:
        query = "SELECT 1 FROM local WHERE key GLOB ? LIMIT 1"
        return bool(self._log.db.execute(query, (f"{_UNFOLDED}*",)).fetchone())

    def start_refold(self) -> None:
        self._log.db.execute("DELETE FROM local WHERE key GLOB ?", (f"{_UNFOLDED}*",))

    def _leave_out(self, method: Callable[..., Any], what: str, error: Exception) -> RunAgain:
        self.note(method.__qualname__, error)
        self._left_out.add((method.__qualname__, what))
        return RunAgain()

    def _is_left_out(self, method: Callable[..., Any], what: str, topic: str) -> bool:
        if found := (method.__qualname__, what) in self._left_out:
            self._log.set_local(_UNFOLDED + topic, method.__qualname__)
        return found

    # Settling

    def settle(self) -> None:
        self.is_settle_owed = False
        for method in self._log.projections.settlers:
            if self._settle_failures and self._is_paused(method.__qualname__):
                self.is_settle_owed = True
                continue
            try:
                method()
            except Exception as error:
                self.note(method.__qualname__, error)
                self._pause(method.__qualname__)
                raise RunAgain from error

    def settled(self) -> None:
        """After a commit."""
        if self._settle_failures and not self.is_settle_owed:
            self._settle_failures.clear()

    def _pause(self, name: str) -> None:
        # The first failure may come from what an earlier transaction left in memory. The rollback
        # clears that, so only a second failure leaves it out.
        self._settle_failures[name] += 1
        if self._settle_failures[name] % 2 == 0:
            self._paused_until_ms[name] = self._log.world.steady_ms() + SETTLE_PAUSE_MS

    def _is_paused(self, name: str) -> bool:
        return self._log.world.steady_ms() < self._paused_until_ms.get(name, 0)
