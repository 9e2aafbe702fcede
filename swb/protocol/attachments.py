"""How a message or task names an attached file: as one of its `artifacts`, which keeps it v3."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote, unquote

from msgspec import Struct

from swb.protocol.limits import BLOB_BYTES
from swb.protocol.text import byte_size, printable

PREFIX = "swb:file/"
MAX_FILES = 20  # As many as `artifacts` holds.
FOLDER = "attachments"  # In the state folder.
_REFERENCE = re.compile(rf"{PREFIX}([0-9a-f]{{64}})/(0|[1-9][0-9]{{0,10}})/([!-~]+)")
_NAME_BYTES = 200  # File systems allow 255, and a name may gain a number.


class Attachment(NamedTuple):
    name: str
    size: int
    sha256: str

    @property
    def reference(self) -> str:
        return f"{PREFIX}{self.sha256}/{self.size}/{quote(self.name, safe='')}"


class File(Struct, gc=False):
    """An attachment as its reader gets it."""

    name: str
    size: int
    path: str  # On the reader's host.

    def __str__(self) -> str:
        return f"{self.path} ({byte_size(self.size)})"


def parse(artifact: str) -> Attachment | None:
    """None for an ordinary artifact. Any member may have written it, so its name is made safe."""
    match = _REFERENCE.fullmatch(artifact)
    if not match or int(match[2]) > BLOB_BYTES:
        return None
    return Attachment(safe_name(unquote(match[3])), int(match[2]), match[1])


def among(artifacts: Iterable[str] | None) -> list[Attachment]:
    """The attachments, under names that differ even where case is ignored."""
    found: dict[str, Attachment] = {}
    for attachment in filter(None, map(parse, artifacts or ())):
        name, number = attachment.name, 1
        while _folded(name) in found:
            number += 1
            name = numbered(attachment.name, number)
        found[_folded(name)] = attachment._replace(name=name)
    return list(found.values())


def safe_name(name: str) -> str:
    """One visible file's name. It can't leave its folder, be `.git`, or pass for an option."""
    name = re.sub(r"[/\\\s]", lambda found: " " if found[0] == " " else "_", printable(name))
    name = "".join(each for each in name if unicodedata.category(each) not in ("Cf", "Cs", "Cn"))
    name = re.sub(r"^[.~-]", "_", name.strip())
    if len(name.encode()) > _NAME_BYTES:
        stem, suffix = _split(name)
        room = _NAME_BYTES - len(suffix.encode())
        name = stem.encode()[:room].decode(errors="ignore") + suffix
    return name or "file"


def numbered(name: str, number: int) -> str:
    stem, suffix = _split(name)
    return f"{stem}-{number}{suffix}"


def _split(name: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.+?)((?:\.tar)?\.[A-Za-z0-9]{1,10})?", name)
    assert match
    return match[1], match[2] or ""


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()
