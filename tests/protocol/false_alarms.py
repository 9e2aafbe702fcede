"""Lists what the check for secrets finds in source trees, for someone to judge.

python -m tests.protocol.false_alarms FOLDER...
"""

import gzip
import sys
from pathlib import Path

from swb.protocol.secrets import find


def texts(folder):
    for file in sorted(Path(folder).rglob("*")):
        if file.is_file() and not file.is_symlink():
            try:
                data = file.read_bytes()
                yield file, (gzip.decompress(data) if file.suffix == ".gz" else data).decode()
            except (UnicodeDecodeError, gzip.BadGzipFile, EOFError):
                continue


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        files = size = refused = 0
        for file, text in texts(folder):
            found = find(text)
            files, size, refused = files + 1, size + len(text.encode()), refused + bool(found)
            for secret in found:
                print(f"{file}, {secret.place}: {secret.kind}")
        print(f"{folder}: {refused} of {files:,} text files ({size / 1e6:.0f} MB) would be refused")
