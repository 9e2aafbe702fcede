"""Which machine's agentd uses a state folder. Two machines may mount one home.

A lock on a shared disk is seen from both, but a pid and a Unix socket mean something only on one.
"""

import errno
import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from swb.protocol.errors import DaemonFailed
from swb.system import installation, processes
from swb.system.environment import DEFAULT_MESH, machine_name, mesh_state_dir
from swb.system.files import write_atomically

NOTE = "agentd.json"
LOCK = "agentd.lock"
# A new holder of the lock writes its pid at once.
_PID_WRITTEN_S = 1
_SHARED_DISKS = (
    *("nfs", "cifs", "smb", "afs", "afpfs", "webdav", "ceph", "lustre", "gpfs", "beegfs", "gfs2"),
    *("ocfs2", "9p", "virtiofs", "vboxsf", "prl_fs", "fakeowner", "fuse", "macfuse"),
)
_LOCAL_FUSE_DISKS = ("fuseblk", "fuse.fuse-overlayfs", "fuse.gocryptfs", "fuse.encfs")

Stage = Literal["starting", "ready", "stopping", "stopped"]


class Elsewhere(DaemonFailed):
    """The state folder is in use on another machine, or outside this container."""


class Note(msgspec.Struct):
    """What the last agentd in a folder said of itself."""

    machine: str
    stage: Stage
    pid: int
    packages: str
    on_shared_disk: bool  # The machine that serves the disk can't tell by itself.

    @property
    def is_starting(self) -> bool:
        return self.stage == "starting" and not self.on_shared_disk


def write_note(folder: Path, stage: Stage) -> None:
    shared = _is_on_shared_disk(folder)
    note = Note(machine_name(), stage, os.getpid(), installation.PACKAGES, shared)
    with suppress(OSError):  # A full disk must not keep agentd from serving what it has.
        write_atomically(folder / NOTE, msgspec.json.encode(note))


def read_note(folder: Path) -> Note | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((folder / NOTE).read_bytes(), type=Note)
    return None


def holder(folder: Path) -> int | None:
    """The pid of the process that has the folder locked. Raises `Elsewhere` if none here has.

    The holder itself must not ask: closing the lock's file would release the lock.
    """
    deadline = time.monotonic() + _PID_WRITTEN_S
    while (text := _text_if_locked(folder / LOCK)) is not None:
        if text.strip().isdecimal() and processes.has_open(int(text), folder / LOCK):
            return int(text)
        if time.monotonic() > deadline:
            raise Elsewhere(_in_use(folder))
        time.sleep(0.1)
    # Many shared disks keep each machine's locks to that machine.
    if (
        (note := _of_another_machine(folder))
        and note.stage != "stopped"
        and _is_shared(folder, note)
    ):
        raise Elsewhere(f"{_in_use(folder)} If it has crashed, delete {folder / NOTE}.")
    return None


def settle(environ: Mapping[str, str]) -> None:
    """Give this machine a state folder of its own, if the usual one is another machine's.

    A new hostname alone proves nothing: a Mac's changes with its network, and a container's with
    each rebuild. A folder that the user has named, or mounted, is never replaced.
    """
    usual = Path(mesh_state_dir(environ, DEFAULT_MESH))
    if environ.get("SWB_STATE_DIR", "").strip() or not (note := _of_another_machine(usual)):
        return
    if str(usual.resolve()) in _disks() or not _is_silent(usual / "agentd.sock"):
        return
    if _is_shared(usual, note) or (note.stage == "ready" and is_held_elsewhere(usual)):
        Path(f"{usual}@{machine_name()}").mkdir(mode=0o700, exist_ok=True)


def _of_another_machine(folder: Path) -> Note | None:
    note = read_note(folder)
    return note if note and note.machine != machine_name() else None


def _in_use(folder: Path) -> str:
    note = _of_another_machine(folder)
    where = f"on {note.machine}" if note else "on another machine, or outside this container"
    return (
        f"The agentd of {folder} runs {where}. Start and stop it there. For an agentd of this "
        "machine's own, set SWB_STATE_DIR to another folder."
    )


def is_held_elsewhere(folder: Path) -> bool:
    try:
        holder(folder)
    except Elsewhere:
        return True
    return False


def _text_if_locked(path: Path) -> str | None:
    with suppress(OSError), path.open(errors="replace") as lock:
        try:
            os.lockf(lock.fileno(), os.F_TEST, 0)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return lock.read()
    return None


def _is_silent(path: Path) -> bool:
    """Whether nothing listens there. A sandbox's refusal says nothing of that."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path.resolve()))
        except OSError as error:
            return not isinstance(error, PermissionError | BlockingIOError)
    return False


def _is_shared(folder: Path, note: Note) -> bool:
    return note.on_shared_disk or _is_on_shared_disk(folder)


def _is_on_shared_disk(folder: Path) -> bool:
    disks, real = _disks(), folder.resolve()
    kind = next((disks[str(each)] for each in (real, *real.parents) if str(each) in disks), "")
    return kind.startswith(_SHARED_DISKS) and kind not in _LOCAL_FUSE_DISKS


def _disks() -> dict[str, str]:
    """The type of the file system at each mount point."""
    with suppress(OSError):
        return {disk.mountpoint: disk.fstype for disk in psutil.disk_partitions(all=True)}
    return {}
