"""How a harness is run for one job of a worker. `swb.workers` does the running."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from swb.protocol.usage import Usage

Permissions = Literal["normal", "edit", "full"]
Event = dict[str, Any]

# HTTP statuses that say nothing against the job: no login, a rate limit, an overloaded provider.
BUSY = (401, 429, 529)


@dataclass
class Run:
    model: str  # The one that was chosen, or else the harness's name.
    permissions: Permissions
    resume: str | None  # The conversation to continue.
    max_cost_usd: float | None
    # `Headless.read` fills in these two.
    conversation: str | None = None
    usage: list[Usage] = field(default_factory=list)


class Failure(NamedTuple):
    reason: str
    partial: str = ""  # As much of the answer as there is.
    cut_off: bool = False  # A limit ended the answer early.
    busy: bool = False  # Nothing is wrong with the job, and another worker may do it.


@dataclass
class Headless:
    """A command that takes a prompt on stdin and exits. By default, its output is the answer."""

    words: Sequence[str] = ()
    usage_is_cumulative: bool = False  # It reports a whole conversation's, earlier jobs included.

    def arguments(self, run: Run) -> list[str]:
        """What follows the program's name. The worker adds `--model` and its owner's arguments."""
        return list(self.words)

    def input(self, prompt: str) -> str:
        return prompt

    def read(self, output: bytes, run: Run) -> str | Failure | None:
        """Note the usage and the conversation's id in `run`, and give the answer if it has one."""
        return output.decode(errors="replace").strip()


@dataclass
class Acp:
    """A command that speaks the Agent Client Protocol."""

    words: Sequence[str]
    model_flag: str = ""  # Without one, the model is set through the protocol.


def json_lines(output: bytes) -> list[Event]:
    events = []
    for line in output.splitlines():
        with suppress(ValueError):  # Launchers and plugins print notices of their own.
            if isinstance(event := json.loads(line), dict):
                events.append(event)
    return events


def last(events: list[Event], kind: str) -> Event:
    return next((event for event in reversed(events) if event.get("type") == kind), {})


def each(events: list[Event], kind: str, key: str) -> list[Event]:
    return [event[key] for event in events if event.get("type") == kind]
