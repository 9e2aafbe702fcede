"""One session's backlog costs the others nothing, counted in SQLite's steps and not in time."""

from swb.bench.stores import offline
from swb.features.mail import Mail
from swb.features.mail.shapes import Ack, ReadInbox, Send
from swb.features.sessions import Sessions
from swb.features.sessions.shapes import Register


def test_a_backlog_adds_no_work_to_anyone_elses_send_inbox_or_ack(tmp_path, monkeypatch):
    monkeypatch.setattr("swb.node.node.TICK_S", 3600)  # Background work would be counted too.
    costs = []

    async def exchange(node):
        mail, steps = node.feature(Mail), []
        node.log.db.set_progress_handler(lambda: steps.append(1), 1)
        sent = await mail.send(Send("a", "b", "hello"))
        assert len((await mail.inbox(ReadInbox("b"))).messages) == 1
        await mail.ack(Ack("b", sent.msg_id))
        node.log.db.set_progress_handler(None, 1)
        costs.append(len(steps))

    async def before_and_after(node):
        mail, sessions = node.feature(Mail), node.feature(Sessions)
        for name in ("a", "b", "hoarder"):
            await sessions.register(Register("test", name, 0, name=name))
        await exchange(node)
        sender = sessions.caller("a")
        await node.write(
            lambda: [mail.outbox.post(sender, Send("a", "hoarder", "x")) for _ in range(12_000)]
        )
        await exchange(node)

    offline(tmp_path, "solo", before_and_after)
    assert costs[1] < 1.5 * costs[0]
