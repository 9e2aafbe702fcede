"""Three hosts race for one ticket, and the winner hands it on."""

from concurrent.futures import ThreadPoolExecutor

from swb.demo.context import Demo

TICKET = "ENG-7"


def show(demo: Demo) -> None:
    winner = _race(demo)
    _hand_over(demo, winner, next(name for name in demo.hosts if name != winner))


def _race(demo: Demo) -> str:
    demo.heading(f"Three sessions claim {TICKET} at once, with no server to referee")
    hosts, wanted = demo.hosts, {"subject": TICKET, "exclusive": True}
    with demo.timed("all three have their answer"), ThreadPoolExecutor(len(hosts)) as pool:
        claims = pool.map(lambda name: demo.call_as(name, "claim", **wanted), hosts)
        answers = dict(zip(hosts, claims, strict=True))
    for name, answer in answers.items():
        holders = ", ".join(claim["holder_name"] for claim in answer["held_by"])
        verdict = f"refused, held by {holders}" if holders else f"granted, {answer['certainty']}"
        demo.tell(f"{name}@{hosts[name].name}: {verdict}")
    winners = [name for name, answer in answers.items() if answer["outcome"] == "recorded"]
    demo.expect(len(winners) == 1, "one winner")
    return winners[0]


def _hand_over(demo: Demo, giver: str, receiver: str) -> None:
    demo.heading(f"{giver} hands {TICKET} to {receiver}")
    note = "The fix is on branch eng-7. The tests remain."
    with demo.timed("offered and accepted"):
        offer = demo.call_as(giver, "handoff", claim_id=TICKET, to=receiver, note=note)
        taken = demo.call_as(receiver, "claim", handoff_id=offer["handoff_id"])
    demo.expect(taken.get("note") == note, "the claim and its note to move together")
    demo.tell(f"{receiver}@{demo.hosts[receiver].name} holds it, with the note: {note}")
    demo.call_as(receiver, "release", claim_id=TICKET)
    for name in (giver, receiver):
        for notice in demo.call_as(name, "inbox")["messages"]:
            demo.call_as(name, "ack", msg_id=notice["msg_id"])
