"""The signed log: records, their SQLite store, the tables folded from them, and pruning."""
