"""Teams' promises: once healed every order has been carried out, a team is led by whoever has its
lead's name, and someone alive has been told of each worker that is wanted and isn't running.
"""

import asyncio

from swb.features.sessions import Directory
from swb.features.teams import FEATURES
from swb.features.teams.launcher import Launcher
from swb.features.teams.roster import Outcome, TeamRoster
from swb.protocol.errors import InvalidArgument, StorageFull
from swb.protocol.limits import MINUTE_MS
from tests.simulator.tasks import let_stalls_last, succeed, told_the_living
from tests.simulator.workload import Workload


class PretendLauncher(Launcher):
    """A worker is only a session. The model named "broken" never starts."""

    def _running(self, member):
        return self._roster.worker(member)

    async def _call(self, name, /, **fields):
        await self.node.call(name, self.node.operations[name][0].from_fields(fields))

    async def _start(self, member):
        await asyncio.sleep(0.3)
        if member.model == "broken":
            raise InvalidArgument("It has no key.")
        fields = {"harness": "teammate", "pid": 0, "session_id": member.id, "name": member.name}
        await self._call("register", **fields, capabilities=[member.tag, "team:crew"])
        return Outcome(member.id, member.order)

    async def _stop(self, member):
        if worker := self._running(member):
            await self._call("end", me=worker.agent_id)
        return Outcome(member.id, member.order)


class Teams(Workload):
    features = tuple(PretendLauncher if each is Launcher else each for each in FEATURES)

    def __init__(self, sim):
        super().__init__(sim)
        self.leads = {}  # By host: the name of its team's lead.
        self.workers = []  # Each with its lead's host and its own.
        self.refused = set()  # Workers whose lead had the error as its answer.

    def actions(self):
        return {self.add: 1.5, self.order: 1, self.kill: 1, self.change_lead: 0.5}

    async def add(self):
        host, target = self.sim.any_host(), self.sim.any_host()
        if host not in self.leads:
            await succeed(host, "boss")
            await host.call("team_create", me="boss", team="crew")
            self.leads[host] = "boss"
        name = f"mate-{self.random.randbytes(3).hex()}"
        self.workers.append((name, host, target))
        model = self.random.choice(["fine", "fine", "broken"])
        await self._order(host, "team_add", name, host=target.name, model=model)

    async def order(self):
        if self.workers:
            name, host, _ = self.random.choice(self.workers)
            await self._order(host, self.random.choice(["team_remove", "team_revive"]), name)

    async def _order(self, at, operation, name, **fields):
        try:
            await at.call(operation, me="boss", name=name, **fields)
        except (InvalidArgument, StorageFull):
            self.refused.add(name)
        self.sim.fired["team order"] += 1

    async def kill(self):
        if self.workers:
            name, _, host = self.random.choice(self.workers)
            await host.call("end", me=name)
            self.sim.fired["dead teammate"] += 1

    async def change_lead(self):
        if self.leads:
            await succeed(self.random.choice(list(self.leads)), "boss")

    async def check_healed(self):
        if not self.workers:
            return
        await asyncio.sleep(2)  # For a host to try again what a full disk refused.
        await self.sim.settle()
        await let_stalls_last(self.sim, MINUTE_MS)
        for host in self.sim.members:
            roster, directory = host.node.feature(TeamRoster), host.node.feature(Directory)
            for team in [each for each in roster.teams.values() if each.id.startswith(host.id)]:
                lead = directory.mailboxes.get(team.lead)
                assert not lead or directory.last_successor(lead) == lead, (
                    f"{team} kept its old lead"
                )
                for member in roster.members_of(team):
                    state = roster.state(member)
                    assert state not in ("starting", "stopping"), f"{member} has no outcome"
                    if member.wanted and state != "running" and member.name not in self.refused:
                        told = told_the_living(self.sim, "Worker", member.name)
                        assert told, f"nobody was told that {member} is {state}"


WORKLOAD = Teams
PLANTED = [
    (
        "nobody is told of a dead teammate",
        "swb/features/teams/watch.py",
        'if state == "dead":',
        "if False:",
    ),
    (
        "a team stays with a lead that has a successor",
        "swb/features/teams/feature.py",
        "self.node.emit(TeamSet(replace(team, lead=lead.id)))",
        "pass",
    ),
    (
        "an order's outcome is dropped when the disk is full",
        "swb/features/teams/launcher.py",
        "await asyncio.sleep(RETRY_S)",
        "return",
        "teams",
        "faults",
    ),
]
