"""`swb ask`, with a stand-in for the models."""

from msgspec import json

from swb.demo.stage import Stage
from swb.planner import report
from swb.planner.shapes import Result

GOAL = "Should orders be stored in cents?"


def show(stage: Stage) -> None:
    stage.heading("One goal, planned and carried out (SIMULATED: no model is called)")
    stage.tell(f"alpha$ swb ask --simulate {GOAL!r}")
    with stage.timed("routed, planned in two waves and answered, with simulated delays"):
        asked = stage.alpha.swb("ask", "--simulate", GOAL)
    stage.expect(asked.returncode == 0, f"an answer, and got: {asked.stderr}")
    result = json.decode(asked.stdout, type=Result)
    for step in result.steps:
        stage.tell(f"{step.status}: {step.title}")
    stage.tell(report.SIMULATED)
    fetched = stage.alpha.call("tasks", parent=result.run_id)["tasks"]
    calls = sum(row.calls for row in result.spend)
    stage.expect(len(fetched) == calls, "a task in the log for each call")
    stage.tell(
        f"Its {calls} calls were real tasks, so `swb ask --resume` would pay for none again."
    )
