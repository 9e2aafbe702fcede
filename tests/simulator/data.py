"""A damaged page costs only what was on it, and hosts of two versions end with equal tables."""

import asyncio

from swb.features.hosts import Storage
from swb.log.losses import LOSS, Loss
from swb.protocol.limits import DAY_MS, KEEP_FINISHED_DAYS
from tests.simulator.hosts import PAGE_BYTES, Invented
from tests.simulator.older import UNFOLDABLE
from tests.simulator.workload import Workload


class Data(Workload):
    def __init__(self, sim):
        super().__init__(sim)
        self.damaged = None
        self.lost = []  # The origins of the events that it took.
        self.had_copies = self.took_only_copy = False

    def actions(self):
        harms = {self.damage_page: 1, self.run_two_versions: 0.5}
        return {harm: weight for harm, weight in harms.items() if self.random.random() < 0.4}

    async def damage_page(self):
        # Twice, or behind a relay, a loss may have to wait for the operator.
        if self.damaged or self.sim.network.walls:
            return
        host = self.damaged = self.sim.any_host()
        unshared = self.random.random() < 0.3 and await self._write_unshared(host)
        await host.stop()
        if host.node:  # Something started it again meanwhile.
            return
        page = self.random.choice(host.pages(only_log=self.random.random() < 0.8))
        place = host.path.read_bytes().rfind(unshared) if unshared else -1
        page = page if place < 0 else place // PAGE_BYTES + 1
        self.lost = host.damage(page)
        self.sim.fired["damaged page"] += 1
        self.sim.trace("FAULT damaged page", page, host, self.lost)
        others = [each.heads for each in self.sim.hosts if each is not host]
        self.had_copies = all(any(h.get(s, 0) >= seq for h in others) for s, seq, _ in self.lost)
        self.took_only_copy = place >= 0 and not self.had_copies
        # It starts alone, and must not conclude that nobody has what it lacks.
        cuts = {(other, host) for other in self.sim.hosts} - self.sim.network.cuts
        self.sim.network.cuts |= cuts
        await host.start()
        await asyncio.sleep(self.random.choice([0, 1.5]))
        remaining = self.sim.network.cuts - cuts
        self.sim.network.heal()
        self.sim.network.cuts |= remaining

    async def _write_unshared(self, host):
        """Store an event that no other host hears of. Gives some of its bytes."""
        body = self.random.randbytes(8).hex()
        cuts = {(host, other) for other in self.sim.hosts} - self.sim.network.cuts
        self.sim.network.cuts |= cuts
        await self.attempt(host.call("send", from_="operator", to="operator", body=body))
        host.power_off()
        for other in self.sim.hosts:
            self.sim.network.reset(host, other)
        self.sim.network.cuts -= cuts
        return body.encode()

    async def run_two_versions(self):
        old, new = self.random.sample(self.sim.hosts, 2)
        for host, change in ((new, "upgraded"), (old, "has_older_novelty")):
            if not host.upgraded and not getattr(host, change):
                await host.stop()
                setattr(host, change, True)
                await host.start()
        word = self.random.choice(["", UNFOLDABLE]) + self.random.randbytes(4).hex()
        if new.up and any(type(each).__name__ == "Novelty" for each in new.node.features):
            await new.run(lambda node: node.write(lambda: node.emit(Invented(word, "new"))))
            self.sim.fired["unknown field"] += 1
            await asyncio.sleep(0.3)

    def check_always(self):
        for host in self.sim.hosts:
            if host.up and any(type(f).__name__ == "OlderNovelty" for f in host.node.features):
                words = [word for (word,) in host.node.log.db.execute("SELECT word FROM novelties")]
                assert UNFOLDABLE not in "".join(words), f"{host} kept half of a failed fold"

    async def heal(self):
        """A joiner that died half-way is a member that never says what it holds."""
        host = self.damaged
        if not (host and host.node.log.missing):
            return
        await asyncio.sleep(20)
        never_joined = set(host.node.refill.unheard()) - {each.id for each in self.sim.hosts}
        if never_joined and host.node.log.missing:
            assert host.node.members.name(min(never_joined)) in (await host.call("storage")).loss
            await host.call("storage_acknowledge")
            self.lost = []

    async def check_healed(self):
        for host in self.sim.members:
            assert not host.node.feature(Storage).report().failures
        host = self.damaged
        if host not in self.sim.members or not self.lost:
            return
        assert not host.node.log.missing, f"{host} still waits for {host.node.log.missing}"
        reported = (host.node.log.local(LOSS, Loss) or Loss()).events
        if self.took_only_copy and host.restores == 1:  # A restore takes the report with it.
            assert reported, f"{host} says nothing of its loss"
            self.sim.fired["reported loss"] += 1
        # A restore or a removal may take another host's only copy.
        if self.sim.removed or sum(each.restores for each in self.sim.hosts) > 1:
            return
        assert not (reported and self.had_copies), f"{host} gave up what another host held"
        if self.sim.now_ms() < KEEP_FINISHED_DAYS * DAY_MS:
            gone = set(self.lost) - host.events().keys()
            assert len(gone) == reported, f"{host} lost {gone}, and reports {reported}"
        self.sim.fired["refill"] += not reported


WORKLOAD = Data
PLANTED = [
    (
        "a salvage takes a lost event for a pruned one",
        "swb/log/salvage.py",
        "self._note_missing(place, [position], None)",
        "self._note_pruned(*place)",
    ),
    (
        "a host gives up on lost events before it has heard from every member",
        "swb/node/refill.py",
        "and not self.unheard()",
        "",
    ),
    (
        "refilled mail stays behind its reader's cursor",
        "swb/log/losses.py",
        "log.renumber(from_id)",
        "pass",
    ),
    (
        "a loss is not reported",
        "swb/log/losses.py",
        "loss.events += count_missing(log)",
        "pass",
    ),
    (
        "an upgrade that adds a field refolds nothing",
        "swb/log/projection.py",
        "json.encode([schemas, sorted(code)])",
        "json.encode(schemas)",
    ),
    (
        "a failed fold is not undone",
        "swb/log/failures.py",
        "raise self._leave_out(method, origin.stamp, error) from error",
        "self._leave_out(method, origin.stamp, error)",
    ),
]
