"""Folders for files that are being written, and clearing away the abandoned ones."""

from concurrent.futures import ThreadPoolExecutor

from swb.system.drafts import PREFIX, draft_folder, remove_abandoned


def test_a_new_draft_is_never_taken_for_an_abandoned_one(tmp_path):
    def write(_):
        with draft_folder(tmp_path) as draft:
            (draft / "file").write_text("text")
            return (draft / "file").read_text()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write, range(200))) == {"text"}


def test_clearing_away_follows_no_link(tmp_path):
    """Drafts are made in checkouts too, where anyone's commit may have put links."""
    (outside := tmp_path / "outside").mkdir()
    (tmp_path / f"{PREFIX}folder").symlink_to(outside)
    (tmp_path / f"{PREFIX}file").mkdir()
    (tmp_path / f"{PREFIX}file/lock").symlink_to(outside / "made")
    remove_abandoned(tmp_path)
    assert not list(outside.iterdir())
