"""`swb doctor`."""

import typer

from swb.api.verbs import Commands, JsonFlag, flag
from swb.cli import calls
from swb.machine.doctor import checks
from swb.machine.host_checks import Check
from swb.node import Line
from swb.protocol.text import one_line

_STYLES = {"ok": "", "skip": "dim", "FAIL": "red"}


def _line(check: Check) -> Line:
    words = ". ".join(filter(None, [check.detail.removesuffix("."), check.remedy]))
    return Line(f"{check.status:<4} {check.name}: {one_line(words, 1500)}", _STYLES[check.status])


def add(commands: Commands) -> None:
    @commands.add("doctor", "swb doctor --register")
    def doctor(
        register: bool = flag("--register", "First register this session, if it isn't."),
        as_json: JsonFlag = False,
    ) -> None:
        """Check agentd, this session and each harness, and say how to mend what is wrong."""
        found = list(checks(calls.caller(), register=register))
        if as_json:
            calls.report({"checks": found}, [], as_json)
        else:
            calls.say(*map(_line, found))  # Even when piped, since scripts look for FAIL.
        raise typer.Exit(3 if any(check.status == "FAIL" for check in found) else 0)
