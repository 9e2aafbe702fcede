"""A worker's child gets the basics, its harness's login, and the variables that its owner names."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from swb import harnesses
from swb.harnesses.shared.harness import Harness
from swb.protocol.text import first_few
from swb.system import variables

_NAME = re.compile(r"\b[A-Z][A-Z0-9_]{3,63}\b")
_MISSING = re.compile(
    r"not set|unset|unbound|missing|required|not defined|undefined|KeyError|variable", re.IGNORECASE
)
_NO_ACCESS = re.compile(
    r"password|credential|\bauth|unauthori[sz]ed|publickey|api.?key|logged in|\b40[13]\b",
    re.IGNORECASE,
)
_SET_BY_SHELLS = ("OLDPWD", "SHLVL")


def login(harness: Harness, arguments: Sequence[str]) -> dict[str, str]:
    return harness.login.select(harness.name, os.environ, harness.folder(os.environ), arguments)


def named(patterns: Iterable[str]) -> dict[str, str]:
    return harnesses.without_session(variables.matching(os.environ, patterns))


def for_child(patterns: Iterable[str] = (), login: Mapping[str, str] = {}) -> dict[str, str]:
    return harnesses.without_session({**variables.basics(os.environ), **login}) | named(patterns)


def withheld(text: str, given: Mapping[str, str]) -> list[str]:
    """The worker's variables that `text` names, and that a child doesn't get."""
    ours = harnesses.without_session(os.environ).keys() - given.keys() - set(_SET_BY_SHELLS)
    return sorted(ours.intersection(_NAME.findall(text)))


def remedy(errors: str, given: Mapping[str, str], command: str = "") -> str:
    """A sentence, with a space in front, if a child may have failed for want of a variable."""
    if names := withheld(f"{command}\n{errors}", given):
        return f" {how_to_pass(names)}"
    # A teammate or a service never had the shell's variables, so it can't tell which those were.
    complaints = filter(_MISSING.search, errors.splitlines())
    wanted = [n for line in complaints for n in _NAME.findall(line) if "_" in n and n not in given]
    if not (wanted or _NO_ACCESS.search(errors)):
        return ""
    return (
        " If it lacks a variable, the worker's owner can set that in workers.env and pass it on "
        f"with `--env {wanted[0] if wanted else 'NAME'}`, or `env` in its profile."
    )


def how_to_pass(names: list[str]) -> str:
    return (
        f"The worker withholds {first_few(names)}. Its owner can add `--env {names[0]}`, "
        "or `env` in its profile."
    )
