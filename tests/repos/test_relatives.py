"""Two hosts must agree on whether two claims overlap, whichever of the two each holds first."""

from itertools import product

from swb.features.claims.index import SubjectIndex
from swb.features.claims.subjects import Place, Subject
from swb.repos.addresses import repo_name
from swb.repos.clones import Clone
from swb.repos.relatives import Relatives

CLONES = [
    Clone("/a", "x/me/api", same=("x/acme/api",)),
    Clone("/b", "x/acme/shop", former=("x/acme/api",)),
    Clone("/c", "x/acme/blog", upstream=("x/acme/api",)),
    Clone("/d", "x/acme/store", former=("x/acme/shop",)),
]


def relatives_of(clones):
    relatives = Relatives()
    for clone in clones:
        relatives.note("host", clone)
    return relatives


def test_a_chain_of_renames_is_followed_and_siblings_stay_apart():
    for clones in (CLONES, CLONES[::-1]):
        relatives = relatives_of(clones)
        assert relatives.of("x/acme/store") == {
            *("x/acme/store", "x/acme/shop", "x/acme/api", "x/me/api")
        }
        assert relatives.of("x/acme/blog") == {"x/acme/blog", "x/acme/api", "x/me/api"}


def test_overlap_is_symmetric():
    relatives = relatives_of(CLONES)
    repos = [(repo_name(clone.repo), clone.repo) for clone in CLONES]
    repos += [("api", ""), ("store", ""), ("api", "x/other/api"), ("api", "/home/other/api")]
    subjects = [
        Subject("", name, repo, pattern, any_case=any_case)
        for (name, repo), pattern, any_case in product(
            repos, ("Src", "src/a.py", "S*/[!A].py", "**/A.PY"), (False, True)
        )
    ]
    subjects.append(
        Subject("", "lib", "x/lib", "a.py", (Place("blog", "x/acme/blog", "src/a.py"),))
    )
    index = SubjectIndex(relatives)
    for number, subject in enumerate(subjects):
        index.add(str(number), subject)
    pairs = {
        (str(n), other) for n, each in enumerate(subjects) for other in index.overlapping(each)
    }
    assert pairs == {(b, a) for a, b in pairs}
    assert len(subjects) * 5 < len(pairs) < len(subjects) ** 2 / 2
