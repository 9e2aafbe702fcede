"""A question and its reply, and mail that outlasts a crash."""

from swb.demo.context import Demo
from swb.machine.scratch import wait_linked, wait_until


def show(demo: Demo) -> None:
    _question_and_reply(demo)
    _crash(demo)


def _question_and_reply(demo: Demo) -> None:
    alpha, bravo = demo.alpha, demo.bravo
    demo.heading("A question, and a threaded reply")
    text = "Is the /orders schema final?"
    demo.tell(f"web@alpha → api@bravo: {text}")
    with demo.timed("signed, synced to both disks and read"):
        question = alpha.call("send", from_="web", to="api", ticket="ENG-7", body=text)
        inbox = bravo.call("inbox", me="api", wait_seconds=30)["messages"]
    demo.expect([message["body"] for message in inbox] == [text], "the question at bravo")

    text = "Yes, except that `total` is now in cents."
    demo.tell(f"api@bravo → web@alpha: {text}")
    with demo.timed("the reply"):
        bravo.call("send", from_="api", to="web", in_reply_to=question["msg_id"], body=text)
        inbox = alpha.call("inbox", me="web", wait_seconds=30)["messages"]
    threads = [(message["thread_id"], message["seq"]) for message in inbox]
    demo.expect(threads == [(question["thread_id"], 2)], "the reply in the same thread")
    alpha.call("ack", me="web", msg_id=inbox[0]["msg_id"])
    demo.tell(f"The question is now {alpha.call('status', msg_id=question['msg_id'])['state']}.")


def _crash(demo: Demo) -> None:
    alpha, bravo = demo.alpha, demo.bravo
    demo.heading("bravo is killed with SIGKILL")
    bravo.kill()
    wait_until(lambda: "bravo" not in alpha.linked(), "alpha to miss bravo")
    texts = ["I switched the client to cents.", "Tests are green.", "Ready to deploy."]
    for text in texts:
        sent = alpha.call("send", from_="web", to="api", body=text)
        demo.tell(f"web@alpha → api@bravo: {text} ({sent['state']})")
    with demo.timed("bravo restarts"):
        bravo.start()
    with demo.timed("and has its mail"):
        wait_until(lambda: len(bravo.call("inbox", me="api")["messages"]) >= len(texts), "mail")
    inbox = bravo.call("inbox", me="api")["messages"]
    demo.expect([message["body"] for message in inbox] == texts, "each message once, in order")
    demo.tell(f"All {len(inbox)} arrived, once each and in order.")
    for message in inbox:
        bravo.call("ack", me="api", msg_id=message["msg_id"])
    wait_linked(alpha, bravo, demo.charlie)
