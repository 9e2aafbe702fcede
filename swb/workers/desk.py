"""Where tasks and mail meet the back end: slots, the time limit, conversations and secrets."""

import asyncio
import logging
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, Literal

from swb.protocol.usage import total_tokens, total_usd
from swb.workers.backend import MAX_RESULT_BYTES, Backend, CutOff, Job, JobFailed, Unavailable
from swb.workers.folder import WorkerFolder
from swb.workers.keys import Redactor

log = logging.getLogger(__name__)

NOTE_CHARACTERS = 1000


@dataclass
class Ending:
    status: Literal["completed", "failed", "pending"]
    result: str = ""
    note: str = ""


class Desk:
    def __init__(
        self,
        backend: Backend,
        folder: WorkerFolder,
        concurrency: int,
        timeout_s: float | None,
        conversation: str | None,
    ) -> None:
        self.backend = backend
        self.folder = folder
        self.concurrency = concurrency
        self.under_way: set[asyncio.Task[None]] = set()
        """Each runs from taking a task or message to reporting on it."""
        self._timeout_s = timeout_s
        self._conversation = conversation
        self._slots = asyncio.Semaphore(concurrency)
        self._performing: set[asyncio.Task[Ending]] = set()
        self._cleared = False
        self._redact = Redactor()

    def begin(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self.under_way.add(task)
        task.add_done_callback(self.under_way.discard)
        return task

    def perform(self, job: Job, peer: str) -> asyncio.Task[Ending]:
        """Start a job for the session `peer`. It is cancelled if the worker stops first."""
        performing = asyncio.create_task(self._perform(job, peer))
        self._performing.add(performing)
        performing.add_done_callback(self._performing.discard)
        if self._cleared:
            performing.cancel()
        return performing

    async def clear(self) -> None:
        """End the jobs, and wait for what became of them to be reported."""
        self._cleared = True
        for performing in self._performing:
            if not performing.cancelling():
                performing.cancel()
        await asyncio.gather(*self.under_way, return_exceptions=True)

    async def _perform(self, job: Job, peer: str) -> Ending:
        harness, host, _pid, session_id = peer.split(":")
        label = self._conversation or f"{harness}:{host}:{session_id}"
        # One kind of back end can't read another's conversation.
        key = f"{type(self.backend).__name__} {label}"
        async with self._slots:
            if self._conversation or job.task is None:
                job.conversation = self.folder.conversation(key)
            try:
                ending = Ending("completed", await self._answer(job))
            except Unavailable as error:
                return Ending("pending", note=self._note(error))
            except JobFailed as error:
                ending = Ending("failed", error.partial, self._note(error))
            except Exception as error:
                log.exception("The back end failed.")
                ending = Ending("failed", note=self._note(f"The worker failed: {error!r}"))
            try:
                self.folder.save_conversation(key, job.conversation)
            except OSError as error:
                log.warning("A follow-up won't know of this job: %s", error)
        # Encoding also replaces the lone surrogates that a model's JSON can hold.
        result = self._redact(ending.result).encode(errors="replace")
        ending.result = result[:MAX_RESULT_BYTES].decode(errors="ignore")
        if len(result) > MAX_RESULT_BYTES:
            too_long = CutOff(f"the answer is over {MAX_RESULT_BYTES} bytes.")
            return Ending("failed", ending.result, ending.note or str(too_long))
        return ending

    async def _answer(self, job: Job) -> str:
        try:
            async with asyncio.timeout(self._timeout_s) as limit:
                return await self.backend.run(job)
        except TimeoutError:
            if not limit.expired():
                raise
            raise JobFailed(f"No answer in {self._timeout_s:g} s, the worker's limit.") from None

    def _note(self, reason: object) -> str:
        note = self._redact.complaint(str(reason)).encode(errors="replace").decode()
        half = NOTE_CHARACTERS // 2
        return note if len(note) <= NOTE_CHARACTERS else f"{note[: half - 1]}…{note[-half:]}"


def cost_in_words(job: Job) -> str:
    tokens, dollars = total_tokens(job.usage), total_usd(job.usage)
    cost = f", ${dollars:.4f}" if dollars else ""
    return f" ({tokens:,} tokens{cost})" if tokens else ""
