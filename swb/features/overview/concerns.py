"""A concern is something that needs a person."""

from typing import Literal

from msgspec import Struct

# More of one kind are counted and not listed.
MAX_PER_KIND = 20


class Concern(Struct, omit_defaults=True):
    kind: Literal[
        "data", "task", "untaken", "claim", "wakes", "stranded", "host", "yours", "mention"
    ]
    title: str
    detail: str
    subject: str  # A claim's subject, a task's or thread's id, or a name.
