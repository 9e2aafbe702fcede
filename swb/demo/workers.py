"""A lead on one host starts a worker on another, once that host's owner allows it."""

from swb.demo.context import Demo
from swb.protocol.errors import Forbidden

PROFILE = """
[workers.counter]
exec = "wc -w"
dir = "~"
start_from = ["alpha"]
"""


def show(demo: Demo) -> None:
    alpha, bravo = demo.alpha, demo.bravo
    demo.heading("Workers do tasks with nobody at a keyboard")
    alpha.call("team_create", me="web", team="checkout")
    wanted = {"me": "web", "name": "counter", "host": "bravo", "profile": "counter"}
    try:
        try:
            alpha.call("team_add", **wanted)
            demo.expect(False, "bravo to refuse a worker that it has not allowed")
        except Forbidden:
            demo.tell("web asks for a worker on bravo, which refuses: its owner has allowed none.")

        with (bravo.state_dir / "config.toml").open("a") as config:
            config.write(PROFILE)
        alpha.call("team_add", **wanted)
        demo.tell("The owner allows one that runs `wc -w`. It could be a model, or Codex.")

        with demo.timed("a task from alpha, done on bravo"):
            posted = alpha.call(
                "task_create", me="web", title="count these four words", assigned_to="counter"
            )
            task = alpha.call("task_wait", task_id=posted["task_id"])["task"]
        demo.expect((task["result"] or "").strip() == "4", "the worker to count four words")
    finally:
        alpha.call("team_delete", me="web", team="checkout")
