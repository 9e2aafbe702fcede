import json
import subprocess

from swb.machine.scratch import SWB
from tests.features.claims.conftest import sessions
from tests.repos.repositories import GIT_ENV, git, make_repo


def run(session, folder, *command):
    env = {**GIT_ENV, **session.host.env, "SWB_AGENT_ID": session.id}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def swb(session, folder, *arguments):
    done = run(session, folder, *SWB, *arguments)
    return done.returncode, json.loads(done.stdout or "null")


def test_claim_refuse_hand_over_and_release(solo, tmp_path):
    root = make_repo(tmp_path / "web", "example.com:acme/web")
    (root / "src").mkdir()
    a, b = sessions(solo, solo, cwd=str(root))
    code, claim = swb(a, root / "src", "claim", "app.py", "--exclusive")
    assert (code, claim["subject"]) == (0, "web:src/app.py")
    # From outside the repository, a plain path still means the session's checkout.
    code, refusal = swb(b, tmp_path, "claim", "src", "--exclusive")
    assert (code, refusal["held_by"][0]["holder"]) == (4, a.id)
    _, offer = swb(a, root, "handoff", claim["claim_id"], b.name, "--note", "yours")
    assert swb(b, root, "claim", "--handoff", offer["handoff_id"])[1]["note"] == "yours"
    assert swb(a, root, "release", claim["claim_id"])[0] == 3
    assert swb(b, root, "release", "src/app.py")[0] == 0
    _, listing = swb(a, root, "claims", "--all", "--subject", "web:**")
    assert [claim["state"] for claim in listing["claims"]] == ["released"]
    assert [offer["state"] for offer in listing["handoffs"]] == ["accepted"]


def test_check_guards_a_real_commit(solo, tmp_path):
    root = make_repo(tmp_path / "mine")
    (me,) = sessions(solo, cwd=str(root))
    (other,) = sessions(solo, cwd=str(make_repo(tmp_path / "theirs")))
    hook = root / ".git/hooks/pre-commit"
    hook.write_text("#!/bin/sh\nexec swb claims --check\n")
    hook.chmod(0o755)
    (root / "docs").mkdir()
    for name in ("own.py", "docs/café [1].md"):
        (root / name).write_text(name)
    me.take("own.py")
    git(root, "add", ".")
    assert run(me, root, "git", "commit", "-m", "first").returncode == 0

    held = other.take("docs/*.md", note="rewriting the guide")
    git(root, "mv", "docs/café [1].md", "moved.txt")
    refused = run(me, root, "git", "commit", "-m", "second")
    assert refused.returncode
    assert "rewriting the guide" in refused.stderr
    assert swb(me, root / "docs", "claims", "--check")[0] == 4
    assert swb(me, root, "claims", "--check", "own.py")[0] == 0
    other("release", claim_id=held["claim_id"])
    other.claim("docs/*.md")
    assert swb(me, root / "docs", "claims", "--check", "new.md")[0] == 3
    assert swb(me, root, "claims", "--check", "docs")[0] == 3

    outside = run(me, tmp_path, *SWB, "claims", "--check")
    assert outside.returncode == 3
    assert "git checkout" in outside.stdout + outside.stderr


def test_check_runs_no_program_that_the_repository_names(solo, tmp_path):
    root = make_repo(tmp_path / "api")
    (me,) = sessions(solo, cwd=str(root))
    (root / "a.py").touch()
    git(root, "add", ".")
    git(root, "config", "core.fsmonitor", "touch ran; false")
    assert swb(me, root, "claims", "--check")[0] == 0
    assert not (root / "ran").exists()


def test_a_tilde_that_no_shell_has_expanded_is_the_home_folder(solo):
    root = make_repo(solo.home / "tilde", "example.com:acme/tilde")
    (me,) = sessions(solo, cwd=str(root))
    assert solo.call("claim", me=me.id, subject="~/tilde/a.py")["subject"] == "tilde:a.py"


def test_a_claim_is_released_by_its_words_after_its_folder_comes_or_goes(solo, tmp_path):
    root = make_repo(tmp_path / "shifting", "example.com:acme/shifting")
    (me,) = sessions(solo, cwd=str(root))
    (root / "src/old").mkdir(parents=True)
    claims = {text: me.take(text) for text in ("src/old", "src/new", "deploy")}
    (root / "src/old").rename(root / "src/new")
    (root / "deploy").mkdir()
    for text, claim in claims.items():
        assert solo.call("release", me=me.id, claim_id=text)["claim_id"] == claim["claim_id"]
