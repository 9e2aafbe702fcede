"""Reads the text that a command is given in a file or on standard input."""

import sys
from pathlib import Path

from swb.protocol.errors import InvalidArgument, TooLarge
from swb.protocol.limits import REQUEST_BYTES

STDIN = Path("-")


def name_of(file: Path) -> str:
    return "Standard input" if file == STDIN else str(file)


def read_text(file: Path) -> str:
    name = name_of(file)
    try:
        with sys.stdin.buffer if file == STDIN else file.open("rb") as stream:
            data = stream.read(REQUEST_BYTES + 1)
        if len(data) > REQUEST_BYTES:
            raise TooLarge(f"{name} is over {REQUEST_BYTES:,} bytes. Split it.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise InvalidArgument(f"{name} can't be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{name} must be saved as UTF-8: {error}.") from None
