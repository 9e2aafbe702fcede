"""One line of `swb doctor`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    status: Literal["ok", "skip", "FAIL"]
    name: str
    detail: str
    remedy: str = ""
