"""A worker's keys come from its environment or a private file, and go nowhere else."""

import logging
import os
import re
from pathlib import Path

from dotenv import dotenv_values

from swb.protocol.errors import InvalidArgument
from swb.protocol.text import printable
from swb.system.files import write_atomically

SHARED_FILE = "workers.env"

_SECRET = re.compile(r".*_(KEY|TOKEN|SECRET|PASSWORD)")
# Errors quote the address that failed, and a proxy's or a gateway's may hold a password.
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s/@]+@")
# A shorter value is a placeholder, and hiding it would mangle ordinary text.
_SHORTEST_SECRET = 12
_FOR_PROVIDERS = re.compile(
    r".*_(API_KEY|BASE_URL)|(ANTHROPIC_AUTH|CLAUDE_CODE_OAUTH|SWB_A2A|SWB)_TOKEN|SWB_MODEL_KEY"
    r"|(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|CLAUDE_CONFIG_DIR|CODEX_HOME|SWB_BROKER_URL",
    re.IGNORECASE,
)


def read_file(path: Path) -> dict[str, str]:
    """`NAME=value` lines."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            values = dotenv_values(stream=file, interpolate=False)
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidArgument(f"Can't read {path} as NAME=value lines in UTF-8: {error}") from None
    return {name: value for name, value in values.items() if value is not None}


def load(state_dir: Path, env_file: str | None = None) -> None:
    """A worker's own file overrides the environment, which overrides the shared file."""
    if (state_dir / SHARED_FILE).exists():
        os.environ.update(read_file(state_dir / SHARED_FILE) | os.environ)
    if env_file:
        os.environ.update(read_file(Path(env_file)))


def write_file(path: Path, values: dict[str, str]) -> None:
    escaped = {name: re.sub(r"['\\]", r"\\\g<0>", value) for name, value in values.items()}
    write_atomically(path, "".join(f"{name}='{text}'\n" for name, text in escaped.items()).encode())


def provider_variables() -> dict[str, str]:
    """What a service needs from the shell that installs it."""
    return {name: value for name, value in os.environ.items() if _FOR_PROVIDERS.fullmatch(name)}


class Redactor:
    """Hides keys in results and errors, which go to every host and often quote one."""

    def __init__(self) -> None:
        self._secrets = {
            name: value
            for name, value in os.environ.items()
            if _SECRET.fullmatch(name) and len(value) >= _SHORTEST_SECRET
        }

    def __call__(self, text: str) -> str:
        for name, value in self._secrets.items():
            text = text.replace(value, f"[{name}]")
        return text

    def error(self, text: str) -> str:
        """Also hides a URL's password. In a result, that could mangle what was asked for."""
        return _URL_PASSWORD.sub(r"\1[password]@", self(text))


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(Redactor().error(super().format(record)))
