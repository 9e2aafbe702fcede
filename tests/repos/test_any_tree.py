"""Any generated working tree arrives identical, and leaves the sender's untouched."""

from random import Random

import pytest

from swb.repos.snapshots import Held
from swb.repos.store import Store
from tests.repos.repositories import git, make_repo
from tests.repos.trees import as_seen, disturb, fingerprint

REPO = "example.com/acme/api"
SEEDS = [*range(2), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 24))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_tree_arrives_identical(tmp_path, monkeypatch, seed):
    monkeypatch.setenv("HOME", str(tmp_path))
    random, root, pack = Random(seed), make_repo(tmp_path / "api"), tmp_path / "pack"
    (root / ".gitignore").write_text("*.log\n")
    disturb(root, random, 20)
    clones = []
    if seed % 2:
        git(tmp_path, "clone", "--bare", f"file://{root}", "clone")
        git(root, "fetch", tmp_path / "clone", "+refs/heads/*:refs/remotes/origin/*")
        clones = [str(tmp_path / "clone")]
    source, receiver = Store(tmp_path / "sender").source(root), Store(tmp_path / "receiver")
    copy, held = receiver.copy(tmp_path / "copy"), None

    for turn in range(4):
        disturb(root, random, random.choice((2, 15)))
        before = fingerprint(root)
        snapshot = source.take()
        repository = receiver.repository(REPO, snapshot, clones)
        held = random.choice([held, None, Held()]) or repository.holds(source.candidates(snapshot))
        source.pack(snapshot, held, pack)
        assert (fingerprint(root), snapshot.notes) == (before, ())

        repository = receiver.receive(REPO, snapshot, pack, clones)
        held = repository.receive(snapshot, pack)
        clones = clones if repository.is_clone else []
        copy.update(repository, snapshot)
        opened = receiver.open(repository, snapshot, f"turn{turn}", tmp_path / f"turn{turn}")
        assert as_seen(root) == as_seen(tmp_path / f"turn{turn}") == as_seen(copy.folder)
        assert receiver.source(opened.path).take().commit == snapshot.commit
        # As a command that runs there might.
        disturb(copy.folder, random, random.choice((0, 6)))
        (copy.folder / "kept.log").touch()
        for output in copy.folder.rglob("out.log"):
            if not output.is_dir():
                output.unlink()
    git(repository.folder, "fsck", "--connectivity-only")
