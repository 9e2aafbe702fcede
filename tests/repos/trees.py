"""Generated working trees, and what a person would see in one."""

import os
import shutil
import stat
import subprocess
from pathlib import Path

from tests.repos.repositories import GIT_ENV

NAMES = [
    "a", "b", "src", "a.txt", "a b", " lead", "-rf", "tab\there", "new\nline", 'quo"te',
    "back\\slash", "*", ":(glob)x", "日本語", "ünï", "#hash", "end.", "out.log", "x" * 200,
]  # fmt: skip
if os.uname().sysname == "Linux":
    NAMES.append(os.fsdecode(b"not-utf8-\xff"))


def git_bytes(folder, *arguments, check=True):
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", folder, *arguments]
    return subprocess.run(command, env=GIT_ENV, check=check, capture_output=True).stdout


def paths_in(root, *, with_git=False):
    for parent, folders, names in os.walk(root):
        if not with_git:
            folders[:] = [name for name in folders if name != ".git"]
        for name in sorted(names + folders):
            path = Path(parent, name)
            if (with_git or name != ".git") and (path.is_symlink() or not path.is_dir()):
                yield path


def files_in(root, *, with_git=False):
    def read(path):
        if path.is_symlink():
            return "link", str(path.readlink())
        return bool(path.stat().st_mode & stat.S_IXUSR), path.read_bytes()

    return {str(path.relative_to(root)): read(path) for path in paths_in(root, with_git=with_git)}


def as_seen(root):
    """Its files but the ignored ones, its index and its HEAD."""
    ignored = os.fsdecode(git_bytes(root, "ls-files", "-z", "-oi", "--exclude-standard")).split(
        "\0"
    )
    return (
        {name: file for name, file in files_in(root).items() if name not in ignored},
        git_bytes(root, "ls-files", "-z", "--stage").split(b"\0"),
        git_bytes(root, "rev-parse", "--verify", "-q", "HEAD", check=False),
    )


def fingerprint(root):
    """Everything in it and in its .git, with the times of all but git's objects."""
    paths = [path for path in paths_in(root, with_git=True) if "objects" not in path.parts]
    return files_in(root, with_git=True), [path.lstat().st_mtime_ns for path in paths]


def _clear(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _place(root, random):
    """A free path. It may have been a folder, and its folders may have been files or links."""
    path = root
    for name in random.choices(NAMES[:3], k=random.choice((0, 0, 1, 2))):
        path /= name
        if path.is_symlink() or not path.is_dir():
            _clear(path)
            path.mkdir()
    _clear(path := path / random.choice(NAMES))
    return path


def _content(random):
    return random.choice(
        [b"", b"one\r\ntwo\r\n", random.randbytes(3000), b"line %d\n" % random.randrange(10)]
    )


def disturb(root, random, steps, *, with_git=True):
    """Do what a person might."""
    for _ in range(steps):
        some = random.choice([*paths_in(root), None])
        is_file = some and not some.is_symlink() and some.name != ".gitignore"
        action = random.choice(
            ["new"] * 4
            + ["link", "edit", "edit", "mode", "delete", "rename"]
            + ["add", "add", "force", "unstage", "commit", "switch"] * with_git
        )
        if action == "new":
            _place(root, random).write_bytes(_content(random))
        elif action == "link":
            _place(root, random).symlink_to(random.choice(["a", "src", "/nowhere", "../x\ny"]))
        elif action == "edit" and is_file:
            some.write_bytes(_content(random))
        elif action == "mode" and is_file:
            some.chmod(some.stat().st_mode ^ 0o111)
        elif action == "delete" and some and some.name != ".gitignore":
            some.unlink()
        elif action == "rename" and is_file:
            content = some.read_bytes()
            some.unlink()
            _place(root, random).write_bytes(content)
        elif action == "add":
            git_bytes(root, "add", "--all")
        elif action == "force" and some:
            git_bytes(root, "add", "--force", "--", some)
        elif action == "unstage" and some:
            git_bytes(root, "rm", "--cached", "--force", "--", some, check=False)
        elif action == "commit":
            git_bytes(root, "commit", "--allow-empty", "-m", str(random.random()))
        elif action == "switch":
            git_bytes(root, "reset", "--soft", "HEAD~", check=False)
