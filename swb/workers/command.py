"""The back end for any program: the task on standard input, the result on standard output."""

import os
from pathlib import Path

from swb.workers import children
from swb.workers.backend import MAX_RESULT_BYTES, Backend, CutOff, Job, JobFailed, Unavailable


class CommandBackend(Backend):
    name = "exec"
    is_program = True

    def __init__(self, command: str, folder: Path) -> None:
        self._command = command
        self._folder = folder
        self._environment = children.inherited_environment()

    async def run(self, job: Job) -> str:
        finished = await children.run(
            ["/bin/sh", "-c", self._command],
            job.prompt + "\n",
            folder=self._folder,
            environment=self._environment | job.identity,
            max_bytes=MAX_RESULT_BYTES,
        )
        output = finished.text.removesuffix("\n")
        if finished.overflowed:
            raise CutOff(f"the command wrote more than {MAX_RESULT_BYTES} bytes.", output)
        if finished.status == os.EX_TEMPFAIL:
            raise Unavailable(finished.complaint("The command"))
        if finished.status:
            raise JobFailed(finished.complaint("The command"), output)
        return output
