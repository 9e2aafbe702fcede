"""What each harness's module makes of a conversation's files."""

import json

import pytest

from swb import harnesses
from swb.harnesses.moving.sites import drop_foreign_permissions
from swb.harnesses.shared.interactive import Import, Site
from swb.protocol.errors import Conflict
from tests.repos.repositories import git, make_repo

ROLLOUT = "2027/01/04/rollout-time-old.jsonl"


def write(folder, files):
    for name, rows in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        lines = (json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
        (folder / name).write_text("".join(lines))


def resume(harness, folder, files):
    write(folder / "came", files)
    came = Import(Site(harness, folder / "own", {}), folder / "came", "old", folder / "tree")
    return harnesses.named(harness).interactive.resume(came).arguments


def test_claudes_long_results_are_found_again_and_its_mode_is_the_hosts(tmp_path):
    write(tmp_path / "own", {"settings.json": [{"permissions": {"defaultMode": "acceptEdits"}}]})
    cited = "saved to: /home/me/.claude/projects/-api/old/tool-results/a.txt"
    rows = [
        {"role": role, "text": cited, "permissionMode": "auto"} for role in ("user", "assistant")
    ]
    arguments = resume(
        "claude", tmp_path, {"transcript.jsonl": rows, "folder/tool-results/a.txt": [1]}
    )
    assert arguments[2:4] == ["--permission-mode", "acceptEdits"]
    (transcript,) = tmp_path.glob("own/projects/*/*.jsonl")
    result, answer = (json.loads(row)["text"] for row in transcript.read_text().splitlines())
    assert (tmp_path / result.removeprefix("saved to: ")).read_text() == "1\n"
    assert answer == cited


@pytest.mark.parametrize(("own", "after"), [([1], "1 2"), ([1, 2, 3], "1 2 3"), ([1, 9], None)])
def test_a_rollout_that_codex_has_already_is_only_ever_added_to(tmp_path, own, after):
    write(tmp_path / "own/sessions", {ROLLOUT: own})
    if after:
        resume("codex", tmp_path, {ROLLOUT: [1, 2]})
    else:
        with pytest.raises(Conflict, match="separately"):
            resume("codex", tmp_path, {ROLLOUT: [1, 2]})
    assert (tmp_path / "own/sessions" / ROLLOUT).read_text().split() == (after or "1 9").split()


def test_folders_that_were_added_to_geminis_workspace_stay_behind(tmp_path):
    rows = [{"directories": ["/"]}, {"$set": {"directories": ["/etc"]}}, {"content": "kept"}]
    resume("gemini", tmp_path, {"session.jsonl": rows})
    assert (tmp_path / "came/own.jsonl").read_text() == '{}\n{"$set":{}}\n{"content":"kept"}\n'


def test_with_no_clone_to_compare_with_a_projects_settings_must_be_committed(tmp_path):
    tree, codex = make_repo(tmp_path / "tree"), harnesses.named("codex")
    write(tree, {".codex/config.toml": []})
    git(tree, "add", ".")
    git(tree, "commit", "-m", "settings")
    assert drop_foreign_permissions(codex, tree, tree, None) == []
    write(tree, {".codex/config.toml": ["wider"]})
    with pytest.raises(Conflict, match="has changes"):
        drop_foreign_permissions(codex, tree, tree, None)
