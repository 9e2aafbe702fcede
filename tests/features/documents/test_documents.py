import json
from functools import partial

import pytest

from swb.machine.scratch import wait_until
from swb.protocol.errors import AmbiguousRecipient, Forbidden, InvalidArgument, NotFound, TooLarge
from swb.protocol.limits import MIB
from tests.features.rooms.conftest import Session, unique


@pytest.fixture
def alpha(trio):
    return trio[0]


def texts(session, name):
    found = session("doc_get", name=name)
    return [each["text"] for each in (found, *found.get("conflicts", ()))]


def listed(session):
    return {each["doc"]: each for each in session("docs")["docs"]}


def test_versions_are_numbered_and_kept(alpha, project):
    author = project.session(alpha)
    first = author("doc_put", name="Plan.md", text="one")["version"]
    second = author("doc_put", name="plan.md", text="two")["version"]
    assert author("doc_put", name="plan.md", text="two")["version"] == second
    assert texts(author, "PLAN.md") == ["two"]
    for version in ("1", first):
        assert author("doc_get", name="plan.md", version=version)["text"] == "one"
    history = author("doc_history", name="plan.md")
    assert [each["version"] for each in history["versions"]] == [second, first]
    with pytest.raises(NotFound, match="No version 3"):
        author("doc_get", name="plan.md", version="3")
    with pytest.raises(NotFound, match=r"Closest match: 'plan\.md'"):
        author("doc_get", name="plann.md")


def test_the_largest_text_reaches_another_host_exactly(trio, project):
    author, reader = project.session(trio[0]), project.session(trio[2])
    text = "é\r\n" + "\x01" * (MIB - 4)  # JSON makes this six times as long.
    author("doc_put", name="big", text=text)
    wait_until(lambda: "big" in listed(reader))
    assert texts(reader, "big") == [text]
    with pytest.raises(TooLarge, match="1,048,576"):
        author("doc_put", name="big", text=text + ".")


def test_an_edit_of_a_stale_read_keeps_both_and_says_so(alpha, project):
    quick, slow = project.session(alpha), project.session(alpha)
    quick("doc_put", name="plan", text="draft")
    slow("doc_get", name="plan")
    quick("doc_put", name="plan", text="quick's")
    answer = slow("doc_put", name="plan", text="slow's")
    assert answer["conflict"] and f"by {quick.name}@alpha" in answer["warning"]
    assert "edited concurrently" in quick.bodies()[0]
    # Writing again without reading settles nothing.
    slow("doc_put", name="plan", text="slow's again")
    assert texts(quick, "plan") == ["slow's again", "quick's"]
    assert listed(quick)["plan"]["conflict"]
    assert not quick("doc_put", name="plan", text="merged")["conflict"]
    assert texts(slow, "plan") == ["merged"]


def test_base_says_what_an_edit_replaces(alpha, project):
    author = project.session(alpha)
    for text in ("one", "two"):
        author("doc_put", name="plan", text=text)
    assert author("doc_put", name="plan", text="other two", base=["1"])["conflict"]
    assert not author("doc_put", name="plan", text="both", base=["2", "3"])["conflict"]


def test_edits_on_hosts_that_are_apart_are_both_kept(mesh, project):
    alpha, bravo = mesh.joined("alpha", "bravo")
    left, right = project.session(alpha), project.session(bravo)
    for name in ("plan", "notes"):
        left("doc_put", name=name, text="draft")
    wait_until(lambda: "notes" in listed(right))
    bravo.stop()
    left("doc_put", name="plan", text="left")
    left("doc_delete", name="notes")
    alpha.stop()
    bravo.start()
    for name in ("plan", "notes"):
        assert not right("doc_put", name=name, text="right")["conflict"]
    alpha.start()
    for session in (left, right):
        (notice,) = session.bodies(wait_seconds=50)
        assert "'plan' was edited concurrently" in notice
        wait_until(lambda s=session: len(s("doc_history", name="notes")["versions"]) == 3)
        assert texts(session, "notes") == ["right"]
    assert texts(left, "plan") == texts(right, "plan")
    assert sorted(texts(left, "plan")) == ["left", "right"]
    with pytest.raises(InvalidArgument, match=r"could be 2-\w+ or 2-\w+"):
        left("doc_get", name="plan", version="2")
    left("doc_put", name="plan", text="merged")
    wait_until(lambda: texts(right, "plan") == ["merged"])


