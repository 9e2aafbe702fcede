"""What a module here exports as WORKLOAD: things to do to a mesh, and what must then be true."""

from swb.protocol.errors import ERRORS, SwbError
from tests.simulator.hosts import HostDown

# Every error but `internal`, which would be a bug of ours.
REFUSALS = (HostDown, *(kind for kind in ERRORS.values() if kind is not SwbError))


class Workload:
    features = ()  # Any that its hosts need beyond the replicated ones.

    def __init__(self, sim):
        self.sim = sim
        self.random = sim.random

    def actions(self):
        """Async methods, each with its weight. They run concurrently, and may be refused."""
        return {}

    def check_always(self):
        """Runs after every step."""

    async def heal(self):
        """Runs once every host is up again: what an operator would be told to do."""

    async def check_healed(self):
        """Runs once the faults have stopped, and `sim.members` are up and agree."""

    def check_ended(self):
        """Runs last, after days in which nobody read anything. Whatever expires has done so."""

    @staticmethod
    async def attempt(call):
        """A call's answer, or None if it was refused or its host was down."""
        try:
            return await call
        except REFUSALS:
            return None
