"""What can be claimed: a ticket, any other token, or paths in a repository."""

import os
import posixpath
import re
import unicodedata
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from swb.features.claims.patterns import MAX_EXPANDED_CHARS, has_wildcards, parse_pattern
from swb.protocol.errors import InvalidArgument
from swb.repos.checkouts import Checkout, find_checkout

MAX_SUBJECT_CHARS = 512

_TICKET = re.compile(r"[A-Za-z][A-Za-z0-9_]*-\d+|#\d+")
_IN_REPO = re.compile(r"(?P<name>[\w.-]+):(?!//|\s)(?P<path>.*)")
# A link, or an issue in another repository: these have slashes and are no paths.
_REFERENCE = re.compile(r"\w+://.*|.*#\d+")
_EXTENSION = re.compile(r"\S*\.[A-Za-z]\w*")


class Subject(Struct, frozen=True, omit_defaults=True):
    token: str = ""
    """A ticket or token. A path keeps the bare word that it was typed as, since `deploy` is a
    folder to a session in one checkout and a token to a session elsewhere."""
    name: str = ""
    """The repository's short name."""
    repo: str = ""
    """The repository's identity. Empty means any repository of that name."""
    pattern: Annotated[str, Meta(max_length=MAX_EXPANDED_CHARS)] = ""

    def __str__(self) -> str:
        return f"{self.name}:{self.pattern}" if self.pattern else self.token

    def is_same(self, other: "Subject") -> bool:
        return str(self) == str(other) and same_repo(self.repo, other.repo)

    def shares_token(self, other: "Subject") -> bool:
        is_issue = self.token.startswith("#") and not (self.pattern or other.pattern)
        return self.token == other.token and (not is_issue or same_repo(self.repo, other.repo))

    def is_typed_alike(self, other: "Subject") -> bool:
        """One text is read as a token, a file or a folder, by what is on disk at the time."""
        if not (self.pattern and other.pattern):
            return self.shares_token(other)
        return self.pattern.removesuffix("/**") == other.pattern.removesuffix("/**")


def same_repo(a: str, b: str) -> bool:
    """Whether two repositories of one name are the same."""
    if a == b or not a or not b:
        return True
    local, remote = (a, b) if a.startswith("/") else (b, a)
    # The machine that serves `box:git/api` knows it as /home/me/git/api.
    return (
        local.startswith("/")
        and not remote.startswith("/")
        and local.lower().endswith(remote[remote.find("/") :])
    )


def parse_subject(text: str, cwd: str | None) -> Subject:
    """Read a subject as it was typed by someone working in `cwd`."""
    text = unicodedata.normalize("NFC", text.strip().removeprefix("\ufeff"))
    if not 0 < len(text) <= MAX_SUBJECT_CHARS or re.search(r"[\x00-\x1f\x7f-\x9f]", text):
        raise InvalidArgument(
            f"subject must be one line of 1 to {MAX_SUBJECT_CHARS} characters: a ticket such as "
            "TIN-12, a token, or a path such as api:src/auth/**."
        )
    if _TICKET.fullmatch(text) and not text.startswith("#"):
        return Subject(token=text.upper())
    checkout = find_checkout(cwd) if cwd else None
    if _TICKET.fullmatch(text):  # Each repository numbers its own issues.
        return Subject(token=text, repo=checkout.repo if checkout else "")
    if _REFERENCE.fullmatch(text):
        return Subject(token=text)
    if in_repo := _IN_REPO.fullmatch(text):
        name = in_repo["name"].lower()
        if checkout and name in (checkout.name, posixpath.basename(checkout.root).lower()):
            return _paths(checkout, in_repo["path"])
        return Subject(name=name, pattern=_pattern(in_repo["path"], root=None))
    if text.startswith("~/"):  # No shell expands a tool's argument, or a quoted glob.
        text = f"{Path.home()}{text[1:]}"
    return _path_or_token(text, cwd if checkout else None)


def file_subject(path: str) -> Subject | None:
    """The subject for the file at an absolute path, or None outside any checkout."""
    if not (checkout := find_checkout(path)):
        return None
    inside = os.path.realpath(path).removeprefix(checkout.root).lstrip("/")
    return Subject("", checkout.name, checkout.repo, unicodedata.normalize("NFC", inside))


def _path_or_token(text: str, cwd: str | None) -> Subject:
    is_word = not (text.startswith(("/", "./", "../")) or text in (".", "..") or "*" in text)
    has_extension = _EXTENSION.fullmatch(text) is not None
    if cwd:
        exists = os.path.lexists(posixpath.join(cwd, text))
        if is_word and not (exists or has_extension or "/" in text or has_wildcards(text)):
            return Subject(token=text)
    elif is_word and not (has_extension and "/" in text):
        return Subject(token=text)
    path = posixpath.join(cwd or "", text)
    if not (checkout := find_checkout(path)):
        raise InvalidArgument(
            f"subject: {text!r} looks like a path, but is in no git checkout. "
            "Name its repository, as in api:src/auth/**."
        )
    inside = os.path.relpath(os.path.realpath(path), checkout.root)
    subject = _paths(checkout, inside + "/" if text.endswith("/") else inside)
    return replace(subject, token=text) if is_word else subject


def _paths(checkout: Checkout, path: str) -> Subject:
    return Subject(name=checkout.name, repo=checkout.repo, pattern=_pattern(path, checkout.root))


def _pattern(path: str, root: str | None) -> str:
    """The one spelling of a path or glob, in which a folder ends with `/**`."""
    pattern = posixpath.normpath(path.lstrip("/"))
    if pattern.partition("/")[0] == "..":
        raise InvalidArgument(f"subject: {path!r} leaves the repository. Give a path inside it.")
    is_folder = path.endswith("/") or (root and os.path.isdir(f"{root}/{pattern}"))  # noqa: PTH112
    if pattern == ".":
        pattern = "**"
    elif is_folder and not pattern.endswith("**"):
        pattern += "/**"
    parse_pattern(pattern)
    return pattern
