"""A question and its reply, and mail that outlasts a crash."""

from swb.demo.stage import Stage
from swb.machine.scratch import wait_linked, wait_until


def show(stage: Stage) -> None:
    _question_and_reply(stage)
    _crash(stage)


def _question_and_reply(stage: Stage) -> None:
    alpha, bravo = stage.alpha, stage.bravo
    stage.heading("A question, and a threaded reply")
    text = "Is the /orders schema final?"
    stage.tell(f"web@alpha → api@bravo: {text}")
    with stage.timed("signed, synced to both disks and read"):
        question = alpha.call("send", from_="web", to="api", ticket="ENG-7", body=text)
        inbox = bravo.call("inbox", me="api", wait_seconds=30)["messages"]
    stage.expect([message["body"] for message in inbox] == [text], "the question at bravo")

    text = "Yes, except that `total` is now in cents."
    stage.tell(f"api@bravo → web@alpha: {text}")
    with stage.timed("the reply"):
        bravo.call("send", from_="api", to="web", in_reply_to=question["msg_id"], body=text)
        inbox = alpha.call("inbox", me="web", wait_seconds=30)["messages"]
    threads = [(message["thread_id"], message["seq"]) for message in inbox]
    stage.expect(threads == [(question["thread_id"], 2)], "the reply in the same thread")
    alpha.call("ack", me="web", msg_id=inbox[0]["msg_id"])
    stage.tell(f"The question is now {alpha.call('status', msg_id=question['msg_id'])['state']}.")


def _crash(stage: Stage) -> None:
    alpha, bravo = stage.alpha, stage.bravo
    stage.heading("bravo is killed with SIGKILL")
    bravo.kill()
    wait_until(lambda: "bravo" not in alpha.linked(), "alpha to miss bravo")
    texts = ["I switched the client to cents.", "Tests are green.", "Ready to deploy."]
    for text in texts:
        sent = alpha.call("send", from_="web", to="api", body=text)
        stage.tell(f"web@alpha → api@bravo: {text} ({sent['state']})")
    with stage.timed("bravo restarts"):
        bravo.start()
    with stage.timed("and has its mail"):
        wait_until(lambda: len(bravo.call("inbox", me="api")["messages"]) >= len(texts), "mail")
    inbox = bravo.call("inbox", me="api")["messages"]
    stage.expect([message["body"] for message in inbox] == texts, "each message once, in order")
    stage.tell(f"All {len(inbox)} arrived, once each and in order.")
    for message in inbox:
        bravo.call("ack", me="api", msg_id=message["msg_id"])
    wait_linked(alpha, bravo, stage.charlie)
