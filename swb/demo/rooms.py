"""A room, a document that two sessions edit at once, and a search over both."""

from functools import partial

from swb.demo.context import Demo
from swb.machine.scratch import wait_until


def show(demo: Demo) -> None:
    _room(demo)
    _document(demo)
    with demo.timed('ops@charlie searches for "rollback"'):
        hits = demo.charlie.call("search", query="rollback")["hits"]
    demo.expect({hit["kind"] for hit in hits} == {"room", "doc"}, "the post and the document")
    for hit in hits:
        demo.tell(f"{hit['kind']} {hit['title']}: {hit['snippet']}")


def _room(demo: Demo) -> None:
    demo.heading("A room, a shared document, and search")
    for name in demo.hosts:
        demo.call_as(name, "room_create", room="#release")
    wait_until(lambda: len(demo.alpha.call("rooms")["rooms"][0]["members"]) == 3, "members")
    text = "@ops we ship at noon. Is there a rollback plan?"
    demo.tell(f"web@alpha → #release: {text}")
    with demo.timed("both other members have it, and it wakes only ops"):
        demo.alpha.call("send", from_="web", to="#release", body=text)
        _receive(demo, text)


def _document(demo: Demo) -> None:
    bravo, charlie = demo.bravo, demo.charlie
    charlie.call("doc_put", me="ops", name="runbook", text="Deploy.")
    wait_until(lambda: bravo.call("docs")["docs"], "the runbook at bravo")
    bravo.call("doc_get", me="api", name="runbook")
    demo.tell("ops@charlie pins a runbook. Then it and api@bravo both edit version 1.")
    bravo.call("doc_put", me="api", name="runbook", text="Migrate. Deploy.")
    charlie.call("doc_put", me="ops", name="runbook", text="Deploy. Rollback: redeploy v41.")
    _receive(demo, "edited concurrently")
    both = charlie.call("doc_get", me="ops", name="runbook")
    texts = [version["text"] for version in (both, *both["conflicts"])]
    demo.tell(f"Both are told, and both versions are kept: {texts[0]!r} and {texts[1]!r}.")
    text = "Migrate. Deploy. Rollback: redeploy v41."
    merged = charlie.call("doc_put", me="ops", name="runbook", text=text)
    demo.expect(not merged["conflict"], "the merge to settle it")
    demo.tell(f"ops@charlie merges them as version {merged['version']}.")


def _receive(demo: Demo, text: str) -> None:
    """Wait until api and ops each have a message with this text, and ack it."""

    def arrived(name: str) -> list[str]:
        inbox = demo.call_as(name, "inbox", unshown=True, wait_seconds=1)["messages"]
        return [message["msg_id"] for message in inbox if text in message["body"]]

    for name in ("api", "ops"):
        msg_id, *_ = wait_until(partial(arrived, name), f"{text!r} to reach {name}")
        demo.call_as(name, "ack", msg_id=msg_id)
