"""Plans the changes to a harness's files, then makes them."""

import codecs
import difflib
import json
import os
import shutil
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from swb import harnesses
from swb.harnesses.install.entries import File, Launch, skills
from swb.harnesses.install.files import SharedFile, Untouchable
from swb.harnesses.shared.harness import Harness
from swb.protocol.errors import InvalidArgument
from swb.protocol.text import suggestion
from swb.system.environment import state_dir
from swb.system.files import write_atomically

_BOM = codecs.BOM_UTF8.decode()


@dataclass
class Change:
    path: Path
    before: str | None  # None: there is no such file.
    after: str | None
    kept: list[str]  # What was there before the first install, and so stays after an uninstall.

    def diff(self) -> str:
        # No lines of context: a neighbouring line may hold an API key.
        before, after = ((text or "").splitlines() for text in (self.before, self.after))
        name = str(self.path)
        return "\n".join(difflib.unified_diff(before, after, name, name, n=0, lineterm=""))


class Installer:
    def __init__(self, folder: Path, environ: Mapping[str, str] = os.environ) -> None:
        self.environ = environ
        self._folder, self._default = folder, Path(state_dir({"HOME": str(Path.home())}))
        self._launch = Launch({} if folder == self._default else {"SWB_STATE_DIR": str(folder)})
        self._kept_path = folder / "installed.json"
        self._kept: dict[str, list[str]] = {}
        with suppress(FileNotFoundError, ValueError):
            self._kept = json.loads(self._kept_path.read_bytes())

    def choose(self, names: Iterable[str]) -> list[Harness]:
        """The harnesses that are named, or else those that are on this machine."""
        words = [name.lower().removesuffix("-code").removesuffix("-cli") for name in names]
        known = harnesses.known()
        for word in words:
            if word not in known:
                hint = f"swb knows {', '.join(known)}.{suggestion(word, known)}"
                raise InvalidArgument(f"No harness is called {word!r}: {hint}")
        return [known[word] for word in dict.fromkeys(words)] or [
            harness
            for harness in known.values()
            if harness.folder(self.environ).is_dir()
            or shutil.which(harness.name, path=self.environ.get("PATH"))
        ]

    def plan(self, harness: Harness, *, remove: bool = False) -> tuple[list[Change], list[str]]:
        """The changes to make, and a sentence for each file that has to be left alone.

        A partial install would fail inside the harness, so one such file stops all of it.
        """
        changes, problems = [], []
        for file in self._files(harness):
            try:
                change = self._change(file, remove)
            except Untouchable as error:
                problems.append(f"{file.path} was left untouched: {error} and run this again.")
            else:
                changes += [change] if change.after != change.before else []
        return (changes if remove or not problems else []), problems

    def is_wired(self, harness: Harness) -> bool:
        """Whether any of swb's entries are there, current or not."""
        return bool(self.plan(harness, remove=True)[0])

    def changed_at(self, harness: Harness) -> float:
        """When the last of a harness's files was written, by anyone."""
        paths = [file.path for file in self._files(harness)]
        return max((path.stat().st_mtime for path in paths if path.exists()), default=0)

    def other_mesh(self, harness: Harness) -> Path | None:
        """The state folder that a harness is wired to, if that exists and is not this one."""
        for file in self._files(harness):
            with suppress(Untouchable, OSError):
                text = (_read(file.path) or "").removeprefix(_BOM)
                if isinstance(file, SharedFile) and (named := file.state_dir(text)) is not None:
                    folder = Path(named or self._default)
                    is_other = folder.is_dir() and folder.resolve() != self._folder.resolve()
                    return folder if is_other else None
        return None

    def apply(self, change: Change, *, remove: bool = False) -> None:
        if not remove:
            self._kept[str(change.path)] = change.kept
            self._save_kept()
        if change.after is not None:
            target = change.path.resolve()  # A link into the user's dotfiles stays a link.
            target.parent.mkdir(parents=True, exist_ok=True)
            mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else 0o600
            write_atomically(target, change.after.encode(), mode)
        else:
            change.path.resolve().unlink()
            with suppress(OSError):  # A folder that holds anything else stays.
                for folder in change.path.parents:
                    if str(folder) in change.kept or folder == Path.home():
                        break
                    folder.rmdir()
        if remove and self._kept.pop(str(change.path), None) is not None:
            self._save_kept()

    def _files(self, harness: Harness) -> list[File]:
        folder = harness.folder(self.environ)
        return [*harness.files(folder, self._launch), *skills(folder)]

    def _change(self, file: File, remove: bool) -> Change:
        before = _read(file.path)
        text = (before or "").removeprefix(_BOM)
        kept = self._kept.get(str(file.path))
        if remove:
            kept = kept or []
            after = None if before is None else file.uninstalled(text, kept)
        else:
            after = file.installed(text)
            if kept is None:
                nearest = next(path for path in (file.path, *file.path.parents) if path.exists())
                kept = [str(nearest), *file.preexisting(text)]
        if after is not None and (before or "").startswith(_BOM):
            after = _BOM + after
        if after != before and before is not None and not file.path.stat().st_mode & 0o200:
            raise Untouchable("it is read-only. Make it writable")
        return Change(file.path, before, after, kept)

    def _save_kept(self) -> None:
        self._kept_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(self._kept_path, json.dumps(self._kept, indent=2).encode())


def _read(path: Path) -> str | None:
    try:
        return path.read_bytes().decode()
    except FileNotFoundError:
        return None
    except UnicodeDecodeError:
        raise Untouchable("it is not UTF-8. Save it as UTF-8") from None
    except OSError as error:
        raise Untouchable(f"it can't be read ({error.strerror}). Correct that") from None
