"""Text on its way into FTS5, a person's query as an FTS5 expression, and snippets on the way out.

FTS5 splits at spaces and punctuation, folds case and most Latin accents, and stems English. What
it lacks is done here, character for character, so that a match's place in the indexed text gives
its place in the original.
"""

import re
import unicodedata
from itertools import chain, islice
from typing import NamedTuple

from swb.protocol.text import without_controls

# Marks are part of a word in Indic scripts, and symbols make emoji searchable.
TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* M* So Co'"
_WORD_CATEGORIES = ("L", "N", "M", "So", "Co")
# Control characters, which `cleaned` text can't contain.
GAP, MATCH_START, MATCH_END = "\x1f", "\x02", "\x03"

SNIPPET_LENGTH = 160

# Each of these is a word by itself, so a run of them is found wherever it occurs. They are
# symbols, and the scripts without spaces: Thai, Lao, Myanmar, Khmer, Japanese, Chinese and Korean.
_UNSPACED = re.compile(
    r"(?:[^\x00-\x7f\w]|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u9fff\uac00-\ud7af"
    r"\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff])+"
)
_LETTERS_WITH_BASES = map(chr, chain(range(0x386, 0x3CF), range(0xFF01, 0xFF5F), (0x401, 0x451)))
_PLAIN = str.maketrans(
    {letter: unicodedata.normalize("NFKD", letter)[0] for letter in _LETTERS_WITH_BASES}
    | dict(zip("øØłŁđĐ\u0131\ufe0f", "oOlLdDi ", strict=True))
)
_TERM = re.compile(r'["“„][^"“”]*["“”]|\S+')
# A shorter prefix would merge a large part of the index.
_PREFIX = re.compile(r"[^\W_]{3}\*+\Z")
_ENDINGS = re.findall(
    r"\w+",
    "able al ally ance ancy ant ate ating ation ational ative ator ed ement ence ency ent er ful "
    "ible ic ical ication ility ing ion ism ity ive ization ize izer ly ment ness ous ously",
)
_MATCH = re.compile(f"{MATCH_START}([^{MATCH_END}]*){MATCH_END}")


def cleaned(text: str) -> str:
    text = without_controls(text)
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def indexed(clean_text: str) -> str:
    if clean_text.isascii():
        return clean_text
    return _UNSPACED.sub(lambda run: GAP.join(["", *run[0], ""]), clean_text.translate(_PLAIN))


def expression(query: str) -> str:
    """Every word or quoted phrase of a query, as FTS5 strings, in which nothing is syntax."""
    terms = []
    for term in _TERM.finditer(cleaned(query)):
        text = indexed(term[0]).replace('"', " ")
        if _PREFIX.search(text):
            terms.append(_starting_with(text.rstrip("*")))
        elif any(unicodedata.category(each).startswith(_WORD_CATEGORIES) for each in text):
            terms.append(f'"{text}"')
    return " AND ".join(dict.fromkeys(terms)) or '""'


def _starting_with(prefix: str) -> str:
    # The index holds stems, and "migrati" reaches past the end of "migrat". So the words that
    # complete the prefix with an English ending are looked for too.
    rests = {
        ending[cut:]
        for ending in _ENDINGS
        for cut in range(len(ending))
        if prefix.lower().endswith(ending[:cut]) and (cut or ending in ("ing", "ed", "ment"))
    }
    options = [f'"{prefix}"*', *(f'"{prefix}{rest}"' for rest in sorted(rests))]
    if prefix.lower().endswith("y"):
        # FTS5 stems the prefix too: "pay" to "pai", which misses "payload", but "paye" to "pay".
        options.append(f'"{prefix}e"*')
    return f"({' OR '.join(options)})"


class Snippet(NamedTuple):
    text: str
    matches: list[tuple[int, int]]


def snippet(highlighted: str, original: str) -> Snippet:
    """One line of `original`, around the place where most different words of the query match."""
    found = _matches(highlighted)

    def variety(first: tuple[int, int]) -> int:
        near = (m for m in found if first[0] <= m[0] < first[0] + SNIPPET_LENGTH // 2)
        return len({original[start:end].lower() for start, end in near})

    focus = max(found, key=variety, default=(0, 0))[0]
    start = max(0, min(focus - SNIPPET_LENGTH // 4, len(original) - SNIPPET_LENGTH))
    if start:
        start = original.find(" ", start, focus) + 1 or start
    end = start + SNIPPET_LENGTH
    before, after = "…" * (start > 0), "…" * (end < len(original))
    shift = len(before) - start
    return Snippet(
        before + re.sub(r"\s", " ", original[start:end]) + after,
        [(a + shift, min(b, end) + shift) for a, b in found if start <= a < end],
    )


def _matches(highlighted: str, at_most: int = 40) -> list[tuple[int, int]]:
    found, read, end = [], 0, 0
    for match in islice(_MATCH.finditer(highlighted), at_most):
        start = end + match.start() - read - highlighted.count(GAP, read, match.start())
        read, end = match.end(), start + len(match[1]) - match[1].count(GAP)
        found.append((start, end))
    return found
