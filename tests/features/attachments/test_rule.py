"""What a session may attach unasked, and what a peer's file may be called."""

import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from swb.features.attachments import Bounds, open_file, opening
from swb.protocol import attachments
from swb.protocol.errors import Forbidden, InvalidArgument, NotFound
from swb.repos import worktrees
from tests.features.attachments.conftest import made
from tests.repos.repositories import add_submodule, commit, git, make_repo


@pytest.fixture
def bounds(checkout, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    made(tmp_path / "home/notes.txt", b"private")
    return Bounds(str(checkout), str(tmp_path / "state"), time.time(), "mine", {"theirs"})


def read(path, bounds):
    with open_file(str(path), bounds.checkout or "/", bounds) as file:
        return file.read()


def test_its_own_files_are_allowed(checkout, tmp_path, bounds):
    made(checkout / "build/tracked", b"1")
    git(checkout, "add", "-f", "build/tracked")
    made(checkout / ":(top)odd*", b"1")
    (checkout / "link").symlink_to(made(checkout / "src/new.py", b"1"))
    made(tmp_path / "scratch/mine/notes", b"1").chmod(0o600)
    made(tmp_path / "out.log", b"1").chmod(0o644)
    for path in ["build/tracked", ":(top)odd*", "src/new.py", "link", "../out.log"]:
        assert read(path, bounds) == b"1"
    assert read(tmp_path / "scratch/mine/notes", replace(bounds, started_s=2e9)) == b"1"


def test_the_worktree_of_a_handoff_is_its_own_too(checkout, bounds):
    worktree = worktrees.inside(checkout, "eng-7")
    git(commit(checkout), "worktree", "add", "--detach", worktree)
    made(worktree / ".gitignore", b"*.key")
    assert read(made(worktree / "report.txt", b"1"), bounds) == b"1"
    for path in (worktree / "a.key", worktree.parent / "no-worktree/file"):
        with pytest.raises(Forbidden, match="ignored by git"):
            read(made(path, b"1"), bounds)


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("build/out", "ignored by git"),
        ("to-ignored", "ignored by git"),
        (".git/config", "repository's own"),
        ("../home/notes.txt", "outside"),
        ("../home/absent", "outside"),
        ("/etc/passwd", "outside"),
        ("/proc/self/environ", "outside"),
        ("to-home/notes.txt", "outside"),
        ("hard", "hard link"),
        ("../state/token", "outside"),
        ("../other/file", "another checkout"),
        ("../.hidden/file", "hidden"),
        ("../theirs/file", "another session's"),
        ("../ticket", "private"),
    ],
)
def test_other_files_are_refused(checkout, tmp_path, bounds, path, why):
    (checkout / "to-ignored").symlink_to(made(checkout / "build/out", b"1"))
    (checkout / "to-home").symlink_to(tmp_path / "home")
    (checkout / "hard").hardlink_to(tmp_path / "home/notes.txt")
    if "other" in path:
        make_repo(tmp_path / "other")
    for name in ("state/token", "other/file", ".hidden/file", "theirs/file"):
        made(tmp_path / name, b"1").chmod(0o644)
    made(tmp_path / "ticket", b"1").chmod(0o600)
    with pytest.raises(Forbidden, match=why):
        read(path, bounds)


def test_a_file_in_a_submodule_is_refused(checkout, tmp_path, bounds):
    add_submodule(checkout, commit(make_repo(tmp_path / "library")), "library")
    with pytest.raises(Forbidden, match="submodule"):
        read(made(checkout / "library/file", b"1"), bounds)


def test_a_temporary_file_from_before_the_session_is_not_its_own(tmp_path, bounds):
    with pytest.raises(Forbidden, match="older than this session"):
        read(made(tmp_path / "old.log", b"1"), replace(bounds, started_s=time.time() + 60))


def test_a_home_folder_under_git_is_no_checkout(tmp_path, bounds):
    git(tmp_path / "home", "init")
    with pytest.raises(Forbidden, match="outside"):
        read("notes.txt", replace(bounds, checkout=str(tmp_path / "home")))


def test_a_folder_that_becomes_a_link_after_the_check_is_not_followed(
    checkout, tmp_path, bounds, monkeypatch
):
    def swap(_root, _path):
        (checkout / "src").rename(checkout / "was")
        (checkout / "src").symlink_to(tmp_path / "home")

    made(checkout / "src/notes.txt", b"public")
    monkeypatch.setattr(opening, "is_ignored", swap)
    with pytest.raises(InvalidArgument, match="Can't read"):
        read("src/notes.txt", bounds)


def test_what_is_no_file_is_refused_at_once(checkout):
    os.mkfifo(checkout / "pipe")
    for path, error in {
        "pipe": "Save it",
        ".": "tar",
        "/dev/zero": "Save it",
        "a\0": "null",
    }.items():
        with pytest.raises(InvalidArgument, match=error):
            open_file(path, str(checkout), None)
    with pytest.raises(NotFound, match="no file 'absent'"):
        open_file("absent", str(checkout), None)


@given(
    st.lists(st.text(st.sampled_from("aA./\\~- \n\0é\u202e\u200c") | st.characters()), max_size=5)
)
def test_any_names_become_distinct_visible_files_of_one_folder(names):
    names += ["..", ".git", "x" * 300 + ".tar.gz", *names]
    encoded = ["".join(f"%{b:02x}" for b in n.encode(errors="surrogatepass")) for n in names]
    found = attachments.among(f"swb:file/{'0' * 64}/1/{each or '%'}" for each in encoded)
    assert len({each.name.lower() for each in found}) == len(names)
    for each in found:
        assert each.name[0] not in ".-~" and not {"/", "\\", "\0", "\n"} & set(each.name)
        assert len(each.name.encode()) <= 255
    assert any(each.name.endswith("x.tar.gz") for each in found)
