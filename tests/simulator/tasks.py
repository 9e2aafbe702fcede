"""Tasks' promises: no attempt has two holders, a task goes only to a session that suits it and
only once its inputs exist, no result is lost, and once healed all open work can be finished.
"""

import asyncio

from swb.features.tasks import Board
from swb.features.tasks.events import Granted, Opened, Reported, Stopped
from swb.features.tasks.model import OPEN
from swb.features.tasks.restore import CATCH_UP_EVERY_MS
from swb.features.tasks.snapshots import ASK_EVERY_TICKS
from swb.node.node import Node
from swb.protocol.limits import DAY_MS
from tests.simulator.workload import Workload

TAGS = ["read", "write"]


class Tasks(Workload):
    def __init__(self, sim):
        super().__init__(sim)
        self.ids = []
        self.holders = {}  # By attempt: who was told that it holds it.
        self.results = []

    def actions(self):
        return {
            self.post: 7,
            self.work: 8,
            self.race: 3,
            self.stop_waiting: 1,
            self.steer: 3,
            self.depend_on_what_others_prune: 0.4,
        }

    async def post(self):
        host, me = self.sim.any_session()
        drafts = []
        for number in range(self.random.randint(1, 4)):
            earlier = [draft["key"] for draft in drafts] + self.ids[-3:]
            needs = [each for each in earlier if self.random.random() < 0.25]
            drafts.append(
                {
                    "key": f"k{number}",
                    "title": "Work",
                    "depends_on": needs,
                    "required_all": self.random.sample(TAGS, self.random.choice([0, 0, 1])),
                    "max_attempts": self.random.choice([1, 2]),
                    "parent": earlier[0] if earlier and self.random.random() < 0.1 else None,
                }
            )
        home = self.random.choice([host, self.sim.any_host()]).name
        self.ids += (await host.call("task_graph", me=me, tasks=drafts, home=home)).task_ids

    async def _worker(self, host, tags):
        name = f"w{self.random.randbytes(4).hex()}"
        fields = {"harness": "worker", "pid": 0, "session_id": name, "name": name}
        return (await host.call("register", **fields, capabilities=tags)).agent_id

    async def _take(self, host, me, tags, count, wait_seconds):
        tasks = (await host.call("task_batch", me=me, take=count, wait_seconds=wait_seconds)).tasks
        for task in tasks:
            assert task.attempt not in self.holders, (
                f"{task} also went to {self.holders[task.attempt]}"
            )
            assert set(task.required_all) <= set(tags), f"{task} went to a session with {tags}"
            self.holders[task.attempt] = me
            self.sim.fired["task from another host"] += task.home != host.name
            assert len(task.dependencies) == len(task.depends_on), f"{task} lacks an input"
            for each in task.dependencies:
                assert each.status != "completed" or each.result.startswith(each.task_id)
        return tasks

    async def _finish(self, host, me, task, status):
        result = f"{task.task_id} {task.attempt}" if status == "completed" else None
        fields = {"task_id": task.task_id, "attempt": task.attempt, "result": result}
        await host.call("task_update", me=me, status=status, **fields)
        if result:
            self.results.append((task, result))

    async def work(self):
        host, tags = self.sim.any_host(), self.random.sample(TAGS, self.random.randint(0, 2))
        me = await self._worker(host, tags)
        count, wait_seconds = self.random.choice([1, 1, 3]), self.random.choice([0, 0.3, 2])
        for task in await self._take(host, me, tags, count, wait_seconds):
            await asyncio.sleep(self.random.choice([0, 0.05, 1]))
            status = self.random.choice([*["completed"] * 6, "failed", "pending", None])
            if status is None:
                break
            await self.attempt(self._finish(host, me, task, status))
        await host.call("end", me=me)

    async def race(self):
        await asyncio.gather(*(self.attempt(self.work()) for _ in range(3)))

    async def stop_waiting(self):
        """A taker's connection closes at some moment around its grant."""
        host = self.sim.any_host()
        me = await self._worker(host, TAGS)

        async def take_briefly(node):
            request = node.operations["task_take"][0].from_fields({"me": me, "wait_seconds": 5})
            try:
                async with asyncio.timeout(self.random.choice([0.001, 0.004, 0.01, 0.1])):
                    return (await node.call("task_take", request)).task
            except TimeoutError:
                return None

        if await host.run(take_briefly):
            await host.call("end", me=me)

    async def steer(self):
        if self.ids:
            verb = self.random.choice(["retry", "retry", "retry", "cancel", "skip", "delete"])
            task_id = self.random.choice(self.ids[-8:])
            await self.sim.any_host().call(f"task_{verb}", me="operator", task_id=task_id)
            self.sim.fired[f"task {verb}"] += 1

    async def depend_on_what_others_prune(self):
        if not self.results:
            return
        done, away = self.random.choice(self.results)[0], self.sim.any_host()
        self.sim.skip_ahead(CATCH_UP_EVERY_MS + 1)
        await asyncio.sleep(2.5)
        others = [host for host in self.sim.hosts if host is not away]
        cuts = {pair for other in others for pair in ((away, other), (other, away))}
        self.sim.network.cuts |= cuts
        try:
            fields = {"title": "Late", "depends_on": [done.task_id], "required_all": ["late"]}
            await away.call("task_create", me="operator", **fields)
            self.sim.skip_ahead(8 * DAY_MS)
            for host in others:
                await self.attempt(host.run(Node.prune))
        finally:
            remaining = self.sim.network.cuts - cuts
            self.sim.network.heal()
            self.sim.network.cuts |= remaining

    # Checks

    async def check_healed(self):
        await asyncio.sleep(ASK_EVERY_TICKS + 2)  # For pruned results to be asked for.
        await self.sim.settle()
        self._check_grants()
        self._check_results()
        await self._finish_everything()
        await self.sim.settle()
        # Not `waiting_because`, which tells what each host can reach.
        lists = [(await host.call("tasks", limit=10_000)).tasks for host in self.sim.members]
        seen = [
            {t.task_id: (t.status, t.attempt, t.result, t.reason) for t in each} for each in lists
        ]
        for other in seen[1:]:
            assert all(other[each] == seen[0][each] for each in other.keys() & seen[0].keys())

    def _check_grants(self):
        specs, running, satisfied, holders = {}, {}, set(), {}
        hosts = {host.id: host for host in self.sim.hosts}
        removed = self.sim.removed and self.sim.removed.id
        for event, origin in self.sim.logged:
            match event:
                case Opened():
                    specs[event.task] = event.spec
                case Stopped() if event.status == "skipped":
                    satisfied.add(event.task)
                case Reported() if event.outcome:
                    running = {key: each for key, each in running.items() if each != event.attempt}
                    if event.outcome == "completed":
                        satisfied.add(event.task)
                    if event.reason == "its taker had stopped waiting":
                        self.sim.fired["unwanted grant"] += 1
                        unwanted = event.attempt not in self.holders
                        assert unwanted or hosts[origin.host].restores, f"{event} was in hand"
                case Granted():
                    spec, key = specs[event.task], (event.task, event.round, origin.host)
                    holders[origin.stamp] = event.agent_id
                    assert spec.home in (origin.host, removed), f"{event} came from {origin.host}"
                    assert satisfied >= set(spec.depends_on), f"{event} came before its inputs"
                    # A restore can lose a grant that had not yet left its home.
                    if key in running and not hosts[origin.host].restores:
                        raise AssertionError(f"{event} came while {running[key]} was running")
                    running[key] = origin.stamp
                    self.sim.fired["inherited task"] += event.inherited
        assert self.holders.items() <= holders.items()

    def _check_results(self):
        if self.sim.removed or any(host.restores for host in self.sim.hosts):
            return
        board = self.sim.members[0].node.feature(Board)
        for taken, result in self.results:
            task = board.stored(taken.task_id)
            if task and task.stamp and task.round == taken.retries:
                assert (task.status, board.result(task.latest)) == ("completed", result)

    async def _finish_everything(self):
        host, tags = self.random.choice(self.sim.members), [*TAGS, "late"]
        for each in self.sim.members:
            await each.call("task_resume")  # A joiner that died half-way is never heard.
            for peer in (await each.call("peers", host=each.name, limit=1000)).peers:
                if peer.harness == "worker":
                    await each.call("end", me=peer.agent_id)
        me = await self._worker(host, tags)
        while tasks := await self._take(host, me, tags, 100, 3):
            for task in tasks:
                await self._finish(host, me, task, "completed")
        board = host.node.feature(Board)
        self.sim.fired["carried result"] += sum(bool(t.snapshots) for t in board.select("1"))
        for task in board.open.values():
            # Only a restore or a removal can lose a dependency, and the task then says so.
            lost = any(self._was_lost(board, each) for each in board.unmet.get(task.id, ()))
            assert lost, f"{task} is stuck: {board.unmet.get(task.id)}"

    def _was_lost(self, board, task_id):
        task = board.get(task_id)
        if task is None or not task.stamp:
            return bool(self.sim.removed or any(host.restores for host in self.sim.hosts))
        unmet = board.unmet.get(task_id, ()) if task.status in OPEN else ()
        return any(self._was_lost(board, each) for each in unmet)


WORKLOAD = Tasks