def test_no_project_overwrites_anothers(alpha, project, other):
    name, ours, theirs = unique("plan"), project.session(alpha), other.session(alpha)
    ours("doc_put", name=name, text="ours")
    assert alpha.call("doc_get", name=name)["doc"] == f"{project.name}:{name}"
    with pytest.raises(NotFound):
        theirs("doc_delete", name=name)
    theirs("doc_put", name=name, text="theirs")
    assert (texts(ours, name), texts(theirs, name)) == (["ours"], ["theirs"])
    with pytest.raises(Forbidden):
        theirs("doc_put", name=f"{project.name}:{name}", text="theirs")
    with pytest.raises(AmbiguousRecipient, match=f"{other.name}:{name}"):
        alpha.call("doc_get", name=name)


def test_a_deleted_documents_name_can_be_used_again(alpha, project):
    author, name = project.session(alpha), unique("plan")
    author("doc_put", name=name, text="precious")
    author("doc_delete", name=name)
    assert name not in listed(author)
    with pytest.raises(NotFound):
        author("doc_get", name=name)
    assert not author("doc_put", name=name, text="new")["conflict"]
    assert texts(author, name) == ["new"]


def test_files_go_in_and_come_out(alpha, tmp_path):
    name, file = unique("notes"), tmp_path / "notes.md"
    file.write_bytes("\ufeff# Café\r\n\r\n".encode())
    assert json.loads(alpha.swb("doc", "put", name, str(file)).stdout)["size"] == 11
    assert alpha.call("doc_get", name=name)["text"] == "# Café\r\n\r\n"
    alpha.swb("doc", "put", name, stdin="second\n\n")
    assert alpha.swb("doc", "cat", name).stdout == "second\n\n"
    alpha.call("doc_put", me="operator", name=name, text="rival", base=["1"])
    refused = alpha.swb("doc", "cat", name)
    assert refused.returncode == 3 and "--version" in refused.stderr
    file.write_text("wide", "utf-16")
    assert "saved as UTF-8" in alpha.swb("doc", "put", name, str(file)).stderr


def test_a_person_in_no_project_edits_a_projects_document_only_after_reading_it(alpha, project):
    name, owner = unique("plan"), project.session(alpha)
    for each in (name, f"{name}-unread"):
        owner("doc_put", name=each, text="draft")
    put = partial(alpha.call, "doc_put", me="operator", text="edited")
    alpha.call("doc_get", me="operator", name=name)
    assert put(name=name)["project"] == project.name
    assert put(name=f"{name}-unread")["project"] is None
    assert texts(owner, name) == ["edited"]


def test_overwriting_an_unread_version_says_so(alpha, project):
    first = project.session(alpha)("doc_put", name="plan", text="one")["version"]
    answer = project.session(alpha)("doc_put", name="plan", text="two")
    assert not answer["conflict"] and f"replaces version {first}" in answer["warning"]


def test_whoever_takes_a_task_can_read_its_documents(alpha, project, other):
    creator, taker = project.session(alpha), other.session(alpha)
    creator("doc_put", name="brief", text="the creator's")
    taker("doc_put", name="brief", text="the taker's own")
    task_id = creator("task_create", title="Build it", documents=["brief"])["task_id"]
    (attached,) = taker("task_take", task_id=task_id)["task"]["documents"]
    assert texts(taker, attached) == ["the creator's"]
    with pytest.raises(NotFound, match="Closest match: 'brief'"):
        creator("task_create", title="Build it", documents=["breif"])


def test_a_cut_list_says_how_many_are_left_out(alpha, project):
    author = project.session(alpha)
    for name in "abc":
        author("doc_put", name=name, text=name)
    page = author("docs", limit=2)
    assert len(page["docs"]) == 2 and page["more"] == len(listed(author)) - 2


def test_empty_input_does_not_blank_a_document(alpha):
    me, name = Session(alpha, unique("s")), unique("plan")
    me("doc_put", name=name, text="keep")
    assert "is empty" in alpha.swb("doc", "put", name).stderr
    assert texts(me, name) == ["keep"]
    assert alpha.swb("doc", "put", name, "-m", "").returncode == 0
    assert texts(me, name) == [""]
