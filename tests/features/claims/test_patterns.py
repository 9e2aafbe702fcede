import functools
import itertools
import random
from fnmatch import fnmatchcase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swb.features.claims import patterns
from swb.features.claims.index import SubjectIndex
from swb.features.claims.patterns import globs_overlap, parse_pattern, plain_path
from swb.features.claims.subjects import Subject
from swb.protocol.errors import InvalidArgument
from swb.repos.relatives import Relatives

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def overlap(a, b):
    return any(globs_overlap(x, y) for x in parse_pattern(a) for y in parse_pattern(b))


def words(alphabet, longest):
    return [w for n in range(1, longest + 1) for w in itertools.product(alphabet, repeat=n)]


def matches(pattern, path):
    """The reference: fnmatch for each segment, and every way to share the path among `**`."""
    if not pattern or not path:
        return not pattern and not path
    if pattern == ("**",):
        return True
    if pattern[0] == "**":
        return any(matches(pattern[1:], path[cut:]) for cut in range(len(path)))
    return fnmatchcase(path[0], pattern[0]) and matches(pattern[1:], path[1:])


def brute_force(universe):
    @functools.cache
    def matched(pattern):
        return {path for path in universe if matches(tuple(pattern.split("/")), path)}

    def is_folder_of(a, b):
        return not patterns.has_wildcards(a) and b.startswith(a + "/")

    return lambda a, b: bool(matched(a) & matched(b)) or is_folder_of(a, b) or is_folder_of(b, a)


def joined(parts, separator, most):
    return st.lists(st.sampled_from(parts), min_size=1, max_size=most).map(separator.join)


# Rows that meet at all meet in a word no longer than their fixed items together, so these
# universes hold a witness for every pair that has one.
in_one_segment = brute_force([("".join(word),) for word in words("abc", 7)])
across_segments = brute_force(words(["a", "b", "ab"], 7))
segments = joined(["a", "b", "?", "*", "*", "[ab]", "[b-c]", "[!a]", "[!a-b]"], "", 4).filter(
    lambda text: "**" not in text
)


@seeded
@given(segments, segments)
def test_segments_agree_with_brute_force(a, b):
    # The first reading is the one in which brackets are sets, as they are to fnmatch.
    x, y = parse_pattern(a)[0], parse_pattern(b)[0]
    assert globs_overlap(x, y) == globs_overlap(y, x) == in_one_segment(a, b)


@seeded
@given(*[joined(["a", "b", "ab", "*", "a*", "*b", "?", "**", "**"], "/", 4)] * 2)
def test_paths_agree_with_brute_force(a, b):
    assert overlap(a, b) == overlap(b, a) == across_segments(a, b)


@seeded
@given(joined(["a", "b", "ab", "?", "*", "*"], "", 9), st.text("ab", min_size=1, max_size=10))
def test_long_globs_match_the_names_that_fnmatch_does(glob, name):
    assert overlap(glob, name) == fnmatchcase(name, glob)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("src/auth/**", "src/**/*.py", True),
        ("src/auth/**", "src/authors/**", False),
        ("src/*.py", "src/auth/login.py", False),
        ("**/*.py", "**/*.js", False),
        ("**/test_*", "**/*.py", True),
        ("src/auth", "src/auth/login.py", True),
        ("src/a.py", "**/*.js", False),
        ("src/**/*.{ts,tsx}", "src/ui/App.tsx", True),
        ("{src/{a,b},lib}/**", "src/b/x", True),
        ("{src/{a,b},lib}/**", "src/c/x", False),
        ("{{name}}/x", "{{name}}/*", True),
        ("app/[user-id]/**", r"app/\[user-id\]/page.tsx", True),
        ("app/[z-a]/*", "app/m/x", False),
        ("app/[z-a]/*", "app/[z-a]/x", True),
        (r"a\*", "ab", False),
        ("a[.-0]b", "a[!.0]b", False),
    ],
)
def test_examples(a, b, expected):
    assert overlap(a, b) == overlap(b, a) == expected


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("*a" * 250 + "*b*", "a" * 512),
        ("*" + "a" * 250 + "b*", "a" * 512),
        ("*" + "?" * 250 + "b*", "a" * 512),
        ("**/a/" * 100 + "b/**", "a/" * 255 + "a"),
        ("**/" + "*a*/" * 100 + "b/**", "aa/" * 170 + "a"),
    ],
    ids=["stars", "long run", "question marks", "double stars", "both"],
)
def test_patterns_that_make_matchers_backtrack_take_few_steps(a, b, monkeypatch):
    steps = itertools.count()
    meet = patterns._characters_meet
    monkeypatch.setattr(patterns, "_characters_meet", lambda x, y: next(steps) >= 0 and meet(x, y))
    assert not overlap(a, b)
    assert 0 < next(steps) <= len(a) + len(b)


@pytest.mark.parametrize(
    "pattern", ["{a,b}" * 100, "{a,b}" + "c" * 300, "*".join("abcdefghijklmnopqr")]
)
def test_patterns_past_the_limits_are_refused(pattern):
    with pytest.raises(InvalidArgument, match="Use a wider glob"):
        parse_pattern(pattern)


@seeded
@given(st.text(r"ab/*?[]!^-{},\\", min_size=1, max_size=12))
def test_any_text_is_a_pattern_that_overlaps_itself(text):
    assert overlap(text, text)


def test_the_index_finds_what_comparing_every_pair_finds():
    dice = random.Random(1)

    def pattern(parts):
        return "/".join(dice.choices(parts, k=dice.randint(1, 3)))

    names = ["a", "b", "ab", "[a]"]
    globs = [*names, "**", "**", "*", "*b", "a*", "{a,b}", "?"]
    index, held = SubjectIndex(Relatives()), {}
    for _ in range(600):
        key = str(dice.randrange(120))
        if dice.random() < 0.3:
            index.discard(key)
            held.pop(key, None)
        else:
            held[key] = pattern(globs)
            index.add(key, Subject(name="api", pattern=held[key]))
        glob, file = pattern(globs), pattern(names) + "/ab" * 3
        assert index.overlapping(Subject(name="api", pattern=glob)) == {
            key for key, other in held.items() if overlap(glob, other)
        }
        assert index.covering(Subject(name="api", pattern=file)) == {
            key
            for key, other in held.items()
            if any(globs_overlap(plain_path(file), one) for one in parse_pattern(other))
        }
