"""Tables follow the code that folds them, on a real daemon."""

import shutil
from pathlib import Path

import swb


def test_a_changed_fold_applies_to_old_events_though_no_table_changed(mesh, tmp_path):
    shutil.copytree(Path(swb.__file__).parent, tmp_path / "swb")
    fold = tmp_path / "swb/features/rooms/register.py"
    fixed = fold.read_text()
    fold.write_text(fixed.replace('"about": event.about', '"about": None'))
    host = mesh.add("box", PYTHONPATH=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")
    created = host.start().call("room_create", me="operator", room="design", about="The API")
    assert created["about"] is None
    host.stop()
    fold.write_text(fixed)
    assert [room["about"] for room in host.start().call("rooms")["rooms"]] == ["The API"]
