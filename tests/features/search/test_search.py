import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swb.features.search import words
from swb.features.search.index import Entry, Index, Position, Query
from swb.machine.scratch import wait_until
from swb.protocol.errors import InvalidArgument, UnknownRecipient
from tests.features.rooms.conftest import Session, unique

TEXTS = [
    "the foo-bar flag takes a:b pairs",
    "bar comes before foo here",
    'she said "ship it" AND left',
    "Café in Łódź, καφές and Việt",
    "我们明天做数据库迁移\uff0c然后部署API服务",
    "テストが失敗しました 데이터베이스를",
    "the tests are failing in src/auth/login.py",
    "deployed🚀today",
    "NEAR(x y) {title}: c++ 100% don't",
    "नमस्ते दुनिया",
]


def find(host, query, **fields):
    return host.call("search", query=query, **fields)["hits"]


def snippets(host, query, **fields):
    return [hit["snippet"] for hit in find(host, query, **fields)]


@pytest.fixture(scope="module")
def author(solo):
    session = Session(solo, "author")
    for text in TEXTS:
        session.send("operator", text)
    return session


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("foo-bar", [0]),
        ("a:b", [0]),
        ("FOO bar", [1, 0]),
        ('"before foo"', [1]),
        ("“foo before”", []),
        ('"ship it', [2]),
        ("AND", [3, 2]),
        ("foo OR ship", []),
        ("cafe lodz καφες viet", [3]),
        ("cafe\u0301", [3]),
        ("数据库", [4]),
        ("迁移 api", [4]),
        ("库数", []),
        ("失敗 데이터", [5]),
        ("test fails", [6]),
        ("auth/login.py", [6]),
        ("logi*", [6]),
        ("logi", []),
        ("- faili*", [6]),
        ("🚀", [7]),
        ("today", [7]),
        ("NEAR(x y) {title}: c++ don't", [8]),
        ("दुनिया", [9]),
        ("foo - flag", [0]),
        *((noise, []) for noise in ["", " ", '"', "*", "-", "^(", "\x00", "'; DROP TABLE entries"]),
    ],
)
def test_whatever_is_typed_is_a_query(solo, author, query, expected):
    assert snippets(solo, query, sender="author") == [TEXTS[number] for number in expected]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.text(), st.text(st.characters(codec="utf-8") | st.sampled_from('"*:^ ({-数é🚀\ufe0f')))
def test_no_text_is_a_syntax_error_and_a_match_keeps_its_place(query, before):
    original = words.cleaned(f"{before} zq7needle 数据")
    index = Index(":memory:")
    index.open()
    index.update([], [Entry("t", "", words.indexed(original), "", 0, b"", original)], Position())
    index.search(Query(query + before, [], None, None, 1))
    (found,) = index.search(Query("zq7needle", [], None, None, 1))
    assert [found.snippet.text[a:b] for a, b in found.snippet.matches] == ["zq7needle"]
    index.close()


@pytest.mark.parametrize("word", ["migration", "running", "payload", "serializer", "silently"])
def test_every_prefix_of_a_word_finds_it_despite_stemming(solo, author, word):
    msg_id = Session(solo, unique("s")).send("operator", word)["msg_id"]
    for length in range(3, len(word) + 1):
        assert msg_id in [hit["id"] for hit in find(solo, f"{word[:length]}*")], word[:length]


@pytest.mark.parametrize(
    ("prefix", "wanted", "unwanted"),
    [
        ("tes", "tests", "team"),
        ("bus", "bus", "build"),
        ("pay", "payload", "paint"),
        ("use", "user", "usb"),
        ("keys", "keystore", "keiretsu"),
        ("analys", "analysis", "analyze"),
    ],
)
def test_a_prefix_is_not_stemmed(solo, prefix, wanted, unwanted):
    me = Session(solo, unique("s"))
    for word in (wanted, unwanted):
        me.send("operator", word)
    assert [hit["snippet"] for hit in find(solo, f"{prefix}*", sender=me.name)] == [wanted]


def test_a_task_is_found_by_its_title_and_by_coloured_output(solo):
    me = Session(solo, unique("s"))
    task_id = me("task_create", title="Run checks")["task_id"]
    output = "\x1b[1;31mFAILED\x1b[0m fetching\rfetched"
    me("task_update", task_id=task_id, status="completed", result=output)
    for word in ("checks", "FAILED"):
        (hit,) = find(solo, word, sender=me.name)
        assert hit["snippet"] == "Run checks FAILED fetching fetched"
        assert [hit["snippet"][a:b] for a, b in hit["matches"]] == [word]


def test_a_snippet_shows_where_the_words_meet(solo, project):
    filler = "lorem ipsum 填充 " * 5000
    text = f"kestrel {filler} the kestrel met an Osprey\nat dawn {filler}"
    project.session(solo)("doc_put", name="birds", text=text)
    (hit,) = find(solo, "kestrel osprey")
    assert "the kestrel met an Osprey at dawn" in hit["snippet"] and len(hit["snippet"]) < 170
    assert [hit["snippet"][a:b] for a, b in hit["matches"]] == ["kestrel", "Osprey"]


