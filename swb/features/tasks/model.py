"""What is known of one task, merged from its events in any order, and the status that follows."""

from collections.abc import Container
from typing import Literal, NamedTuple

from msgspec import Struct

from swb.features.tasks.events import Outcome, Spec, Status, Stopped, Usage
from swb.protocol.ids import host_of

READY = frozenset({"pending", "assigned"})
OPEN = READY | {"blocked", "in_progress"}
# Dependants go ahead after these, and end with their dependency after the others.
SATISFIED = frozenset({"completed", "skipped"})
BROKEN = frozenset({"failed", "cancelled"})

# If one attempt is reported twice, which takes a restore or a removal, the better news stands.
OUTCOME_RANK = {None: 0, "returned": 1, "lost": 2, "failed": 3, "completed": 4}


class Attempt(Struct, array_like=True, gc=False):
    id: str
    holder: str
    agent_id: str = ""  # Empty until its grant arrives, which may be after its report.
    model: str | None = None
    round: int = 0
    started_ms: int = 0
    outcome: Outcome | None = None
    outcome_stamp: str = ""
    finished_ms: int | None = None
    reason: str | None = None
    summary: str | None = None
    local_result_id: int | None = None
    usage: tuple[Usage, ...] = ()
    usage_stamp: str = ""

    @property
    def granter(self) -> str:
        return host_of(self.id.partition("-")[2])


class Audience(NamedTuple):
    """What decides who may take a task. Tasks with the same audience share a queue."""

    required_all: tuple[str, ...]
    required_any: tuple[str, ...]
    assignee: str | None
    created_on: str


class Task(Struct, array_like=True, gc=False):
    """Long texts stay in the log, and the `local_*` ids point to them."""

    id: str
    spec: Spec
    status: Status | Literal["unknown"] = "unknown"  # Until the event that opened it arrives.
    round: int = 0
    stamp: str = ""
    created_on: str = ""
    created_ms: int = 0
    updated_ms: int = 0
    local_opened_id: int = 0
    has_brief: bool = False
    local_changed_id: int = 0
    local_changed_elapsed_ms: int = 0
    amended_stamp: str = ""
    attempts: list[Attempt] = []  # By id, which is the order in which they were granted.
    stop: Stopped | None = None
    stop_stamp: str = ""
    stopped_ms: int = 0
    deleted: bool = False
    local_note_ids: tuple[int, ...] = ()
    # By dependency: its status, and the event that holds the copy.
    carried: dict[str, tuple[Status, int]] | None = None

    @property
    def audience(self) -> Audience:
        spec = self.spec
        return Audience(spec.required_all, spec.required_any, spec.assignee, self.created_on)

    @property
    def current_stop(self) -> Stopped | None:
        stop = self.stop
        return stop if stop and stop.round == self.round and stop.status == self.status else None

    def attempt(self, attempt_id: str, holder: str) -> Attempt:
        """The attempt's entry, made if this is the first word of it."""
        for attempt in self.attempts:
            if attempt.id == attempt_id and attempt.holder == holder:
                return attempt
        attempt = Attempt(attempt_id, holder)
        self.attempts.append(attempt)
        if len(self.attempts) > 1:
            self.attempts.sort(key=lambda each: each.id)
        return attempt

    def granted(self, removed: Container[str]) -> list[Attempt]:
        """The attempts that count: those granted by its home, or by an heir once that is gone."""
        home = self.spec.home
        return [
            each
            for each in self.attempts
            if each.agent_id and (each.granter == home or home in removed)
        ]

    def latest(self, removed: Container[str]) -> Attempt | None:
        """This round's newest attempt. No earlier one can change the task's status or result."""
        if self.attempts:
            for attempt in reversed(self.granted(removed)):
                if attempt.round == self.round:
                    return attempt
        return None

    def own_status(self, removed: Container[str]) -> Status | None:
        """None while it is waiting, when its dependencies decide."""
        latest = self.latest(removed)
        if latest and latest.outcome == "completed":
            return "completed"
        if self.stop and self.stop.round == self.round:
            return self.stop.status
        if self.deleted:
            return "cancelled"
        if latest is None:
            return None
        if latest.outcome is None:
            return "in_progress"
        spent = sum(
            each.round == self.round and each.outcome in ("failed", "lost")
            for each in self.granted(removed)
        )
        return "failed" if spent >= self.spec.max_attempts else None
