"""Answering mail, one message at a time and in order."""

import asyncio
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ulid import ULID

from swb.features.sessions import NOTICES
from swb.protocol.attachments import File
from swb.protocol.envelope import Envelope
from swb.protocol.errors import SwbError
from swb.protocol.limits import BODY_BYTES, WAIT_SECONDS
from swb.protocol.tags import FROM, takes_work_from
from swb.protocol.text import duration, one_line, without_controls
from swb.workers import files, prompt
from swb.workers.backend import Job, Withdrawn
from swb.workers.runner import JobOutcome, JobRunner, cost_in_words, if_watched
from swb.workers.session import HARNESS, RetryingSession

log = logging.getLogger(__name__)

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


@dataclass
class MailLoop:
    session: RetryingSession
    runner: JobRunner
    from_hosts: Sequence[str]

    async def run(self) -> None:
        after = 0  # Moves only past a message that can't be answered, and so stays in the inbox.
        while True:
            # Only a look, since the message may have to wait for a task to end.
            inbox = await self.session.inbox(
                limit=1, after=after, wait_seconds=WAIT_SECONDS, peek=True
            )
            for message in inbox.messages:
                handling = self._handle(
                    message, inbox.next_after, inbox.files.get(message.msg_id, [])
                )
                try:
                    await asyncio.shield(self.runner.track(handling))
                except Withdrawn:
                    log.info("Dropped %s, which left the inbox while it waited.", message.msg_id)
                except SwbError as error:
                    log.warning("Can't answer %s: %s", message.msg_id, error)
                    after = inbox.next_after

    async def _handle(self, message: Envelope, position: int, attached: list[File]) -> None:
        """Mail that is not answered stays in the inbox, for this worker's next start."""
        sender, host = message.from_, message.from_.split(":")[1]
        if sender.startswith(f"{NOTICES}:"):
            log.info("Notice %s%s", message.msg_id, if_watched(one_line(message.body, 500)))
        if not self._asks_for_an_answer(message):
            await self.session.ack(message.msg_id)
            return
        if takes_work_from([FROM + name for name in self.from_hosts], host):
            job = Job(message.body, agent_id=self.session.agent_id, files=attached)
            job.on_start = partial(self._show, job, message.msg_id, position)
            outcome = await self._add_files(job, message) or await self.runner.start(job, sender)
            log.info("Mail from %s: %s%s", sender, outcome.status, cost_in_words(job.usage))
            remark = f"[{outcome.note}]" if outcome.note else ""
            answer = "\n\n".join(filter(None, [remark, outcome.result]))
        else:
            answer = (
                f"[This worker takes work only from {', '.join(self.from_hosts)}. "
                f"Its owner can add --from {host}.]"
            )
        for part in in_parts(answer):
            # Not `reply`, which would answer a room's post in the room, and takes no `msg_id`.
            await self.session.send(
                sender, part, message.ticket, in_reply_to=message.msg_id, msg_id=str(ULID())
            )

    async def _add_files(self, job: Job, message: Envelope) -> JobOutcome | None:
        try:
            await files.fetch(self.session, message.msg_id, job.files)
            if job.files and not self.runner.backend.is_program:
                inputs = await asyncio.to_thread(files.as_inputs, job.files)
                job.prompt = prompt.with_inputs(job.prompt, inputs)
        except (SwbError, OSError) as error:
            return JobOutcome("failed", note=f"Its files can't be had: {error}")
        return None

    async def _show(self, job: Job, msg_id: str, position: int) -> None:
        """Look again, since mail can expire while it waits, and its sender is told to resend it."""
        inbox = await self.session.inbox(limit=1, after=position - 1, peek=True)
        if msg_id not in (message.msg_id for message in inbox.messages):
            raise Withdrawn
        if (age_s := inbox.ages.get(msg_id)) and not self.runner.backend.is_program:
            job.prompt = f"[This was sent {duration(age_s)} ago.]\n{job.prompt}"
        await self.session.shown(msg_id)

    def _asks_for_an_answer(self, message: Envelope) -> bool:
        harness = message.from_.partition(":")[0]
        # Two workers would answer each other's answers for ever. A gateway's reply is for the job
        # that asked.
        if harness == NOTICES or (harness in (HARNESS, "gateway") and message.in_reply_to):
            return False
        mention = rf"(?<!\w)@{re.escape(self.runner.folder.name)}(?![\w-])"
        return not message.room or bool(re.search(mention, message.body, re.IGNORECASE))