@pytest.mark.parametrize(("query", "written"), [("crepe", "Crêpe"), ("tern", "terns")])
def test_a_snippet_finds_its_word_deep_in_a_long_text(solo, project, query, written):
    me = project.session(solo)
    me("doc_put", name=query, text=f"pattern {'lorem ipsum ' * 5000}{written}")
    (hit,) = find(solo, query, sender=me.name)
    assert [hit["snippet"][a:b] for a, b in hit["matches"]] == [written]


def test_every_kind_is_found_and_can_be_filtered(solo, project, other):
    word, us, them = unique("heron"), project.session(solo), other.session(solo)
    task = us("task_create", title=f"Count each {word}")["task_id"]
    us("doc_put", name="notes", text=f"a {word} nests here")
    mail = us.send(them.name, f"saw a {word}", ticket="BIRD-12")
    for session in (us, them):
        session("room_create", room="birds")
        session.send("#birds", f"{word} from {session.name}")

    def kinds(**filters):
        return [hit["kind"] for hit in solo.call("search", query=word, **filters)["hits"]]

    assert kinds() == ["task", "room", "room", "mail", "doc"]  # A title first, then the newest.
    assert kinds(kind="doc") == ["doc"]
    assert kinds(sender=them.name) == kinds(sender=them.id) == kinds(project=other.repo) == ["room"]
    assert kinds(project=project.name) == ["task", "room", "mail", "doc"]
    assert kinds(since="1h") == kinds(since="2020-01-01") == kinds()
    assert kinds(since="2999-01-01T00:00Z") == []
    assert snippets(solo, word, me=us.id, room="#birds") == [f"{word} from {us.name}"]
    by_kind = {hit["kind"]: hit for hit in find(solo, word)}
    assert (by_kind["task"]["id"], by_kind["mail"]["id"]) == (task, mail["msg_id"])
    assert word in us("doc_get", name=by_kind["doc"]["id"])["text"]
    assert [hit["id"] for hit in find(solo, "bird-12")] == [mail["msg_id"]]
    with pytest.raises(UnknownRecipient):
        kinds(sender="nobody")
    with pytest.raises(InvalidArgument, match="30m"):
        kinds(since="lately")

    paged, cursor = [], None
    for _ in range(5):
        page = solo.call("search", query=word, limit=1, cursor=cursor)
        paged, cursor = paged + page["hits"], page["next_cursor"]
    assert (paged, cursor) == (find(solo, word), None)


def test_a_task_is_found_by_all_its_text_until_it_is_deleted(solo, project):
    me = project.session(solo)
    task = me("task_create", title="Survey", description="look for plovers")["task_id"]
    assert [hit["id"] for hit in find(solo, "survey plover")] == [task]
    me("task_take", task_id=task)
    me("task_update", task_id=task, note="only dunlins so far")
    me("task_update", task_id=task, status="completed", result="three avocets")
    assert [hit["id"] for hit in find(solo, "plover dunlin avocet")] == [task]
    me("task_delete", task_id=task)
    assert find(solo, "plover") == []


def test_only_a_documents_current_versions_are_found(solo, project):
    me = project.session(solo)
    me("doc_put", name="plan", text="puffin")
    assert snippets(solo, "puffin") == ["puffin"]
    me("doc_put", name="plan", text="gannet")
    me("doc_put", name="plan", text="fulmar", base=["1"])
    assert find(solo, "puffin") == []
    assert snippets(solo, "gannet") == ["fulmar gannet"]
    me("doc_delete", name="plan")
    assert find(solo, "gannet") == []


def test_the_command_line_searches(solo, author):
    (hit,) = json.loads(solo.swb("search", "foo-bar", "--kind", "mail", "--flag", "-takes").stdout)[
        "hits"
    ]
    assert (hit["sender"], hit["title"]) == ("author@solo", "to operator@solo")


def test_the_log_is_indexed_without_a_search(solo, author):
    author.send("operator", "unprompted")
    with closing(sqlite3.connect(solo.state_dir / "swb.search")) as index:
        wait_until(lambda: index.execute("SELECT 1 FROM entries('unprompted')").fetchall())


def test_the_index_recovers_from_damage_and_follows_a_restore(mesh, tmp_path):
    host = mesh.add("solo").start()
    database, index = host.state_dir / "swb.db", host.state_dir / "swb.search"

    def note(text):
        host.call("send", from_="operator", to="operator", body=f"note {text}")

    note("kept")
    assert snippets(host, "note") == ["note kept"]
    host.stop()
    shutil.copy(database, tmp_path / "backup")
    index.write_bytes(index.read_bytes()[:4096] + b"\xff" * 40_000)
    host.start()
    note("lost")
    assert snippets(host, "note") == ["note lost", "note kept"]
    host.stop()
    shutil.copy(tmp_path / "backup", database)
    host.start()
    for text in ("new", "newer"):
        note(text)
    assert snippets(host, "note") == ["note newer", "note new", "note kept"]
    assert not list(host.state_dir.glob("*corrupt*"))
