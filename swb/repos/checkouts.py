"""Which repository a folder belongs to, in terms that every host agrees on.

Hooks call this on the daemon's loop, so it reads git's files and never starts git.
"""

import functools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import msgspec

# A clone of a local clone takes that one's identity. The bound ends a cycle of such remotes.
_MAX_LOCAL_HOPS = 4
# An identity takes five files to work out, and a patch or a commit asks for it once for each path.
_IDENTITY_KEPT_S = 1

_SECTION = re.compile(r'\s*\[\s*([\w.-]+)\s*(?:"(.*?)")?\s*\]')
_ENTRY = re.compile(r'\s*([\w-]+)\s*=((?:"[^"]*"|[^#;"])*)')
_URL = re.compile(r"[\w+.-]+://(?:.*@)?(?P<host>\[.*?\]|[^/:]*)(?::\d*)?(?P<path>[^?#]*)")
_SCP_STYLE = re.compile(r"(?:[^/]*@)?(?P<host>\[.*?\]|[^/:]+):(?P<path>.*)")

# What hosting services put in one of their SSH and HTTPS addresses and not in the other:
# ssh.github.com, Azure's /v3/ and /_git/, and Bitbucket Data Center's /scm/.
_TRANSPORT_HOST_PREFIX = re.compile(r"^(?:www|ssh|altssh)\.(?=.+\.)")
_TRANSPORT_PATH_PART = re.compile(r"^(?:v3|scm|~)/(?=.+/)|^~/|(?<=/)_git/")


class Checkout(msgspec.Struct, frozen=True):
    root: str
    """The top folder of the working tree, with symbolic links resolved."""
    repo: str
    """Equal for all clones and worktrees: `github.com/acme/api`, or a path if there's no remote."""
    name: str
    """The last part of `repo`, as in `api:src/**`."""
    branch: str
    """The branch, the short commit id if HEAD is detached, or empty if neither can be read."""


def find_checkout(cwd: str) -> Checkout | None:
    """The innermost checkout that holds `cwd`, an absolute path that need not exist yet."""
    if not cwd.startswith("/") or "\0" in cwd:
        return None
    root = os.path.realpath(cwd)
    while root != "/":
        if os.access(f"{root}/.git", os.F_OK) and (found := _git_folder(Path(root))):
            git_folder, head = found
            repo = _recent_identity(git_folder, time.monotonic() // _IDENTITY_KEPT_S)
            return Checkout(root, repo, repo_name(repo), _branch(head))
        root = root.rpartition("/")[0] or "/"
    return None


def repo_name(repo: str) -> str:
    """The short name of a repository, from its identity."""
    return re.sub(r"[^\w.-]+", "-", repo.rpartition("/")[2]).lower() or "repo"


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", "replace")
    except (OSError, ValueError):
        return ""


def _git_folder(root: Path) -> tuple[Path, str] | None:
    """The git folder of the working tree at `root`, and the text of its HEAD."""
    git_folder = root / ".git"
    if head := _read(git_folder / "HEAD"):
        return git_folder, head
    # In a worktree or submodule, .git is a file that points to the real folder.
    pointer = _read(git_folder)
    if pointer.startswith("gitdir:"):
        git_folder = root / pointer.removeprefix("gitdir:").strip()
        if head := _read(git_folder / "HEAD"):
            return git_folder, head
    return None


def _branch(head: str) -> str:
    if not head.startswith("ref:"):
        return head.strip()[:7]
    branch = head.removeprefix("ref:").strip().removeprefix("refs/heads/")
    # A reftable repository keeps this placeholder in HEAD, and the branch in a binary file.
    return "" if branch == ".invalid" else branch


@functools.lru_cache(maxsize=256)
def _recent_identity(git_folder: Path, _period: float) -> str:
    return _identity(git_folder, _MAX_LOCAL_HOPS)


def _identity(git_folder: Path, hops_left: int) -> str:
    common = Path(os.path.realpath(git_folder / _read(git_folder / "commondir").strip()))
    top = common.parent if common.name in (".git", ".bare") else common
    url = _remote_url(common)
    if url is None:
        return str(top).removesuffix(".git")
    address = _URL.match(url) or _SCP_STYLE.match(url)
    if address and not url.startswith("file://"):
        return _network_identity(address["host"], address["path"])
    source = Path(os.path.realpath(top / (unquote(address["path"]) if address else url)))
    if hops_left:
        if found := _git_folder(source):
            return _identity(found[0], hops_left - 1)
        if _read(source / "HEAD"):
            return _identity(source, hops_left - 1)
    return str(source).removesuffix(".git").rstrip("/")


def _network_identity(host: str, path: str) -> str:
    host = _TRANSPORT_HOST_PREFIX.sub("", _behind_ssh_alias(host.lower()))
    path = unquote(path).lower().strip("/").removesuffix(".git").rstrip("/")
    return f"{host}/{_TRANSPORT_PATH_PART.sub('', path)}"


def _behind_ssh_alias(host: str) -> str:
    """People with two accounts on one service reach it through aliases such as `github-work`."""
    applies = False
    for line in _read(Path.home() / ".ssh" / "config").lower().splitlines():
        keyword, *values = line.replace("=", " ").split() or [""]
        if keyword in ("host", "match"):
            applies = keyword == "host" and host in values
        elif applies and keyword == "hostname" and values:
            # A bare address says less about a server than its alias does.
            return values[0] if re.fullmatch(r"[\w.-]+\.[a-z]+", values[0]) else host
    return host


def _remote_url(git_folder: Path) -> str | None:
    """The address of `origin`, or else of the first remote, after git's `insteadOf` rewriting."""
    home = Path.home()
    files = (home / ".config/git/config", home / ".gitconfig", git_folder / "config")
    entries = [entry for file in files for entry in _config_entries(_read(file))]
    urls: dict[str, str] = {}
    rewrites: dict[str, str] = {}
    for section, subsection, key, value in entries:
        if (section, key) == ("remote", "url") and value:
            urls.setdefault(subsection, value)
        elif (section, key) == ("url", "insteadof"):
            rewrites[value] = subsection
    url = urls.get("origin") or next(iter(urls.values()), None)
    if url is None:
        return None
    # Shorthands such as `gh:` are expanded. A full URL is kept, since rewriting one usually
    # sends it to a mirror that only this host uses.
    prefixes = [prefix for prefix in rewrites if url.startswith(prefix) and "." not in prefix]
    if prefix := max(prefixes, key=len, default=""):
        return rewrites[prefix] + url.removeprefix(prefix)
    return url


@functools.lru_cache(maxsize=64)
def _config_entries(text: str) -> tuple[tuple[str, str, str, str], ...]:
    return tuple(_parse_config(text))


def _parse_config(text: str) -> Iterator[tuple[str, str, str, str]]:
    """Yield (section, subsection, key, value). configparser refuses git's repeated keys."""
    section = subsection = ""
    for line in text.splitlines():
        if header := _SECTION.match(line):
            section, subsection = header[1].lower(), header[2] or ""
            line = line[header.end() :]
        if entry := _ENTRY.match(line):
            yield section, subsection, entry[1].lower(), entry[2].strip().replace('"', "")
