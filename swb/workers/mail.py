"""Answering mail, one message at a time and in order."""

import asyncio
import logging
import re
from collections.abc import Sequence
from typing import Any

from ulid import ULID

from swb.protocol.errors import SwbError
from swb.protocol.limits import BODY_BYTES, WAIT_SECONDS
from swb.protocol.text import without_controls
from swb.workers.backend import Job
from swb.workers.desk import Desk, cost_in_words
from swb.workers.session import HARNESS, Session

log = logging.getLogger(__name__)

ANY_HOST = "any"
_NOTICES = "swb"
_PART_BYTES = BODY_BYTES - 40


def in_parts(text: str) -> list[str]:
    """An answer as bodies that are each small enough to send."""
    rest, parts = without_controls(text).encode(), []
    while rest:
        parts.append(rest[:_PART_BYTES].decode(errors="ignore"))
        rest = rest[len(parts[-1].encode()) :]
    if len(parts) > 1:
        return [f"[part {n} of {len(parts)}]\n{part}" for n, part in enumerate(parts, 1)]
    return parts if "".join(parts).strip() else ["[an empty answer]"]


class MailLoop:
    def __init__(self, session: Session, desk: Desk, from_hosts: Sequence[str]) -> None:
        self._session = session
        self._desk = desk
        self._from_hosts = from_hosts

    async def run(self) -> None:
        me, passed_over = self._session.agent_id, 0
        while True:
            inbox = await self._session.call(
                "inbox", me=me, limit=1, after=passed_over, wait_seconds=WAIT_SECONDS
            )
            for message in inbox["messages"]:
                try:
                    await asyncio.shield(self._desk.begin(self._handle(message)))
                except SwbError as error:
                    log.warning("Can't answer %s: %s", message["msg_id"], error)
                    passed_over = inbox["next_after"]

    async def _handle(self, message: dict[str, Any]) -> None:
        """Mail that is not answered stays in the inbox, for this worker's next start."""
        sender, me = message["from"], self._session.agent_id
        host = sender.split(":")[1]
        if not self._asks_for_an_answer(message):
            await self._session.call("ack", me=me, msg_id=message["msg_id"])
            return
        if ANY_HOST in self._from_hosts or host.lower() in self._from_hosts:
            job = Job(message["body"], agent_id=me)
            ending = await self._desk.perform(job, sender)
            log.info("Mail from %s: %s%s", sender, ending.status, cost_in_words(job))
            remark = f"[{ending.note}]" if ending.note else ""
            answer = "\n\n".join(filter(None, [remark, ending.result]))
        else:
            answer = (
                f"[This worker takes work only from {', '.join(self._from_hosts)}. "
                f"Its owner can add --from {host}.]"
            )
        for part in in_parts(answer):
            await self._session.call(
                "send",
                from_=me,
                to=sender,
                body=part,
                ticket=message["ticket"],
                in_reply_to=message["msg_id"],
                msg_id=str(ULID()),
            )

    def _asks_for_an_answer(self, message: dict[str, Any]) -> bool:
        harness = message["from"].partition(":")[0]
        # Two workers would answer each other's answers for ever.
        if harness == _NOTICES or (harness == HARNESS and "in_reply_to" in message):
            return False
        mention = rf"(?<!\w)@{re.escape(self._desk.folder.name)}(?![\w-])"
        return "room" not in message or bool(re.search(mention, message["body"], re.IGNORECASE))
