"""`Novelty` as an earlier version had it: the same table, one field fewer, and a bug.

It has a folder of its own because a fingerprint covers the code of a feature's folder.
"""

from swb.log.projection import Event, Origin, folds
from swb.node.feature import Feature

SCHEMA = ("CREATE TABLE novelties (word TEXT PRIMARY KEY, meaning TEXT)",)
UNFOLDABLE = "!"  # What a word starts with, if this version's fold fails on it.


class KnownBug(Exception):
    pass


class Invented(Event, tag="novelty.invented"):
    word: str

    @property
    def topic(self):
        return f"novelty:{self.word}"


class OlderNovelty(Feature):
    schema = SCHEMA

    @folds
    def _invented(self, event: Invented, origin: Origin):
        self.db.execute("INSERT OR IGNORE INTO novelties VALUES (?, NULL)", (event.word,))
        if event.word.startswith(UNFOLDABLE):
            raise KnownBug
