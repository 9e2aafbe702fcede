"""Finding a harness on this host, and what it is started with. Every call blocks."""

import os
import shutil
from pathlib import Path

from swb import harnesses
from swb.harnesses.shared.harness import Harness
from swb.harnesses.shared.interactive import Site
from swb.protocol.errors import Conflict, NotFound
from swb.protocol.text import one_line, suggestion
from swb.repos import git
from swb.system import launcher, variables


def harness_called(name: str) -> Harness:
    known = harnesses.known()
    if name.lower() not in known:
        raise NotFound(
            f"swb knows no harness {one_line(name)!r}.{suggestion(name, known)} "
            f"Choose from {', '.join(known)}."
        )
    return known[name.lower()]


def environment(state_dir: Path) -> dict[str, str]:
    """What any terminal of swb's starts with."""
    return harnesses.without_session(variables.unpinned(os.environ, str(state_dir)))


def every_site(harness: Harness, state_dir: Path) -> list[Site]:
    """One for each of its settings folders, with those that swb is installed in first."""
    name, usual = harness.program or harness.name, harness.folder(os.environ)
    if not (program := shutil.which(name)):
        raise NotFound(f"`{name}` is not on agentd's PATH. Install it, and run `swb up`.")
    wired = sorted(_wired_folders(harness), key=lambda folder: folder != usual)
    variable, below = harness.folder_variable
    sites = []
    for folder in dict.fromkeys([*wired, usual]):
        login = harness.login.select(harness.name, os.environ, folder, ())
        given = environment(state_dir) | harnesses.without_session(login)
        if variable and folder != usual:
            given[variable] = str(folder.parent if below else folder)
        sites.append(Site(program, folder, given))
    return sites


def site_for_new_session(harness: Harness, state_dir: Path) -> Site:
    site = every_site(harness, state_dir)[0]
    if not (_wired_folders(harness) or harness.plugin_variable):
        raise Conflict(f"{harness.title} is not wired to swb. Run `swb install {harness.name}`.")
    return site


def _wired_folders(harness: Harness) -> list[Path]:
    return [Path(each.folder) for each in launcher.load().wirings if each.harness == harness.name]


def drop_foreign_permissions(
    harness: Harness, tree: Path, cwd: Path, own: Path | None
) -> list[str]:
    """A worktree is trusted with its clone, so settings that came in it would apply unasked.

    `own` is that clone's checkout. Gives a note for each file that is left out.
    """
    notes = []
    folders = [folder for folder in (cwd, *cwd.parents) if folder.is_relative_to(tree)]
    patterns = harness.interactive.permission_files
    for path in (path for f in folders for pattern in patterns for path in f.glob(pattern)):
        name = path.relative_to(tree)
        if not path.is_file() or (own and _are_equal(path, own / name)):
            continue
        if path.resolve() != path:
            raise Conflict(f"{name} can grant permissions, and is behind a link. Remove the link.")
        if not git.succeeds(tree, "cat-file", "-e", f"HEAD:{name}"):
            path.unlink()
            notes.append(f"{name} was left out: it is in no commit, and can grant permissions.")
        elif not own and not git.succeeds(tree, "diff", "--quiet", "HEAD", "--", str(name)):
            raise Conflict(f"{name} can grant permissions, and has changes. Commit or undo them.")
        elif own:
            raise Conflict(
                f"{name} can grant permissions, and differs from {own / name}. Make the two the "
                "same, as with `git pull` there."
            )
    return notes


def _are_equal(one: Path, other: Path) -> bool:
    return other.is_file() and one.read_bytes() == other.read_bytes()
