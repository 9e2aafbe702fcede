"""`swb doctor`."""

from collections.abc import Iterable
from typing import Annotated

import typer

from swb.api.verbs import Commands, JsonFlag
from swb.cli import calls
from swb.machine.doctor import checks
from swb.node import Answer, Block, Line
from swb.protocol.checks import Check
from swb.protocol.text import one_line

_STYLES = {"ok": "", "skip": "dim", "FAIL": "red"}


class Findings(Answer):
    checks: list[Check]

    def view(self) -> Iterable[Block]:
        for check in self.checks:
            words = ". ".join(filter(None, [check.detail.removesuffix("."), check.remedy]))
            line = f"{check.status:<4} {check.name}: {one_line(words, 1500)}"
            yield Line(line, _STYLES[check.status])

    def exit_code(self) -> int:
        return 3 if any(check.status == "FAIL" for check in self.checks) else 0


def add(commands: Commands) -> None:
    @commands.add("doctor", "swb doctor --register")
    def doctor(
        register: Annotated[
            bool, typer.Option("--register", help="First register this session, if it isn't.")
        ] = False,
        as_json: JsonFlag = False,
    ) -> None:
        """Check agentd, this session and each harness, and say how to mend what is wrong."""
        findings = Findings(list(checks(calls.caller(), register=register)))
        if as_json:
            calls.show(findings, as_json)
        else:
            # Lines even when piped, since scripts look for FAIL.
            calls.say(*findings.view())
            raise typer.Exit(findings.exit_code())
