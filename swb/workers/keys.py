"""A worker's keys come from its environment or a private file, and go nowhere else."""

import logging
import os
import re
from pathlib import Path

from dotenv import dotenv_values

from swb.protocol import secrets
from swb.protocol.errors import InvalidArgument
from swb.protocol.text import printable
from swb.system import variables
from swb.system.files import write_atomically

SHARED_FILE = "workers.env"

_SECRET_NAME = re.compile(r"(^|_)(KEY|PAT|PASS|HEADERS)(_|$)|APIKEY|TOKEN(_|$)|SECRET|PASSW|_PWD$")
# Such a variable says where a secret is, or which one to use.
_POINTER_NAME = re.compile(r"_(FILE|PATH|DIR|URL|ID|NAME)$")
# Errors quote the address that failed, and a proxy's or a gateway's may hold a password.
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)([^\s/@]+)@")


def read_file(path: Path) -> dict[str, str]:
    """`NAME=value` lines."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            values = dotenv_values(stream=file, interpolate=False)
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidArgument(f"Can't read {path} as NAME=value lines in UTF-8: {error}") from None
    return {name: value for name, value in values.items() if value is not None}


def load(state_dir: Path, env_file: str | None = None, copied: Path | None = None) -> None:
    """A worker's own file overrides the environment, which overrides the shared file.

    `copied` holds what a service was given of the environment that installed it.
    """
    if (state_dir / SHARED_FILE).exists():
        os.environ.update(read_file(state_dir / SHARED_FILE) | os.environ)
    if copied and copied.exists():
        os.environ.update(read_file(copied))
    if env_file:
        os.environ.update(read_file(Path(env_file)))


def write_file(path: Path, values: dict[str, str]) -> None:
    escaped = {name: re.sub(r"['\\]", r"\\\g<0>", value) for name, value in values.items()}
    write_atomically(path, "".join(f"{name}='{text}'\n" for name, text in escaped.items()).encode())


def provider_variables(model: str) -> dict[str, str]:
    """The key and address of the provider of `PROVIDER:NAME`."""
    vendor = re.split("[-:]", model)[0].upper()
    prefixes = [vendor, "GEMINI"] if vendor == "GOOGLE" else [vendor]
    names = [f"{each}*_{end}" for each in prefixes for end in ("API_KEY", "AUTH_TOKEN", "BASE_URL")]
    return variables.matching(os.environ, [*names, "SWB_MODEL_KEY"])


def _can_hide(value: str) -> bool:
    """A short value, or one like a word, is a placeholder. Hiding it would mangle ordinary text."""
    return len(value) >= (12 if value.isalpha() or value.isdigit() else 8)


class Redactor:
    """Hides keys in results and errors, which go to every host and often quote one.

    It knows this process's own by their variables' names, and any others by their shapes.
    """

    def __init__(self) -> None:
        names = {}
        for name, value in os.environ.items():
            if url := _URL_PASSWORD.search(value):
                names[url[2]] = f"password of {name}"
            if _SECRET_NAME.search(name.upper()) and not _POINTER_NAME.search(name.upper()):
                names[value] = name
        # The longest first, since one may hold another.
        longest_first = sorted(filter(_can_hide, names), key=len, reverse=True)
        self._names = {value: names[value] for value in longest_first}

    def __call__(self, text: str) -> str:
        return secrets.mask(self._without_own(text))

    def error(self, text: str) -> str:
        """Also hides a URL's password that looks like a placeholder. A result keeps those."""
        return secrets.mask(_URL_PASSWORD.sub(r"\1[password]@", self._without_own(text)))

    def _without_own(self, text: str) -> str:
        for value, name in self._names.items():
            text = text.replace(value, f"[{name}]")
        return text


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(Redactor().error(super().format(record)))
