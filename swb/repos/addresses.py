"""A repository's address, such as `github.com/acme/api`, from any of the URLs that reach it."""

import os
import pwd
import re
import subprocess
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from swb.protocol import secrets
from swb.repos import git

_URL = re.compile(r"[\w+.-]+://(?:.*@)?(?P<host>\[.*?\]|[^/:]*)(?::\d*)?(?P<path>[^?#]*)")
_SCP_STYLE = re.compile(r"(?:[^/]*@)?(?P<host>\[.*?\]|[^/:]+):(?P<path>.*)")
_REMOTE_HELPER = re.compile(r"^[\w+.-]+::(?=[\w+.-]+://)")  # As in hg::https://...

# What hosting services put in one of their SSH and HTTPS addresses and not in the other:
# ssh.github.com, Azure's /v3/ and /_git/, and Bitbucket Data Center's /scm/.
_TRANSPORT_HOST_PREFIX = re.compile(r"^(?:www|ssh|altssh)\.(?=.+\.)")
_TRANSPORT_PATH_PART = re.compile(r"^(?:v3|scm|~)/(?=.+/)|^~/|(?<=/)_git/")
# ssh puts the host into the shell command of a `Match exec`, and a checkout chooses the host.
_PLAIN_HOST = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_DOMAIN = re.compile(r"[\w.-]+\.[a-z]+")


class Url(NamedTuple):
    host: str  # Empty for a folder of this machine.
    path: str

    @classmethod
    def parse(cls, text: str) -> "Url":
        text = _REMOTE_HELPER.sub("", text)
        if not (found := _URL.match(text) or _SCP_STYLE.match(text)):
            return cls("", secrets.mask(text))
        host = "" if text.startswith("file://") else found["host"]
        return cls(host, secrets.mask(unquote(found["path"])))

    @property
    def address(self) -> str:
        if not self.host:
            return self.path.rstrip("/").removesuffix(".git").rstrip("/")
        host = _TRANSPORT_HOST_PREFIX.sub("", self.host.lower())
        path = self.path.lower().strip("/").removesuffix(".git").rstrip("/")
        return f"{host}/{_TRANSPORT_PATH_PART.sub('', path)}"

    def addresses(self) -> list[str]:
        """As written and as ssh resolves it, with the one that other hosts likelier use first."""
        host = _ssh_host_name(self.host)
        resolved = Url(host, self.path).address
        # An IP address says less about a server than its alias does.
        return [resolved, self.address] if _DOMAIN.fullmatch(host) else [self.address, resolved]


@lru_cache(1024)
def repo_name(address: str) -> str:
    """The short name of a repository, as in `api:src/**`."""
    return re.sub(r"[^\w.-]+", "-", address.rpartition("/")[2]).lower() or "repo"


def ssh_config() -> Path:
    return Path.home() / ".ssh/config"


def _ssh_host_name(host: str) -> str:
    """People with two accounts on one service reach it through aliases such as `github-work`."""
    if not (_PLAIN_HOST.fullmatch(host) and (ssh := git.program("ssh"))):
        return host
    # -G prints the settings and connects to nothing. Canonicalizing would ask DNS.
    command = [ssh, "-G", "-o", "CanonicalizeHostname=no"]
    try:
        if not _is_home_the_accounts():
            command += ["-F", str(ssh_config()) if ssh_config().exists() else os.devnull]
        # A session of its own has no terminal on which a `Match exec` could prompt.
        done = subprocess.run(
            [*command, "--", host],
            input=b"",
            capture_output=True,
            timeout=git.QUESTION_TIMEOUT_S,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired):
        return host
    found = re.search(r"^hostname (\S+)$", done.stdout.decode(errors="replace"), re.MULTILINE)
    return found[1].lower() if found else host


def _is_home_the_accounts() -> bool:
    """ssh looks for its config in the account's home, where git and swb follow $HOME."""
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir) == Path.home()
    except KeyError:
        return False
