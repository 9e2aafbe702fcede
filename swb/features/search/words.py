"""Text on its way into FTS5, and a person's query in FTS5's language.

FTS5 splits at spaces and punctuation, folds case and most Latin accents, and stems English. What
it lacks is done here, character for character, so that a match's place in the indexed text gives
its place in the original.
"""

import re
import unicodedata
from itertools import chain

from swb.protocol.text import without_controls

# Marks are part of a word in Indic scripts, and symbols make emoji searchable.
TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* M* So Co'"
_WORD_CATEGORIES = ("L", "N", "M", "So", "Co")
# Separates two words. It is a control character, which `cleaned` text can't contain.
GAP = "\x1f"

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
# As in a command's output. Dropping just the control characters would glue words together.
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_BREAKS = re.compile(r"\r(?!\n)|[\f\v]")
_TERM = re.compile(r'["“„][^"“”]*["“”]|\S+')
# A shorter prefix would merge a large part of the index.
_PREFIX = re.compile(r"[^\W_]{3}\*+\Z")
# The stemmer leaves a word alone unless a consonant follows a vowel in it.
_HAS_AN_ENDING = re.compile(
    r"\b(?=[a-z]*?(?:[aeiou]|\By)[b-df-hj-np-tv-z])[a-z]*(?:[esy]|ed|ing)\Z"
)
_ENDINGS = re.findall(
    r"\w+",
    "able al ally ance ancy ant ate ating ation ational ative ator ed ement ence ency ent er ful "
    "ible ic ical ication ility ing ion ism ity ive ization ize izer ly ment ness ous ously",
)


def cleaned(text: str) -> str:
    text = without_controls(_BREAKS.sub(" ", _COLOURS.sub("", text)))
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def indexed(clean_text: str) -> str:
    if clean_text.isascii():
        return clean_text
    return _UNSPACED.sub(lambda run: GAP.join(["", *run[0], ""]), clean_text.translate(_PLAIN))


def expression(query: str, joined_by: str = "AND") -> str:
    """Every word or quoted phrase of a query, as FTS5 strings, in which nothing is syntax."""
    terms = []
    for term in _TERM.finditer(cleaned(query)):
        text = indexed(term[0]).replace('"', " ")
        if _PREFIX.search(text):
            terms.append(_starting_with(text.rstrip("*")))
        elif any(unicodedata.category(each).startswith(_WORD_CATEGORIES) for each in text):
            terms.append(f'"{text}"')
    return f" {joined_by} ".join(dict.fromkeys(terms)) or '""'


def _starting_with(prefix: str) -> str:
    # The index holds stems, and "migrati" reaches past the end of "migrat". So the words that
    # complete the prefix with an English ending are looked for too.
    rests = {
        ending[cut:]
        for ending in _ENDINGS
        for cut in range(len(ending))
        if prefix.lower().endswith(ending[:cut]) and (cut or ending in ("ing", "ed", "ment"))
    }
    # FTS5 stems a prefix too: "keys" to "kei", which misses "keystore", and "bus" to "bu", which
    # finds "build". Given one more ending, it takes off just that.
    extra_ending = ""
    if _HAS_AN_ENDING.search(prefix.lower()):
        extra_ending = "e" if prefix.lower().endswith("e") else "ful"
        rests.add("")
    options = [f'"{prefix}{extra_ending}"*', *(f'"{prefix}{rest}"' for rest in sorted(rests))]
    return f"({' OR '.join(options)})"
