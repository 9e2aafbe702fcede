"""Three hosts race for one ticket."""

from concurrent.futures import ThreadPoolExecutor

from swb.demo.context import Demo

TICKET = "ENG-7"


def show(demo: Demo) -> None:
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
    demo.call_as(winners[0], "release", claim_id=TICKET)
