"""The order of the demo."""

import time
from collections.abc import Callable

from swb.demo import claims, dashboard, mail, planner, rooms, tasks, workers
from swb.demo.stage import Stage
from swb.machine.scratch import Mesh
from swb.protocol.errors import SwbError
from swb.protocol.view import Block, Line

# Each has a `show(stage)`.
STEPS = [mail, claims, rooms, tasks, workers, planner]


def run(say: Callable[[Block], None], *, ui: bool) -> None:
    say(Line("Three hosts start, in a temporary folder and on loopback only", "bold"))
    started = time.perf_counter()
    try:
        with Mesh() as mesh:
            alpha, bravo, charlie = hosts = mesh.joined("alpha", "bravo", "charlie")
            stage = Stage(mesh, alpha, bravo, charlie, say)
            stage.tell("bravo joined through alpha, and charlie through bravo. All are linked.")
            sessions = [
                alpha.register("web", "claude", summary="checkout page"),
                bravo.register("api", "codex", summary="orders endpoint"),
                charlie.register("ops", "opencode", summary="staging deploy"),
            ]
            for host in hosts:
                host.wait_to_know(*sessions)
            stage.tell("Each has a scripted session: web@alpha, api@bravo and ops@charlie.")
            for step in STEPS:
                step.show(stage)
            stage.heading(f"Every step passed, in {time.perf_counter() - started:.1f} s.")
            if ui:
                dashboard.show(stage)
    except TimeoutError as error:
        raise SwbError(f"The demo failed: {error}.") from None
    say("The hosts are stopped and their files deleted. Next: `swb up`.")
