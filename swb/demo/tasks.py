"""A graph that fans out to sessions with different tags, and fans in again."""

from msgspec import convert

from swb.demo.stage import Stage
from swb.features.tasks import drawing
from swb.features.tasks.answers import TaskList
from swb.machine.scratch import Host
from swb.protocol.view import Line

GRAPH = [
    {"key": "spec", "title": "Specify refunds"},
    {"key": "api", "title": "Add POST /refunds", "depends_on": ["spec"], "required_all": ["write"]},
    {
        "key": "db",
        "title": "Migrate the ledger",
        "depends_on": ["spec"],
        "required_all": ["deploy"],
    },
    {"key": "notes", "title": "Write release notes", "depends_on": ["api", "db"]},
]


def show(stage: Stage) -> None:
    alpha, bravo, charlie = stage.alpha, stage.bravo, stage.charlie
    stage.heading("A graph of tasks, routed by what each session can do")
    bravo.call("heartbeat", me="api", capabilities=["write"])
    charlie.call("heartbeat", me="ops", capabilities=["deploy"])
    stage.tell("api@bravo has the tag `write`, and ops@charlie has `deploy`.")
    with stage.timed("four tasks posted, taken and completed on three hosts"):
        posted = alpha.call("task_graph", me="web", tasks=GRAPH, notify=False)
        _work(stage, alpha, "web", "spec", "Refunds are whole or partial, in cents.")
        _work(stage, charlie, "ops", "db", "Migration 0042 is applied.")
        _work(stage, bravo, "api", "api", "The endpoint is on the branch `refunds`.")
        inputs = _work(stage, alpha, "web", "notes", "Refunds are here.")
    stage.expect(len(inputs) == 2, "the last taker to get both results")
    stage.tell(f"The last taker was handed: {' '.join(inputs)}")
    tasks = convert(alpha.call("tasks", plan=posted["plan"]), TaskList).tasks
    stage.expect({task.status for task in tasks} == {"completed"}, "every task to be completed")
    for line in drawing.graph(tasks):
        stage.say(Line(f"  {line.text}", line.style))


def _work(stage: Stage, host: Host, me: str, key: str, result: str) -> list[str]:
    """Take the next task and complete it. Gives the results that came with it."""
    task = host.call("task_take", me=me, wait_seconds=30)["task"]
    stage.expect(task and task["key"] == key, f"{me} to be given the task {key!r}")
    host.call("task_update", me=me, task_id=task["task_id"], status="completed", result=result)
    return [dependency["result"] for dependency in task.get("dependencies", [])]
