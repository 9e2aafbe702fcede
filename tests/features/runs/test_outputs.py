"""What `--get` matches, and what it refuses from the other host."""

import pytest

from swb.features.runs import outputs
from swb.protocol.errors import Forbidden, InvalidArgument

FILES = ["a.c", ".env", "[x].c", "d/b.c", "d/.hidden", "d/e/c.c", "d/.git/config", ".git/HEAD"]


@pytest.fixture
def folder(tmp_path):
    for name in FILES:
        (path := tmp_path / "here" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    (tmp_path / "draft").write_text("theirs")
    return tmp_path / "here"


def destination(folder, *globs):
    made = outputs.Destination(folder, outputs.parse(globs), "server")
    draft = folder.parent / "draft"
    return lambda path, age_ms=None: made.place(draft, path, is_executable=False, age_ms=age_ms)


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("*", "[x].c a.c d/.hidden d/b.c d/e/c.c"),
        ("**", "[x].c a.c d/.hidden d/b.c d/e/c.c"),
        ("**/*.c", "[x].c a.c d/b.c d/e/c.c"),
        ("./d/*.c", "d/b.c"),
        ("d/", "d/.hidden d/b.c d/e/c.c"),
        (".*", ".env"),
        ("[x].c", "[x].c"),
        ("a.c/**", ""),
    ],
)
def test_globs(folder, glob, expected):
    assert sorted(outputs.find(folder, outputs.parse([glob]))) == expected.split()


@pytest.mark.parametrize(
    "glob",
    [
        "",
        pytest.param("x" * 5000, id="long"),
        "/etc/*",
        "~/x",
        "../x",
        "d/../../x",
        ".git",
        "d/.GIT/*",
    ],
)
def test_a_glob_outside_the_folder_is_refused(glob):
    with pytest.raises(InvalidArgument):
        outputs.parse([glob])


@pytest.mark.parametrize(
    "path",
    ["../x", "/x", "d/../../x", "", "d//x", "x\0", ".git/x", "d/.Git/x", ".g\u200cit/x", "GIT~1/x"],
)
def test_a_name_outside_the_folder_or_in_git_is_refused(folder, path):
    before = sorted(folder.parent.rglob("*"))
    with pytest.raises(Forbidden):
        destination(folder, ".")(path)
    assert sorted(folder.parent.rglob("*")) == before


def test_a_name_that_was_not_asked_for_is_refused(folder):
    for path in ("Makefile", ".claude/settings.c"):
        with pytest.raises(Forbidden):
            destination(folder, "**/*.c")(path)


def test_no_link_is_followed(folder):
    (outside := folder.parent / "outside").mkdir()
    (folder / "way").symlink_to(outside)
    (folder / "link").symlink_to(outside / "x")
    place = destination(folder, "*")
    with pytest.raises(OSError, match="is a link"):
        place("way/x")
    assert place("link") == ".from-server"
    assert list(outside.iterdir()) == []


def test_what_is_newer_here_stays(folder):
    place = destination(folder, "*")
    (folder / "made").write_text("since the run began")
    assert [place("made"), place("made")] == [".from-server", ".from-server-2"]
    assert place("a.c", age_ms=3_600_000) is None
    assert (folder / "a.c").read_text() == "mine"
    assert place("a.c") == "" and (folder / "a.c").read_text() == "theirs"
    assert place("a.c", age_ms=3_600_000) == "", "the same bytes are no conflict"
