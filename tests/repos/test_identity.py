"""Which checkouts are one repository, as claims, rooms and documents on two hosts see it."""

import os
import shutil
import unicodedata

import pytest

from tests.features.claims.conftest import Session
from tests.features.claims.test_edits import edit, whole_edit
from tests.repos.repositories import (
    add_submodule,
    case_folding_disk,
    clone,
    commit,
    git,
    jj,
    make_repo,
)


def at(host, folder):
    return Session(host, cwd=str(folder))


def is_refused(session, subject):
    taken = session.take(subject)
    if taken["outcome"] != "refused":
        session("release", claim_id=taken["claim_id"])
    return taken["outcome"] == "refused"


def catch_up(*sessions):
    """An exclusive claim waits until each host holds what the other held."""
    for session in sessions:
        assert not is_refused(session, "SYNC-1")


def add_fork(root, name):
    git(root, "remote", "rename", "origin", "upstream")
    git(root, "remote", "add", "origin", f"git@example.com:me/{name}.git")


CHANGES = {
    "fork": add_fork,
    "renamed fork": lambda root, name: add_fork(root, f"my-{name}"),
    "moved": lambda root, name: git(root, "remote", "set-url", "origin", f"a.org:b/new-{name}"),
    "removed": lambda root, name: git(root, "remote", "remove", "origin"),
    "first": lambda root, name: git(root, "remote", "add", "origin", f"example.com:acme/{name}"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_claims_rooms_and_documents_outlast_a_change_of_remotes(pair, tmp_path, name, change):
    alpha, bravo = pair
    remote = f"git@example.com:acme/{name}.git"
    root = commit(make_repo(tmp_path / "work", None if change == "first" else remote))
    holder = at(alpha, root)
    holder.take("src/**")
    holder("doc_put", name="plan", text="one")
    holder("room_create", room="design")
    alpha.call("send", from_=holder.id, to="#design", body="before")

    CHANGES[change](root, name)
    beside, far = at(alpha, root), at(bravo, make_repo(tmp_path / "far", remote))
    for other in (beside, far):
        assert is_refused(other, "src/a.py")
        assert holder.label in edit(other, "src/a.py")
        assert other("doc_get", name="plan")["doc"] == "plan"
        other("doc_put", name="plan", text=other.name)
        assert other("room_create", room="design")["room"] == "#design"
        catch_up(other)
    assert [doc["doc"] for doc in holder("docs")["docs"]] == ["plan"]
    assert holder("doc_get", name="plan")["text"] == far.name
    bravo.call("send", from_=far.id, to="#design", body="after")
    bravo.call("send", from_=far.id, to=f"#{name}", body="to the project")
    for reader in (holder, beside):
        reader.hears("to the project")
        posts = reader("room_history", room="design")["messages"]
        assert [post["body"] for post in posts] == ["before", "after"]
        assert len(reader("rooms")["rooms"]) == 2
    assert len(alpha.call("peers", project=name)["peers"]) == 3
    assert holder.take("src/**")["outcome"] == "renewed"
    holder.take("b.py")
    assert is_refused(far, "b.py")
    assert holder("release", claim_id="src/**")["state"] == "released"


def test_claims_that_turn_out_to_share_a_repository_are_settled(pair, tmp_path, name):
    root = make_repo(tmp_path / "fork", f"example.com:me/{name}")
    first = at(pair[0], root)
    second = at(pair[1], make_repo(tmp_path / "main", f"example.com:acme/{name}"))
    assert [each.take("a.py")["certainty"] for each in (first, second)] == ["confirmed"] * 2
    git(root, "remote", "add", "upstream", f"https://example.com/acme/{name}")
    first("claims", subject="a.py")
    assert first.label in second.hears("You lost")


def test_two_forks_share_their_project_room(pair, tmp_path, name):
    forks = []
    for host in pair:
        root = make_repo(tmp_path / host.name, f"example.com:{host.name}/{name}")
        git(root, "remote", "add", "upstream", f"example.com:acme/{name}")
        forks.append(at(host, root))
    catch_up(*forks)
    for fork in forks:
        fork.host.call("send", from_=fork.id, to=f"#{name}", body=fork.name)
        catch_up(fork)
    for caller in (*forks, pair[0].call):
        history = caller("room_history", room=name)
        assert [post["body"] for post in history["messages"]] == [fork.name for fork in forks]
        assert {post["room"] for post in history["messages"]} == {f"#{name}"}
    forks[0]("room_leave", room=name)
    catch_up(forks[0])
    assert forks[1]("rooms")["rooms"][0]["members"] == [forks[1].label]


@pytest.mark.parametrize("kept_as", [None, "upstream", "template"])
def test_projects_from_one_template_stay_apart(pair, tmp_path, name, kept_as):
    template = commit(make_repo(tmp_path / "template", f"example.com:acme/{name}"))
    made = []
    for host in pair:
        root = clone(template, tmp_path / host.name, f"example.com:acme/{name}")
        at(host, root)
        git(root, "remote", *(["rename", "origin", kept_as] if kept_as else ["remove", "origin"]))
        git(root, "remote", "add", "origin", f"example.com:acme/{name}-{host.name}")
        made.append(at(host, root))
    one, other = made
    one.take("README.md")
    one("doc_put", name="notes", text="ours")
    catch_up(one)
    assert not is_refused(other, "README.md")
    assert other("docs")["docs"] == []


def test_another_repository_in_the_same_folder_inherits_nothing(pair, tmp_path, name):
    root = commit(make_repo(tmp_path / "work", f"example.com:acme/{name}"))
    at(pair[0], root).take("a.py")
    shutil.rmtree(root)
    commit(make_repo(root, f"example.com:other/{name}"), "another")
    assert not is_refused(at(pair[0], root), "a.py")


def test_a_shallow_clone_is_its_source(pair, tmp_path, name):
    remote = f"example.com:acme/{name}"
    root = commit(commit(make_repo(tmp_path / "full", remote)), "second")
    at(pair[0], root).take("a.py")
    shallow = clone(root, tmp_path / "shallow", remote, "--depth=1")
    assert is_refused(at(pair[1], shallow), "a.py")


@pytest.mark.parametrize(
    ("config", "written"),
    [
        ("Host example.com\n HostName inner.example.net", "git@example.com:"),
        ("Include more", "git@work:"),
        ("Match host wor*\n HostName example.com", "git@work:"),
        ("Host ex*\n HostName %h.com", "ssh://git@example/"),
    ],
)
def test_one_hosts_ssh_config_does_not_split_a_repository(pair, tmp_path, name, config, written):
    alpha, bravo = pair
    (bravo.home / ".ssh").mkdir(exist_ok=True)
    (bravo.home / ".ssh/more").write_text("Host work\n HostName example.com\n")
    (bravo.home / ".ssh/config").write_text(config)
    plain = at(alpha, make_repo(tmp_path / "a", f"git@example.com:acme/{name}"))
    aliased = at(bravo, make_repo(tmp_path / "b", f"{written}acme/{name}"))
    try:
        plain.take("a.py")
        aliased.take("b.py")
        assert is_refused(aliased, "a.py") and is_refused(plain, "b.py")
    finally:
        (bravo.home / ".ssh/config").unlink()


@pytest.mark.long
def test_a_claim_on_a_folder_covers_the_submodules_in_it(pair, tmp_path, name):
    alpha, bravo = pair
    deep = commit(make_repo(tmp_path / "deep", f"example.com:acme/deep-{name}"))
    lib = commit(make_repo(tmp_path / "lib", f"example.com:acme/lib-{name}"))
    root = make_repo(tmp_path / "api", f"example.com:acme/{name}")
    add_submodule(root, add_submodule(lib, deep, "deep"), "vendor/[lib]")
    holder, other = at(bravo, clone(root, tmp_path / "without submodules")), at(alpha, root)
    holder.take("vendor/**")
    for path in ("vendor/[lib]/a.c", "vendor/[lib]/deep/a.c"):
        assert is_refused(other, path)
        assert other("claims", files=[path])["claims"]
    assert holder.label in edit(other, "vendor/[lib]/deep/a.c")
    assert alpha.swb("claims", "--check", str(root / "vendor/[lib]")).returncode == 4

    holder("release", claim_id="vendor/**")
    other.take("vendor/[lib]/a.c")
    assert is_refused(holder, "vendor/**") and not is_refused(holder, "vendor/l/**")
    assert is_refused(at(bravo, lib), "a.c")


def test_a_checkout_that_merely_lies_in_another_is_not_part_of_it(pair, tmp_path, name):
    outer = make_repo(tmp_path / "home", f"example.com:me/{name}")
    add_submodule(outer, commit(make_repo(tmp_path / "theme", None)), "theme")
    at(pair[0], outer).take("**")
    assert not is_refused(at(pair[0], make_repo(outer / "code", None)), "a.py")


@pytest.mark.parametrize("layout", ["--colocate", "--no-colocate"])
@pytest.mark.parametrize("has_remote", [True, False])
def test_jj_workspaces_are_checkouts(pair, tmp_path, name, layout, has_remote):
    jj(tmp_path, "git", "init", layout, name)
    if has_remote:
        jj(tmp_path / name, "git", "remote", "add", "origin", f"example.com:acme/{name}")
    jj(tmp_path / name, "workspace", "add", "../second")
    holder, second = at(pair[0], tmp_path / name), at(pair[0], tmp_path / "second")
    assert holder.take("src/**")["subject"] == f"{name}:src/**"
    assert is_refused(second, "src/a.py")
    assert holder.label in edit(second, "src/a.py")


def test_a_disk_that_ignores_case_beside_one_that_does_not(pair, tmp_path, name):
    remote = f"example.com:acme/{name}"
    linux, beside = (at(pair[1], make_repo(tmp_path / each, remote)) for each in "ab")
    with case_folding_disk(tmp_path / "disk") as (disk, _):
        mac = at(pair[0], make_repo(disk / "Work", remote))
        mac.take("Src/A.py")
        assert is_refused(linux, "src/a.py") and is_refused(linux, "src/*.PY")
        assert is_refused(at(pair[0], disk / "WORK"), "SRC/a.py")
        assert mac("release", claim_id="src/a.py")["state"] == "released"

        linux.take("Docs/É[A-C].md")
        assert not is_refused(beside, "docs/éb.md")
        assert is_refused(mac, "docs/éb.md")
        assert linux.label in edit(mac, "DOCS/éb.md")

        whole_edit(mac, "README.md")
        whole_edit(linux, "readme.md")
        assert linux.label in mac.hears("readme.md")

        # With no remote it is known by its path, however that was typed.
        at(pair[0], make_repo(disk / "Local", None)).take("a.py")
        assert is_refused(at(pair[0], disk / "LOCAL"), "a.py")


@pytest.mark.parametrize("on_disk", ["NFC", "NFD"])
def test_both_forms_of_an_accent_are_one_name(pair, tmp_path, name, on_disk):
    remote, folder = f"example.com:acme/{name}", unicodedata.normalize(on_disk, "café")
    root = make_repo(tmp_path / folder, remote)
    (root / folder).mkdir()
    inside, other = at(pair[0], root / folder), at(pair[1], make_repo(tmp_path / "b", remote))
    assert inside.take("a.py")["subject"] == f"{name}:café/a.py"
    for form in ("NFC", "NFD"):
        assert is_refused(other, unicodedata.normalize(form, "café/a.py"))
    assert inside.claim(f"{root}/{folder}")["subject"] == f"{name}:café/**"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_checkout_of_another_user_is_known(pair, tmp_path, name):
    ours, theirs = (make_repo(tmp_path / each, f"example.com:acme/{name}") for each in "ab")
    for path in (theirs, *theirs.rglob("*")):
        os.chown(path, 12345, 12345)
    at(pair[0], ours).take("a.py")
    assert is_refused(at(pair[0], theirs), "a.py")


@pytest.mark.long
def test_a_change_made_while_agentd_was_off_is_followed(mesh, tmp_path):
    host, root = mesh.add("solo").start(), commit(make_repo(tmp_path / "api", None))
    writer = at(host, root)
    writer("doc_put", name="plan", text="one")
    writer("end")
    host.stop()
    git(root, "remote", "add", "origin", "example.com:acme/shop")
    host.start()
    assert [doc["doc"] for doc in host.call("docs", cwd=str(root))["docs"]] == ["plan"]


def test_removing_a_forks_upstream_parts_them_again(pair, tmp_path, name):
    fork = make_repo(tmp_path / "fork", f"example.com:me/{name}")
    git(fork, "remote", "add", "upstream", f"example.com:acme/{name}")
    at(pair[0], make_repo(tmp_path / "main", f"example.com:acme/{name}")).take("a.py")
    session = at(pair[0], fork)
    assert is_refused(session, "a.py")
    git(fork, "remote", "remove", "upstream")
    assert not is_refused(session, "a.py")
