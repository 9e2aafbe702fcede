"""Runs jobs on the back end, within the limits on concurrency, time and the size of a result."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from swb.protocol.usage import Usage, total_tokens, total_usd
from swb.workers.backend import MAX_RESULT_BYTES, Backend, CutOff, Job, JobFailed, Unavailable
from swb.workers.folder import WorkerFolder
from swb.workers.keys import Redactor

log = logging.getLogger(__name__)

NOTE_CHARACTERS = 1000


@dataclass
class JobOutcome:
    status: Literal["completed", "failed", "pending"]
    result: str = ""
    note: str = ""


@dataclass
class JobRunner:
    backend: Backend
    folder: WorkerFolder
    concurrency: int
    timeout_s: float | None
    conversation: str | None

    def __post_init__(self) -> None:
        self.in_flight: set[asyncio.Task[None]] = set()
        """One for each task or message, from when it is taken until its outcome is reported."""
        self._slots = asyncio.Semaphore(self.concurrency)
        self._running: set[asyncio.Task[JobOutcome]] = set()
        self._stopping = False
        self._redact = Redactor()

    def track(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self.in_flight.add(task)
        task.add_done_callback(self.in_flight.discard)
        return task

    def start(self, job: Job, peer: str) -> asyncio.Task[JobOutcome]:
        """Start a job for the session `peer`. It is cancelled if the worker stops first."""
        running = asyncio.create_task(self._run(job, peer))
        self._running.add(running)
        running.add_done_callback(self._running.discard)
        if self._stopping:
            running.cancel()
        return running

    async def cancel_all(self) -> None:
        """Cancel the jobs, and wait until their outcomes are reported."""
        self._stopping = True
        for running in self._running:
            if not running.cancelling():
                running.cancel()
        await asyncio.gather(*self.in_flight, return_exceptions=True)

    async def _run(self, job: Job, peer: str) -> JobOutcome:
        harness, host, _pid, session_id = peer.split(":")
        label = self.conversation or f"{harness}:{host}:{session_id}"
        key = f"{self.backend.conversation_format} {label}"
        async with self._slots:
            if self.conversation or job.task is None:
                job.conversation = self.folder.conversation(key)
            try:
                outcome = JobOutcome("completed", await self._answer(job))
            except Unavailable as error:
                return JobOutcome("pending", note=self._note(error))
            except JobFailed as error:
                outcome = JobOutcome("failed", error.partial, self._note(error))
            except Exception as error:
                log.exception("The back end failed.")
                outcome = JobOutcome("failed", note=self._note(f"The worker failed: {error!r}"))
            try:
                self.folder.save_conversation(key, job.conversation)
            except OSError as error:
                log.warning("A follow-up won't know of this job: %s", error)
        # Encoding also replaces the lone surrogates that a model's JSON can hold.
        result = self._redact(outcome.result).encode(errors="replace")
        outcome.result = result[:MAX_RESULT_BYTES].decode(errors="ignore")
        if len(result) > MAX_RESULT_BYTES:
            too_long = CutOff(f"the answer is over {MAX_RESULT_BYTES} bytes.")
            return JobOutcome("failed", outcome.result, outcome.note or str(too_long))
        return outcome

    async def _answer(self, job: Job) -> str:
        if job.task is None and self.backend.mail_refusal:
            raise JobFailed(self.backend.mail_refusal)
        if job.on_start:
            await job.on_start()
        try:
            async with asyncio.timeout(self.timeout_s) as limit:
                return await self._converse(job)
        except TimeoutError:
            if not limit.expired():
                raise
            raise JobFailed(f"No answer in {self.timeout_s:g} s, the worker's limit.") from None

    async def _converse(self, job: Job) -> str:
        answer = await self.backend.run(job)
        while job.conversation and job.follow_up and (more := await job.follow_up()):
            job.prompt = more
            try:
                answer = await self.backend.run(job)
            except JobFailed as error:
                error.partial = error.partial or answer
                raise
        return answer

    def _note(self, reason: object) -> str:
        note = self._redact.error(str(reason)).encode(errors="replace").decode()
        half = NOTE_CHARACTERS // 2
        return note if len(note) <= NOTE_CHARACTERS else f"{note[: half - 1]}…{note[-half:]}"


def cost_in_words(usage: Sequence[Usage]) -> str:
    tokens, dollars = total_tokens(usage), total_usd(usage)
    cost = f", ${dollars:.4f}" if dollars else ""
    return f" ({tokens:,} tokens{cost})" if tokens else ""
