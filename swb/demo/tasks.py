"""A graph that fans out to sessions with different tags, and fans in again."""

from msgspec import convert

from swb.demo.context import Demo
from swb.features.tasks.shapes import TaskList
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


def show(demo: Demo) -> None:
    demo.heading("A graph of tasks, routed by what each session can do")
    demo.call_as("api", "heartbeat", capabilities=["write"])
    demo.call_as("ops", "heartbeat", capabilities=["deploy"])
    demo.tell("api@bravo has the tag `write`, and ops@charlie has `deploy`.")
    with demo.timed("four tasks posted, taken and completed on three hosts"):
        posted = demo.call_as("web", "task_graph", tasks=GRAPH, notify=False)
        _work(demo, "web", "spec", "Refunds are whole or partial, in cents.")
        _work(demo, "ops", "db", "Migration 0042 is applied.")
        _work(demo, "api", "api", "The endpoint is on the branch `refunds`.")
        inputs = _work(demo, "web", "notes", "Refunds are here.")
    demo.expect(len(inputs) == 2, "the last taker to get both results")
    demo.tell(f"The last taker was handed: {' '.join(inputs)}")
    listed = convert(demo.alpha.call("tasks", plan=posted["plan"]), TaskList)
    statuses = {task.status for task in listed.tasks}
    demo.expect(statuses == {"completed"}, "every task to be completed")
    for line in listed.view():
        assert isinstance(line, Line)
        demo.say(Line(f"  {line.text}", line.style))


def _work(demo: Demo, me: str, key: str, result: str) -> list[str]:
    """Take the next task and complete it. Gives the results that came with it."""
    task = demo.call_as(me, "task_take", wait_seconds=30)["task"]
    demo.expect(task and task["key"] == key, f"{me} to be given the task {key!r}")
    demo.call_as(me, "task_update", task_id=task["task_id"], status="completed", result=result)
    return [dependency["result"] for dependency in task.get("dependencies", [])]
