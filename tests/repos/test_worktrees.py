import pytest

from swb.repos import worktrees
from tests.repos.repositories import git


@pytest.fixture
def worktree(tmp_path):
    root = tmp_path / "api"
    root.mkdir()
    (root / ".gitignore").write_text("*.csv\n*.pyc\nout/\nnode_modules/\ntarget/\n")
    git(root, "init")
    git(root, "config", "status.showUntrackedFiles", "no")
    git(root, "add", ".gitignore")
    git(root, "commit", "-m", "first")
    return worktrees.create(root, "kid")[0]


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("made by the worker")


@pytest.mark.parametrize("name", ["results.csv", "out/report.pdf", "draft.txt"])
def test_a_file_that_git_does_not_list_keeps_its_worktree(worktree, name):
    write(worktree, name)
    note = worktrees.remove_if_clean(worktree)
    assert (worktree / name).exists()
    assert str(worktree) in note and name.split("/")[0] in note


def test_caches_go_with_their_worktree(worktree):
    write(worktree, "src/__pycache__/a.pyc", "web/node_modules/x/index.js", "target/CACHEDIR.TAG")
    assert "no commits" in worktrees.remove_if_clean(worktree)
    assert not worktree.exists()
