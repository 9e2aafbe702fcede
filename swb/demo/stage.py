"""What each step of the demo is handed."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from swb.machine.scratch import Host, Mesh
from swb.protocol.errors import SwbError
from swb.protocol.view import Block, Line


@dataclass
class Stage:
    """The sessions `web` on alpha, `api` on bravo and `ops` on charlie are registered."""

    mesh: Mesh
    alpha: Host
    bravo: Host
    charlie: Host
    say: Callable[[Block], None]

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
