"""Keeping the winning version of a row, whatever order its versions are folded in.

Each function inserts the row, or replaces the one with the same primary key if the new one wins on
the columns `by`. It says whether the row was stored.
"""

import sqlite3
from functools import cache


def keep_highest(db: sqlite3.Connection, table: str, *, by: str, **row: object) -> bool:
    return bool(db.execute(_upsert(table, tuple(row), by, ">"), tuple(row.values())).rowcount)


def keep_lowest(db: sqlite3.Connection, table: str, *, by: str, **row: object) -> bool:
    return bool(db.execute(_upsert(table, tuple(row), by, "<"), tuple(row.values())).rowcount)


@cache
def _upsert(table: str, columns: tuple[str, ...], by: str, wins: str) -> str:
    names, values = ", ".join(columns), ", ".join("?" * len(columns))
    new = {column: f"excluded.{column}" for column in columns}
    return (
        f"INSERT INTO {table} ({names}) VALUES ({values}) "
        f"ON CONFLICT DO UPDATE SET ({names}) = ({', '.join(new.values())}) "
        f"WHERE ({', '.join(new[column] for column in by.split(', '))}) {wins} ({by})"
    )
