"""Finds the folders that ship beside the code: `hooks` and `deploy`."""

from pathlib import Path


def folder(name: str) -> Path:
    package = Path(__file__).parents[1]
    # A wheel holds them inside the package; a checkout holds them at its top level.
    return package / name if (package / name).is_dir() else package.parent / name
