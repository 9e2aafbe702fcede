"""Three hosts race for one ticket, and the winner hands it on."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from swb.demo.stage import Stage
from swb.machine.scratch import Host

TICKET = "ENG-7"


def show(stage: Stage) -> None:
    hosts = {"web": stage.alpha, "api": stage.bravo, "ops": stage.charlie}
    winner = _race(stage, hosts)
    _hand_over(stage, hosts, winner, next(name for name in hosts if name != winner))


def _race(stage: Stage, hosts: dict[str, Host]) -> str:
    stage.heading(f"Three sessions claim {TICKET} at once, with no server to referee")

    def claim(name: str) -> dict[str, Any]:
        return hosts[name].call("claim", me=name, subject=TICKET, exclusive=True)

    with stage.timed("all three have their answer"), ThreadPoolExecutor(len(hosts)) as pool:
        answers = dict(zip(hosts, pool.map(claim, hosts), strict=True))
    for name, answer in answers.items():
        holders = ", ".join(claim["holder_name"] for claim in answer["held_by"])
        verdict = f"refused, held by {holders}" if holders else f"granted, {answer['certainty']}"
        stage.tell(f"{name}@{hosts[name].name}: {verdict}")
    winners = [name for name, answer in answers.items() if answer["outcome"] == "recorded"]
    stage.expect(len(winners) == 1, "one winner")
    return winners[0]


def _hand_over(stage: Stage, hosts: dict[str, Host], giver: str, receiver: str) -> None:
    stage.heading(f"{giver} hands {TICKET} to {receiver}")
    note = "The fix is on branch eng-7. The tests remain."
    with stage.timed("offered and accepted"):
        offer = hosts[giver].call("handoff", me=giver, claim_id=TICKET, to=receiver, note=note)
        taken = hosts[receiver].call("claim", me=receiver, handoff_id=offer["handoff_id"])
    stage.expect(taken.get("note") == note, "the claim and its note to move together")
    stage.tell(f"{receiver}@{hosts[receiver].name} holds it, with the note: {note}")
    hosts[receiver].call("release", me=receiver, claim_id=TICKET)
    for name in (giver, receiver):
        for notice in hosts[name].call("inbox", me=name)["messages"]:
            hosts[name].call("ack", me=name, msg_id=notice["msg_id"])
