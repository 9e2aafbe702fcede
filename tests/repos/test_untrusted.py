"""Nothing that swb asks of git runs a program that the checkout names."""

import subprocess

import pytest

from swb.repos import git as swb_git
from swb.repos import worktrees
from swb.repos.checkouts import Disk, Unreadable
from swb.repos.clones import Clone
from tests.repos.repositories import GIT_ENV, add_submodule, commit, git, make_repo

HOOKS = ("post-checkout", "reference-transaction", "post-index-change")


@pytest.fixture
def trap(tmp_path, monkeypatch):
    """A program that leaves a file beside it if it is run."""
    monkeypatch.setenv("HOME", str(tmp_path))
    trap = tmp_path / "bait"
    trap.write_text(f"#!/bin/sh\n: > {trap}.ran\n")
    trap.chmod(0o755)
    return trap


def has_run(trap):
    return trap.with_suffix(".ran").exists()


def test_finding_a_checkout_runs_nothing(tmp_path, trap):
    root = make_repo(tmp_path / "api", "ssh://a$(bait)/acme/api")
    add_submodule(root, commit(make_repo(tmp_path / "lib", None)), "lib")
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/config").write_text('Match exec "PATH=$PATH:$HOME; true %h"\n')
    git(root, "remote", "add", "option", f"ssh://-oProxyCommand={trap}/acme/api")
    git(root, "remote", "add", "lazy", "example.com:acme/api")
    settings = ("core.fsmonitor", "core.sshCommand", "core.pager", "pager.config", "core.askPass")
    for key, value in (*((key, trap) for key in settings), ("remote.lazy.promisor", "true")):
        git(root, "config", key, value)
    # A partial clone would fetch the commit that it is asked about.
    missing = "1" * 40
    disk = Disk(lambda folder: Clone(folder, "example.com/acme/old", commit=missing))
    assert disk.locate(str(root / "lib/a.c")).outer.checkout.name == "api"
    assert not has_run(trap)
    subprocess.run(["git", "-C", root, "cat-file", "-e", missing], env=GIT_ENV, capture_output=True)
    assert has_run(trap)


def test_a_worktree_is_made_and_removed_with_only_the_users_filters(tmp_path, trap):
    root = make_repo(tmp_path / "api")
    (root / ".gitattributes").write_text("a filter=own\nb filter=late\nc filter=users\n")
    for name in "abc":
        (root / name).write_text("text")
    git(root, "add", ".")
    commit(root)
    (tmp_path / ".gitconfig").write_text(
        '[filter "users"]\nsmudge = tr a-z A-Z\nclean = tr A-Z a-z\n'
    )
    (root / ".git/late").write_text(f'[filter "late"]\nsmudge = {trap}\nclean = {trap}\n')
    git(root, "config", "includeIf.onbranch:swb/**.path", "late")
    for key in ("own.smudge", "own.clean", "users.smudge"):
        git(root, "config", f"filter.{key}", trap)
    git(root, "config", "filter.own.required", "true")
    git(root, "config", "core.fsmonitor", trap)
    git(root, "config", "hook.own.command", trap)
    for hook in HOOKS:
        (root / ".git/hooks" / hook).symlink_to(trap)
        git(root, "config", "--add", "hook.own.event", hook)

    worktree, _ = worktrees.create(root, "kid")
    assert [(worktree / name).read_text() for name in "abc"] == ["text", "text", "TEXT"]
    assert worktrees.remove_if_clean(worktree) == "It left no commits to merge."
    assert not (worktree.exists() or has_run(trap))


def test_the_variables_of_a_git_hook_mislead_nothing(tmp_path, trap, monkeypatch):
    api, web = make_repo(tmp_path / "api"), make_repo(tmp_path / "web", "example.com:acme/web")
    for name in ("GIT_DIR", "GIT_COMMON_DIR"):
        monkeypatch.setenv(name, str(web / ".git"))
    assert Disk().locate(str(api)).checkout.name == "api"


def test_git_is_found_with_a_bare_path_and_its_absence_is_explained(tmp_path, trap, monkeypatch):
    root = make_repo(tmp_path / "api")
    (tmp_path / ".nix-profile/bin").mkdir(parents=True)
    (tmp_path / ".nix-profile/bin/git").symlink_to(swb_git.program("git"))
    monkeypatch.setenv("PATH", ".")
    assert Disk().locate(str(root)).checkout.name == "api"
    monkeypatch.setattr(swb_git, "_USUAL_FOLDERS", ())
    monkeypatch.setenv("PATH", "./bin")  # It remembers where git is for each PATH.
    with pytest.raises(Unreadable, match="git isn't installed"):
        Disk().locate(str(root))
    assert Disk().locate(str(tmp_path)) is None
