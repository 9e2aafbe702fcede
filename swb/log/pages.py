"""Reads rows straight from the pages of a damaged SQLite file.

SQLite stops at the first bad page, and reads nothing if that is the first page or a table's root.
The layout is in https://www.sqlite.org/fileformat2.html.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

INDEX_INTERIOR, TABLE_INTERIOR, INDEX_LEAF, TABLE_LEAF = 2, 5, 10, 13
_USUAL_PAGE_BYTES = 4096
_WAL_MAGIC = {0x377F0682: "<", 0x377F0683: ">"}  # With the byte order of its checksums.
_UNREADABLE = (ValueError, IndexError, struct.error, OSError)

# A row of a table with rowids starts with its rowid.
Row = tuple[Any, ...]


class Pages:
    def __init__(self, file: BinaryIO, wal: bytes) -> None:
        self._file = file
        self._size = _USUAL_PAGE_BYTES
        self._from_wal: dict[int, bytes] = {}
        with suppress(*_UNREADABLE):
            header = file.read(18)
            if header.startswith(b"SQLite format 3\0"):
                self._size = max(int.from_bytes(header[16:]), 512)
        self._count = file.seek(0, 2) // self._size
        with suppress(*_UNREADABLE):
            self._read_wal(wal)
        self.damaged_roots: set[int] = set()  # Of the trees that `rows` could not read whole.

    def _read_wal(self, wal: bytes) -> None:
        order, uncommitted = _WAL_MAGIC.get(int.from_bytes(wal[:4])), {}
        if order is None:
            return
        checksum = _checksum(wal[:24], order, (0, 0))
        for start in range(32, len(wal), 24 + self._size):
            number, count, _, *stated = struct.unpack_from(">II8sII", wal, start)
            page = wal[start + 24 : start + 24 + self._size]
            checksum = _checksum(wal[start : start + 8] + page, order, checksum)
            if list(checksum) != stated:
                return
            uncommitted[number] = page
            if count:
                self._from_wal |= uncommitted
                self._count, uncommitted = count, {}

    def _page(self, number: int) -> bytes:
        if not 1 <= number <= self._count:
            raise ValueError("no such page")
        if number in self._from_wal:
            return self._from_wal[number]
        self._file.seek((number - 1) * self._size)
        return self._file.read(self._size)

    def rows(self, root: int) -> Iterator[Row]:
        """What is readable of one table or index."""
        waiting, seen = [root], {root}
        while waiting:
            try:
                children, rows = self._parse(waiting.pop())
            except _UNREADABLE:
                children, rows = [], [None]
            if None in rows or seen.intersection(children):
                self.damaged_roots.add(root)
            waiting += [child for child in reversed(children) if child not in seen]
            seen.update(children)
            yield from filter(None, rows)

    def all_rows(self) -> Iterator[Row]:
        """The rows on every page, also those whose tree is broken above them, or was dropped."""
        for number in range(1, self._count + 1):
            with suppress(*_UNREADABLE):
                yield from filter(None, self._parse(number)[1])

    def _parse(self, number: int) -> tuple[list[int], list[Row | None]]:
        """A page's children and its rows, with None for each row that is unreadable."""
        page, start = self._page(number), 100 if number == 1 else 0
        kind, _, count, _, _, rightmost = struct.unpack_from(">BHHHBI", page, start)
        if kind not in (INDEX_INTERIOR, TABLE_INTERIOR, INDEX_LEAF, TABLE_LEAF):
            raise ValueError("not a page of a tree")
        cells = struct.unpack_from(f">{count}H", page, start + (8 if kind >= INDEX_LEAF else 12))
        if kind >= INDEX_LEAF:
            return [], [self._row(page, at, kind) for at in cells]
        children = [*(int.from_bytes(page[at : at + 4]) for at in cells), rightmost]
        return children, [self._row(page, at + 4, kind) for at in cells if kind == INDEX_INTERIOR]

    def _row(self, page: bytes, at: int, kind: int) -> Row | None:
        try:
            size, at = _varint(page, at)
            if kind != TABLE_LEAF:
                return _values(self._payload(page, at, size, (self._size - 12) * 64 // 255 - 23))
            rowid, at = _varint(page, at)
            return (rowid, *_values(self._payload(page, at, size, self._size - 35)))
        except _UNREADABLE:
            return None

    def _payload(self, page: bytes, at: int, size: int, most_on_page: int) -> bytes:
        if size <= most_on_page:
            return page[at : at + size]
        if size > self._count * self._size:
            raise ValueError("larger than the file")
        least = (self._size - 12) * 32 // 255 - 23
        on_page = least + (size - least) % (self._size - 4)
        on_page = on_page if on_page <= most_on_page else least
        payload, rest = bytearray(page[at : at + on_page]), page[at + on_page :]
        while len(payload) < size:
            rest = self._page(int.from_bytes(rest[:4]))
            payload += rest[4:]
        return bytes(payload[:size])


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and the place after it. swb stores none that needs the ninth byte."""
    value = 0
    for place in range(at, at + 8):
        value = value << 7 | data[place] & 0x7F
        if data[place] < 0x80:
            return value, place + 1
    raise ValueError("too long")


def _values(payload: bytes) -> Row:
    values: list[Any] = []
    header_end, at = _varint(payload, 0)
    start = header_end
    while at < header_end:
        code, at = _varint(payload, at)
        size = (code - 12) // 2 if code >= 12 else (0, 1, 2, 3, 4, 6, 8, 8, 0, 0)[code]
        data, start = payload[start : start + size], start + size
        if code >= 12:
            values.append(data.decode() if code % 2 else data)
        elif 1 <= code <= 6:
            values.append(int.from_bytes(data, signed=True))
        else:
            values.append({8: 0, 9: 1}.get(code))  # The log's tables hold no floats.
    if start != len(payload) or not values:
        raise ValueError("not a row")
    return tuple(values)


def _checksum(data: bytes, order: str, sums: tuple[int, int]) -> tuple[int, int]:
    first, second = sums
    for one, other in struct.iter_unpack(f"{order}II", data):
        first = (first + one + second) & 0xFFFFFFFF
        second = (second + other + first) & 0xFFFFFFFF
    return first, second
