"""The hosts that every step of the demo runs on, and how a step narrates and checks its work."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from swb.machine.scratch import Host
from swb.protocol.errors import SwbError
from swb.protocol.view import Block, Line


@dataclass
class Demo:
    """The sessions `web` on alpha, `api` on bravo and `ops` on charlie are registered."""

    alpha: Host
    bravo: Host
    charlie: Host
    say: Callable[[Block], None]

    @property
    def hosts(self) -> dict[str, Host]:
        """The host of each session, by the session's name."""
        return {"web": self.alpha, "api": self.bravo, "ops": self.charlie}

    def call_as(self, session: str, operation: str, /, **fields: Any) -> dict[str, Any]:
        return self.hosts[session].call(operation, me=session, **fields)

    def heading(self, text: str) -> None:
        self.say(Line(f"\n{text}", "bold"))

    def tell(self, text: str) -> None:
        self.say(f"  {text}")

    @contextmanager
    def timed(self, what: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.say(Line(f"  {what}: {(time.perf_counter() - started) * 1000:,.1f} ms", "green"))

    def expect(self, holds: object, what: str) -> None:
        if not holds:
            raise SwbError(f"The demo failed: expected {what}.")
