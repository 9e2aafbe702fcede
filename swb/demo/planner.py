"""`swb ask`, with a stand-in for the models."""

from msgspec import json

from swb.demo.context import Demo
from swb.planner import report
from swb.planner.shapes import Result

GOAL = "Should orders be stored in cents?"


def show(demo: Demo) -> None:
    demo.heading("One goal, planned and carried out (SIMULATED: no model is called)")
    demo.tell(f"alpha$ swb ask --simulate {GOAL!r}")
    with demo.timed("routed, planned in two turns and answered, with simulated delays"):
        asked = demo.alpha.swb("ask", "--simulate", GOAL)
    demo.expect(asked.returncode == 0, f"an answer, and got: {asked.stderr}")
    result = json.decode(asked.stdout, type=Result)
    for step in result.steps:
        demo.tell(f"{step.status}: {step.title}")
    demo.tell(report.SIMULATED)
    fetched = demo.alpha.call("tasks", parent=result.run_id)["tasks"]
    calls = sum(row.calls for row in result.spend)
    demo.expect(len(fetched) == calls, "a task in the log for each call")
    demo.tell(f"Its {calls} calls were real tasks, so `swb ask --resume` would pay for none again.")
