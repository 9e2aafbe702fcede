from functools import partial

import pytest

from swb.features.claims import parsing
from swb.features.claims.index import SubjectIndex
from swb.protocol.errors import InvalidArgument
from swb.repos.checkouts import Disk
from swb.repos.relatives import Relatives
from tests.repos.repositories import make_repo

parse_subject = partial(parsing.parse_subject, files=Disk())
file_subject = partial(parsing.file_subject, files=Disk())


@pytest.fixture
def api(tmp_path):
    root = make_repo(tmp_path / "work")
    (root / "src/auth").mkdir(parents=True)
    (root / "deploy").mkdir()
    (root / "Makefile").touch()
    return root


def conflict(a, b):
    index = SubjectIndex(Relatives())
    index.add("a", a)
    return index.overlapping(b) == {"a"}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" tin-12\r\n", "TIN-12"),
        ("#7", "#7"),
        ("staging", "staging"),
        ("the staging database", "the staging database"),
        ("https://example.com/acme/api/pull/3", "https://example.com/acme/api/pull/3"),
        ("acme/api#3", "acme/api#3"),
        ("API:/src//auth/./new.py", "api:src/auth/new.py"),
        ("work:src/auth", "api:src/auth/**"),
        ("web:pages/", "web:pages/**"),
        ("api:", "api:**"),
        (".", "api:**"),
        ("src/auth", "api:src/auth/**"),
        ("src/**/*.py", "api:src/**/*.py"),
        ("not/there/", "api:not/there/**"),
        ("Makefile", "api:Makefile"),
        ("NEW.md", "api:NEW.md"),
        ("cafe\u0301.md", "api:caf\u00e9.md"),
    ],
)
def test_subjects_have_one_spelling(api, typed, meant):
    assert str(parse_subject(typed, str(api))) == meant


def test_plain_paths_start_from_the_working_folder(api):
    assert str(parse_subject("auth/a.py", str(api / "src"))) == "api:src/auth/a.py"
    assert str(parse_subject("../Makefile", str(api / "src"))) == "api:Makefile"
    assert str(parse_subject(str(api / "src/*.py"), None)) == "api:src/*.py"


@pytest.mark.parametrize("typed", ["", " ", "a\nb", "x" * 513, "api:../x", "../x.py", "/etc/hosts"])
def test_bad_subjects_are_refused(api, typed):
    with pytest.raises(InvalidArgument, match="subject"):
        parse_subject(typed, str(api))


@pytest.mark.parametrize("typed", ["src/**", "src/a.py", "./a"])
def test_a_path_outside_a_checkout_must_name_its_repository(tmp_path, typed):
    with pytest.raises(InvalidArgument, match="Name its repository"):
        parse_subject(typed, str(tmp_path))


def test_paths_conflict_only_within_one_repository(api, tmp_path):
    clone = make_repo(tmp_path / "clone", "https://example.com/acme/api")
    namesake = make_repo(tmp_path / "api", "https://example.com/other/api")
    ours = parse_subject("src/**", str(api))
    assert conflict(ours, parse_subject("src/a.py", str(clone)))
    assert conflict(ours, parse_subject("api:src/a.py", None))
    assert not conflict(ours, parse_subject("api:src/a.py", str(namesake)))
    assert not conflict(ours, parse_subject("web:src/a.py", str(api)))


def test_a_repository_is_the_same_on_the_machine_that_serves_it(tmp_path):
    served = make_repo(tmp_path / "git/api", None)
    clone = make_repo(tmp_path / "clone", "box:git/api")
    assert conflict(parse_subject("*.py", str(served)), parse_subject("a.py", str(clone)))


def test_a_word_that_is_a_folder_here_still_conflicts_with_the_token(api, tmp_path):
    other = make_repo(tmp_path / "web", "example.com:acme/web")
    folder, token = parse_subject("deploy", str(api)), parse_subject("deploy", str(other))
    assert conflict(folder, token)
    assert conflict(token, folder)
    assert not conflict(parse_subject("a.md", str(api)), parse_subject("a.md", str(other)))


def test_a_file_reached_through_a_link_is_the_file_itself(api, tmp_path):
    (tmp_path / "link").symlink_to(api / "src")
    assert str(file_subject(str(tmp_path / "link/new.py"))) == "api:src/new.py"
    assert file_subject(str(tmp_path / "loose.py")) is None


def test_an_issue_number_belongs_to_its_repository(api, tmp_path):
    clone = make_repo(tmp_path / "clone", "https://example.com/acme/api")
    billing = make_repo(tmp_path / "billing", "git@example.com:acme/billing.git")
    ours = parse_subject("#12", str(api))
    assert conflict(ours, parse_subject("#12", str(clone)))
    assert not conflict(ours, parse_subject("#12", str(billing)))
    assert conflict(ours, parse_subject("#12", None))
    assert conflict(parse_subject("ENG-12", str(api)), parse_subject("ENG-12", str(billing)))
