"""`swb demo --ui`: keeps the demo's hosts up, with scripted sessions that answer the page."""

import shlex
import time
from contextlib import suppress

from msgspec import json

from swb.dashboard import open_on_desktop
from swb.demo.scene import Scene
from swb.demo.stage import Stage
from swb.protocol.errors import SwbError
from swb.protocol.view import Line

ANSWERING = ["web", "api", "ops", "review"]
LOOK_EVERY_S = 0.5
TASK_S = 6


def show(stage: Stage) -> None:
    stage.heading("The dashboard")
    stage.tell("The sessions are scripted, and their models and costs are made up.")
    scene = Scene(stage)
    scene.play()
    url = json.decode(stage.alpha.request("POST", "/ui/link")[1])["url"]
    stage.say(Line(f"\n  {url}\n", "bold"))
    stage.tell("Write to a session, post a task, or retry the one that failed.")
    stage.tell(f"For another link: SWB_STATE_DIR={shlex.quote(str(stage.alpha.state_dir))} swb ui")
    with suppress(KeyboardInterrupt):
        stage.tell("Ctrl-C ends the demo.")
        open_on_desktop(url)
        started: dict[str, float] = {}
        while True:
            for name in ANSWERING:
                # Whoever is exploring may cancel a task under us, or stop a host.
                with suppress(SwbError):
                    _answer_the_operator(scene, name)
                    _work(scene, name, started)
            time.sleep(LOOK_EVERY_S)


def _answer_the_operator(scene: Scene, name: str) -> None:
    for message in scene.act(name, "inbox", unshown=True)["messages"]:
        is_called = "room" not in message or f"@{name}" in message["body"]
        if message["from"].startswith("operator:") and is_called:
            scene.hosts[name].call(
                "send",
                from_=name,
                to=message.get("room", message["from"]),
                in_reply_to=message["msg_id"],
                body="Got it. I am only a script, so that is all I can say.",
            )


def _work(scene: Scene, name: str, started: dict[str, float]) -> None:
    scene.act(name, "task_take")
    for task in scene.hosts[name].call("tasks", assigned_to=name, status="in_progress")["tasks"]:
        if time.monotonic() - started.setdefault(task["attempt"], time.monotonic()) > TASK_S:
            done = {"status": "completed", "result": "Done, by a script."}
            scene.act(name, "task_update", task_id=task["task_id"], **done)
