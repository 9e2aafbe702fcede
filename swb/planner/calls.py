"""Each model call of a run is a subtask, which carries a mark that says what it is for."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec
from msgspec import Struct, field, json

from swb.planner.shapes import Role
from swb.protocol.limits import WAIT_SECONDS
from swb.protocol.text import one_line
from swb.workers.backend import Dollars, Tokens, Usage
from swb.workers.session import Session

OPEN = frozenset({"blocked", "pending", "assigned", "in_progress"})
MARK = "call"
"""The mark's key in a subtask's options."""
_PAGE = 100
_HEADING_BYTES = 150

Task = dict[str, Any]


class Purpose(Struct, frozen=True, omit_defaults=True):
    role: Role
    step: str = ""
    number: int = 0
    """The planner's turn, or how often the planner has retried the step."""
    revision: bool = False


class Mark(Struct, frozen=True, omit_defaults=True):
    purpose: Purpose
    sitting: str
    serial: int
    metered: bool = True
    """Whether its worker keeps to the cap."""
    plan_limits: tuple[int, int] = (0, 0)
    """For a planner's turn, the most steps and levels: a resume may change the run's own."""


class Terms(Struct):
    """The part of a call's options that its run reads back."""

    mark: Mark = field(name=MARK)
    max_cost_usd: Dollars
    max_tokens: Tokens


def terms_of(task: Task) -> Terms:
    return msgspec.convert(task.get("options", {}), Terms)


@dataclass(frozen=True)
class Call:
    id: str
    mark: Mark
    status: str
    cap_usd: float = 0
    cap_tokens: int = 0
    required: Sequence[str] = ()
    worker: str | None = None
    result: str = ""
    reason: str = ""
    """Why it failed, was given back, or waits."""
    usage: Sequence[Usage] = ()
    started: bool = False
    lost: bool = False
    """Its worker died."""
    unreported: bool = False
    """A worker had it and has not said what it spent."""
    given_back_by: Sequence[str] = ()
    quoted_bytes: int = 0
    """The size of its result as another worker's input."""

    @classmethod
    def of(cls, task: Task) -> Self:
        terms = terms_of(task)
        attempts, result = task.get("history", []), task["result"] or ""
        outcomes = [attempt.get("outcome") for attempt in attempts]
        returned = [attempt for attempt in attempts if attempt.get("outcome") == "returned"]
        why_returned = returned[0].get("reason") if returned else None
        return cls(
            task["task_id"],
            terms.mark,
            task["status"],
            terms.max_cost_usd,
            terms.max_tokens,
            task.get("required_all", ()),
            task["assigned_to"],
            result,
            task.get("reason") or why_returned or task.get("waiting_because") or "",
            msgspec.convert(task.get("usage", []), list[Usage]),
            started=bool(attempts),
            lost=outcomes[-1:] == ["lost"],
            unreported=any(
                a.get("outcome") in (None, "lost") and not a.get("usage") for a in attempts
            ),
            given_back_by=[attempt["agent_id"] for attempt in returned],
            quoted_bytes=len(json.encode(result)) + 2 * result.count("\n") + _HEADING_BYTES,
        )

    @property
    def is_open(self) -> bool:
        return self.status in OPEN

    @property
    def has_answer(self) -> bool:
        """A cut-off answer fails its task, so it never has one."""
        return self.status == "completed" and bool(self.result) and not self.result.isspace()

    @property
    def was_interrupted(self) -> bool:
        return self.lost or self.status == "cancelled"

    @property
    def why_failed(self) -> str:
        if self.status == "completed":
            return "The answer was empty."
        return one_line(self.reason or f"It was {self.status}.")


class Feed:
    """A run's calls, and then each change to them."""

    def __init__(self, session: Session, run_id: str) -> None:
        self._session = session
        self._run_id = run_id
        self._after = 0
        self._seen: dict[str, Call] = {}

    async def news(self, wait_s: float = WAIT_SECONDS) -> list[Call]:
        """Everything up to now, once there is something or `wait_s` has passed."""
        changed: dict[str, Call] = {}
        after = self._after
        while True:
            page = await self._session.call(
                "tasks",
                parent=self._run_id,
                after=after,
                wait_seconds=wait_s,
                limit=_PAGE,
                full=True,
            )
            after, wait_s, deleted = page["next_after"], 0, page.get("deleted", [])
            for task in page["tasks"]:
                # Anyone may add a subtask, with any options. Only those with terms are calls.
                with suppress(msgspec.ValidationError):
                    changed[task["task_id"]] = Call.of(task)
            for call in filter(None, map(self._seen.get, deleted)):
                changed[call.id] = replace(call, status="cancelled", unreported=call.is_open)
            # A short page is not always the last: one also ends when its results are large.
            if not (page["tasks"] or deleted):
                self._after = after
                self._seen |= changed
                return list(changed.values())
