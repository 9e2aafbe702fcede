"""What goes wrong. Each fault counts itself in `sim.fired`, to show that it really happened."""

import asyncio

from swb.features.sessions.directory import MailboxUpdated
from swb.features.sessions.liveness import IDLE_MS
from swb.node.node import Node
from swb.protocol.limits import DAY_MS, HOUR_MS
from tests.simulator.hosts import Invented
from tests.simulator.workload import Workload

EXPECTED = [
    *("delay", "lost link", "one-way partition", "partition", "silent link", "relay"),
    *("crash", "crash before a commit", "crash after a commit", "full disk", "restore"),
    *("clock ahead", "clock behind", "long sleep", "pruning while away", "adopted floor"),
    *("join", "removal", "unknown event"),
    *("damaged page", "unknown field", "failed fold"),
    *("redacted message", "redacted document", "redacted task"),
    *("file copied", "spare copy", "redacted file", "rotten file"),
]


class Faults(Workload):
    def actions(self):
        harms = {
            self.delay: 1,
            self.lose_link: 2,
            self.cut_one_way: 1,
            self.partition: 1,
            self.crash: 2,
            self.crash_around_commit: 2,
            self.fill_disk: 0.5,
            self.back_up_and_restore: 1,
            self.set_clock_wrong: 1,
            self.sleep: 0.5,
            self.prune_while_away: 0.7,
            self.join: 0.7,
            self.remove: 0.3,
            self.log_unknown_event: 1,
        }
        # Each seed has only some of them: with all at once, they hide each other's bugs.
        return {harm: weight for harm, weight in harms.items() if self.random.random() < 0.6}

    def check_ended(self):
        if self.sim.passed_awake_ms < IDLE_MS / 2:
            for event, _ in self.sim.logged:
                if isinstance(event, MailboxUpdated):
                    assert event.mailbox.ended != "lapsed", f"{event} only slept"

    def _fire(self, fault, *details):
        self.sim.fired[fault] += 1
        self.sim.trace("FAULT", fault, *details)

    async def _a_while(self):
        await asyncio.sleep(self.random.choice([0.05, 0.5, 2, 12]) * self.random.uniform(1, 1.2))

    async def _cut(self, cuts):
        self.sim.network.cuts |= cuts
        await self._a_while()
        remaining = self.sim.network.cuts - cuts
        self.sim.network.heal()
        self.sim.network.cuts |= remaining

    async def delay(self):
        self.sim.network.delay_s = self.random.choice([0.001, 0.05, 0.8])
        self._fire("delay", self.sim.network.delay_s)

    async def lose_link(self):
        if pairs := list(self.sim.network.ends):
            pair = self.random.choice(pairs)
            self._fire("lost link", pair)
            self.sim.network.reset(*pair)

    async def cut_one_way(self):
        pair = tuple(self.random.sample(self.sim.hosts, 2))
        self._fire("one-way partition", pair)
        await self._cut({pair})

    async def partition(self):
        hosts = self.sim.hosts
        side = self.random.sample(hosts, self.random.randint(1, len(hosts) - 1))
        self._fire("partition", side)
        await self._cut({(a, b) for a in hosts for b in hosts if (a in side) != (b in side)})

    async def crash(self):
        host = self.sim.any_host()
        self._fire("crash", host)
        await host.stop()
        await self._a_while()
        await host.start()

    async def crash_around_commit(self):
        host = self.sim.any_host()
        host.crash_at = self.random.choice(["before a commit", "after a commit"])
        self.sim.trace("FAULT", host, "will crash", host.crash_at)
        await asyncio.sleep(2)
        host.crash_at = None
        await host.start()

    async def fill_disk(self):
        host = self.sim.any_host()
        self.sim.trace("FAULT full disk", host)
        host.disk_full = True
        await asyncio.sleep(self.random.uniform(0.1, 2))
        host.disk_full = False

    async def back_up_and_restore(self):
        host = self.sim.any_host()
        host.back_up()
        await asyncio.sleep(self.random.uniform(0.2, 4))
        if await host.restore():
            self._fire("restore", host)
            self.sim.note_restore(host)
        await host.start()

    async def set_clock_wrong(self):
        host = self.sim.any_host()
        host.clock_error_ms = self.random.choice([-1, 1]) * self.random.randint(1, 100) * HOUR_MS
        self.sim.clocks_set.append((host, host.node))
        self._fire("clock ahead" if host.clock_error_ms > 0 else "clock behind", host)

    async def sleep(self):
        """A laptop's lid shuts. It wakes to find that hours have gone by for everyone."""
        host, hosts = self.sim.any_host(), self.sim.hosts
        self._fire("long sleep", host)
        await self._cut({pair for other in hosts for pair in ((host, other), (other, host))})
        self.sim.skip_ahead(self.random.randint(1, 30) * HOUR_MS)

    async def prune_while_away(self):
        away = self.sim.any_host()
        await away.stop()
        await asyncio.sleep(self.random.uniform(0.5, 3))
        days = self.random.choice([8, 8, 31, 90])
        self.sim.trace("FAULT", away, "is away for", days, "days")
        self.sim.skip_ahead(days * DAY_MS)
        for host in self.sim.hosts:
            if host.up:
                floors = dict(host.node.log.floors)
                await self.attempt(host.run(Node.prune))
                if host.up and host.node.log.floors != floors and not away.up:
                    self._fire("pruning while away", host)
        await away.start()
        floors = away.up and dict(away.node.log.floors)
        await asyncio.sleep(0.9)  # Short of its first tick, when it might prune for itself.
        if away.up and away.node.log.floors != floors:
            self._fire("adopted floor", away)

    async def join(self):
        if host := await self.sim.add_host(self.sim.any_host()):
            self._fire("join", host)

    async def remove(self):
        # The first host stays, so that there is one view of who is left in the end.
        if len(self.sim.hosts) > 2 and not self.sim.network.walls and not self.sim.removed:
            remover = self.sim.any_host()
            # A joiner that removed its inviter before hearing of anyone else would be alone.
            if not remover.up or len(remover.node.members.all) < len(self.sim.hosts):
                return
            self.sim.removed = self.random.choice(self.sim.hosts[1:])
            await remover.call("host_remove", name=self.sim.removed.name)
            self._fire("removal", self.sim.removed, "by", remover)

    async def log_unknown_event(self):
        host = self.sim.any_host()
        if not host.upgraded:
            await host.stop()
            host.upgraded = True
            await host.start()
        event = Invented(self.random.randbytes(4).hex())
        if host.up and any(type(each).__name__ == "Novelty" for each in host.node.features):
            await host.run(lambda node: node.write(lambda: node.emit(event)))
            self._fire("unknown event", host)


WORKLOAD = Faults
PLANTED = [
    (
        "sleep counts as silence",
        "swb/node/node.py",
        "min(self._looked_ms - before_ms, LONGEST_PAUSE_MS)",
        "self._looked_ms - before_ms",
    ),
]
