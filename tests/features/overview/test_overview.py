"""The page's read operations, on real daemons."""

import pytest

from swb.features.mail.history import SLICE
from swb.machine.scratch import wait_linked, wait_until
from swb.protocol.errors import NotFound
from tests.harnesses.test_waking import Claude


def concerns(host, kind):
    both = host.call("overview")["concerns"] + host.call("overview_mesh")["concerns"]
    return [concern for concern in both if concern["kind"] == kind]


def bodies(page):
    return [entry["envelope"]["body"] for entry in page["entries"]]


def test_looking_shows_nothing_to_a_session(solo):
    solo.register("writer"), solo.register("reader")
    solo.call("room_create", me="writer", room="quiet")
    solo.call("room_join", me="reader", room="quiet")
    sent = [solo.call("send", from_="writer", to=to, body="unseen") for to in ("reader", "#quiet")]
    task = solo.call("task_create", me="writer", title="Read", assigned_to="reader")
    solo.call("overview_threads", session="reader")
    assert bodies(solo.call("overview_thread", thread_id=sent[0]["thread_id"])) == ["unseen"]
    assert bodies(solo.call("overview_room", room="#quiet")) == ["unseen"]
    assert solo.call("overview_task", task_id=task["task_id"])["conversation"]
    solo.call("task_delete", me="writer", task_id=task["task_id"])  # A commit after any receipt.
    assert [solo.call("status", msg_id=m["msg_id"])["state"] for m in sent] == ["arrived"] * 2


def test_the_operators_own_mail_is_shown_and_waits_for_an_ack(solo):
    solo.register("asker")
    sent = solo.call("send", from_="asker", to="operator", body="May I deploy?")
    assert [c["detail"] for c in concerns(solo, "yours")] == ["May I deploy?"]
    assert solo.call("overview_thread", thread_id=sent["thread_id"])["entries"][0]["for_you"]
    wait_until(lambda: solo.call("status", msg_id=sent["msg_id"])["state"] == "shown")
    solo.call("ack", me="operator", msg_id=sent["msg_id"])
    assert not concerns(solo, "yours")


@pytest.mark.parametrize("is_room", [False, True])
def test_a_conversation_pages_back_and_opens_around_a_message(solo, is_room):
    me = solo.register(f"pager{is_room}")
    to = solo.call("room_create", me=me, room="paged")["room"] if is_room else me
    sent = [solo.call("send", from_=me, to=to, body="0")]
    thread = {"thread_id": sent[0]["thread_id"]}
    sent += [solo.call("send", from_=me, to=to, body=str(n), **thread) for n in range(1, 10)]

    def read(**place):
        if is_room:
            return solo.call("overview_room", room=to, limit=4, **place)
        return solo.call("overview_thread", **thread, limit=4, **place)

    pages = [read()]
    while pages[-1]["earlier"]:
        pages.append(read(up_to=pages[-1]["earlier"]))
    assert ["".join(bodies(page)) for page in pages] == ["6789", "2345", "01"]
    assert [page["has_later"] for page in pages] == [False, True, True]
    assert "".join(bodies(read(around=sent[4]["msg_id"]))) == "123456"


def test_an_unknown_thread_is_an_error(solo):
    with pytest.raises(NotFound):
        solo.call("overview_thread", thread_id="0" * 26)


def test_threads_come_by_activity_and_are_found_behind_other_events(solo):
    me, other = solo.register("lister"), solo.register("bystander")
    first, *_ = (solo.call("send", from_=me, to=me, body=text) for text in "abc")
    solo.call("send", from_=me, to=me, body='d "room":"x"', thread_id=first["thread_id"])
    solo.call("send", from_=other, to=other, body=me)
    filler = [{"title": "filler"}] * (2 * SLICE)
    solo.call("task_graph", me=other, tasks=filler, notify=False)
    for sender in [solo.register(f"chatter{n}") for n in range(6)]:
        for _ in range(SLICE // 5):
            solo.call("send", from_=sender, to=other, body="filler")
    page = solo.call("overview_threads", session=me, limit=2)
    assert [row["preview"][0] for row in page["threads"]] == ["d", "c"]
    rest = solo.call("overview_threads", session=me, before=page["older"])
    assert rest["threads"][0]["preview"] == "b"
    assert rest["older"] is None


def test_a_contest_is_listed_once_for_as_long_as_it_lasts(solo):
    for name in ("one", "two", "three"):
        solo.register(name)
        solo.call("claim", me=name, subject="ENG-1")
        assert len(concerns(solo, "claim")) == (name != "one")
    solo.call("release", me="three", claim_id="ENG-1")
    (left,) = concerns(solo, "claim")
    assert "one@solo" in left["detail"] and "three@solo" not in left["detail"]
    solo.call("release", me="one", claim_id="ENG-1")
    assert not concerns(solo, "claim")


def test_only_the_task_that_broke_is_a_concern(solo):
    me = solo.register("breaker", capabilities=["breaks"])
    tasks = [
        {"key": "a", "title": "Root", "required_all": ["breaks"]},
        {"title": "Behind", "depends_on": ["a"], "assigned_to": me},
    ]
    root = solo.call("task_graph", me=me, tasks=tasks)["keys"]["a"]
    solo.call("task_take", me=me, task_id=root)
    solo.call("task_update", me=me, task_id=root, status="failed", note="no disk")
    (failed,) = concerns(solo, "task")
    assert (failed["subject"], failed["detail"]) == (root, "breaker@solo: no disk")
    solo.call("task_retry", me=me, task_id=root)
    solo.call("heartbeat", me=me, capabilities=[])
    assert not concerns(solo, "task")
    assert root in [concern["subject"] for concern in concerns(solo, "untaken")]


def test_a_spent_wake_budget_is_a_concern(mesh):
    host = mesh.add("alpha", SWB_WAKE_BUDGET="1").start()
    session, peer = Claude(host), host.register("peer")
    assert not concerns(host, "wakes")
    host.call("send", from_=peer, to=session.id, body="your turn")
    session.take_turn()
    session.run("Stop")
    (spent,) = wait_until(lambda: concerns(host, "wakes"))
    assert "wake budget spent" in spent["detail"]
    session.run("UserPromptSubmit", prompt="carry on")
    wait_until(lambda: not concerns(host, "wakes"))


def test_other_hosts_report_their_unread_mail_and_links(mesh):
    alpha, bravo, charlie = mesh.joined("alpha", "bravo", "charlie")
    api, ended = bravo.register("api"), bravo.register("ended")
    bravo.call("end", me=ended)
    alpha.wait_to_know(api, ended)
    sent = [alpha.call("send", from_="operator", to=to, body="hi") for to in (api, api, ended)]
    wait_until(lambda: alpha.call("overview_mesh")["unread"] == {api: 2, ended: 1})
    wait_until(lambda: len(alpha.call("overview_mesh")["links"]) == 3)
    assert [c["subject"] for c in concerns(alpha, "stranded")] == [sent[2]["thread_id"]]
    bravo.call("inbox", me=api)
    wait_until(lambda: alpha.call("overview_mesh")["unread"] == {ended: 1})
    wait_until(lambda: alpha.call("status", msg_id=sent[2]["msg_id"])["state"] == "arrived")

    bravo.kill()
    wait_until(lambda: len(alpha.call("overview_mesh")["links"]) == 1)
    assert not concerns(alpha, "host")
    alpha.call("send", from_="operator", to=api, body="Are you there?")
    assert "1 recent message" in concerns(alpha, "host")[0]["title"]
    wait_linked(alpha, bravo.start(), charlie)
    wait_until(lambda: not concerns(alpha, "host"))
