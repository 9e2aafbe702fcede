"""A room, a document that two sessions edit at once, and a search over both."""

from swb.demo.stage import Stage
from swb.machine.scratch import Host, wait_until


def show(stage: Stage) -> None:
    _room(stage)
    _document(stage)
    with stage.timed('ops@charlie searches for "rollback"'):
        hits = stage.charlie.call("search", query="rollback")["hits"]
    stage.expect({hit["kind"] for hit in hits} == {"room", "doc"}, "the post and the document")
    for hit in hits:
        stage.tell(f"{hit['kind']} {hit['title']}: {hit['snippet']}")


def _room(stage: Stage) -> None:
    members = {"web": stage.alpha, "api": stage.bravo, "ops": stage.charlie}
    stage.heading("A room, a shared document, and search")
    for name, host in members.items():
        host.call("room_create", me=name, room="#release")
    wait_until(lambda: len(stage.alpha.call("rooms")["rooms"][0]["members"]) == 3, "members")
    text = "@ops we ship at noon. Is there a rollback plan?"
    stage.tell(f"web@alpha → #release: {text}")
    with stage.timed("both other members have it, and it wakes only ops"):
        stage.alpha.call("send", from_="web", to="#release", body=text)
        for name in ("api", "ops"):
            _receive(members[name], name, text)


def _document(stage: Stage) -> None:
    bravo, charlie = stage.bravo, stage.charlie
    charlie.call("doc_put", me="ops", name="runbook", text="Deploy.")
    wait_until(lambda: bravo.call("docs")["docs"], "the runbook at bravo")
    bravo.call("doc_get", me="api", name="runbook")
    stage.tell("ops@charlie pins a runbook. Then it and api@bravo both edit version 1.")
    bravo.call("doc_put", me="api", name="runbook", text="Migrate. Deploy.")
    charlie.call("doc_put", me="ops", name="runbook", text="Deploy. Rollback: redeploy v41.")
    for name, host in (("api", bravo), ("ops", charlie)):
        _receive(host, name, "edited concurrently")
    both = charlie.call("doc_get", me="ops", name="runbook")
    texts = [version["text"] for version in (both, *both["conflicts"])]
    stage.tell(f"Both are told, and both versions are kept: {texts[0]!r} and {texts[1]!r}.")
    text = "Migrate. Deploy. Rollback: redeploy v41."
    merged = charlie.call("doc_put", me="ops", name="runbook", text=text)
    stage.expect(not merged["conflict"], "the merge to settle it")
    stage.tell(f"ops@charlie merges them as version {merged['version']}.")


def _receive(host: Host, name: str, text: str) -> None:
    def arrived() -> list[str]:
        inbox = host.call("inbox", me=name, unshown=True, wait_seconds=1)["messages"]
        return [message["msg_id"] for message in inbox if text in message["body"]]

    host.call("ack", me=name, msg_id=wait_until(arrived, f"{text!r} to reach {name}")[0])
