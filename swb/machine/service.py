"""Keep a command running for this user: under systemd, under launchd, or as a detached process.

Stopping and removing need only the service's name and folder.
"""

import os
import plistlib
import pwd
import re
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from swb.protocol.errors import InvalidArgument, SwbError
from swb.system import processes
from swb.system.files import write_atomically

RESTART_DELAY_S = 2
STOP_TIMEOUT_S = 20


@dataclass(frozen=True)
class Service:
    name: str
    description: str
    command: Sequence[str]
    # Holds the service's log, where the manager has no journal, and its pid file.
    folder: Path
    # A service manager passes on nothing of the caller's environment, not even PATH.
    environment: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name, re.ASCII):
            raise InvalidArgument(
                f"{self.name!r} can't name a service. Use letters, digits, '.', '_' and '-'."
            )

    @property
    def log_path(self) -> Path:
        return self.folder / f"{self.name}.log"


class Manager(ABC):
    name: str

    @abstractmethod
    def start(self, service: Service) -> None:
        """Install and start the service. One that runs is restarted if its definition changed."""

    @abstractmethod
    def stop(self, service: Service) -> None:
        """Stop the service, if it runs, and wait for its end. It starts again at the next login."""

    def remove(self, service: Service) -> None:
        """Stop the service for good."""
        self.stop(service)
        self._path(service).unlink(missing_ok=True)

    def is_installed(self, service: Service) -> bool:
        return self._path(service).exists()

    @abstractmethod
    def _path(self, service: Service) -> Path:
        """The file that defines the service."""

    @abstractmethod
    def is_running(self, service: Service) -> bool: ...

    def logs(self, service: Service) -> str:
        """Where a person reads the service's output."""
        return str(service.log_path)


class Systemd(Manager):
    name = "systemd"

    def start(self, service: Service) -> None:
        changed = _write_private(self._path(service), systemd_unit(service).encode())
        _run("systemctl", "--user", "daemon-reload")
        _run("systemctl", "--user", "enable", self._path(service).name)
        _run("systemctl", "--user", "restart" if changed else "start", self._path(service).name)

    def stop(self, service: Service) -> None:
        if self.is_installed(service):
            _run("systemctl", "--user", "stop", self._path(service).name)

    def remove(self, service: Service) -> None:
        if self.is_installed(service):
            _run("systemctl", "--user", "disable", "--now", self._path(service).name)
            self._path(service).unlink()
            _run("systemctl", "--user", "daemon-reload")

    def is_running(self, service: Service) -> bool:
        return _succeeds("systemctl", "--user", "is-active", self._path(service).name)

    def logs(self, service: Service) -> str:
        return f"journalctl --user -u {service.name}"

    def lingers(self) -> bool:
        """Whether this user's services outlive the last logout and start at boot."""
        with suppress(SwbError):
            return _run("loginctl", "show-user", str(os.getuid()), "-p", "Linger") == "Linger=yes"
        return False

    def enable_lingering(self) -> bool:
        """Try to turn lingering on. Over SSH, many systems leave that to an administrator."""
        return self.lingers() or _succeeds("loginctl", "--no-ask-password", "enable-linger")

    def _path(self, service: Service) -> Path:
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        return config / "systemd" / "user" / f"{service.name}.service"


class Launchd(Manager):
    name = "launchd"

    def start(self, service: Service) -> None:
        service.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _write_private(self._path(service), launchd_plist(service)):
            self.stop(service)
        if not self._is_loaded(service):
            _run("launchctl", "bootstrap", _launchd_domain(), str(self._path(service)))
        _run("launchctl", "kickstart", self._target(service))

    def stop(self, service: Service) -> None:
        if self._is_loaded(service):
            process = self._process(service)
            _run("launchctl", "bootout", self._target(service))
            # bootout returns before the process has ended, and bootstrap fails until it has.
            psutil.wait_procs([process] if process else [], STOP_TIMEOUT_S)

    def is_running(self, service: Service) -> bool:
        return self._process(service) is not None

    def _is_loaded(self, service: Service) -> bool:
        return _succeeds("launchctl", "print", self._target(service))

    def _process(self, service: Service) -> psutil.Process | None:
        with suppress(SwbError, psutil.NoSuchProcess):
            report = _run("launchctl", "print", self._target(service))
            if found := re.search(r"^\s*pid = (\d+)$", report, re.MULTILINE):
                return psutil.Process(int(found[1]))
        return None

    def _target(self, service: Service) -> str:
        return f"{_launchd_domain()}/{service.name}"

    def _path(self, service: Service) -> Path:
        return Path.home() / "Library" / "LaunchAgents" / f"{service.name}.plist"


class Detached(Manager):
    """For machines with no service manager. Nothing restarts the process after a crash or boot."""

    name = "a detached process"

    def start(self, service: Service) -> None:
        if _write_private(self._path(service), repr(service).encode()):
            self.stop(service)
        if self.is_running(service):
            return
        child = processes.start(
            service.command,
            service.log_path,
            env={"HOME": str(Path.home()), **service.environment},
            cwd=Path.home(),
        )
        _write_private(self._pid_file(service), f"{child.pid} {_started(child.pid)}".encode())

    def stop(self, service: Service) -> None:
        if pid := self._pid(service):
            processes.end(pid, STOP_TIMEOUT_S)
        self._pid_file(service).unlink(missing_ok=True)

    def is_running(self, service: Service) -> bool:
        return self._pid(service) is not None

    def _pid(self, service: Service) -> int | None:
        with suppress(FileNotFoundError):
            pid, started = self._pid_file(service).read_text().split()
            # After a reboot the pid may belong to anything.
            if started == _started(int(pid)):
                return int(pid)
        return None

    def _pid_file(self, service: Service) -> Path:
        return service.folder / f"{service.name}.pid"

    def _path(self, service: Service) -> Path:
        return service.folder / f"{service.name}.service"


def manager() -> Manager:
    """The best manager that works for this user here."""
    # A stand-in HOME, as in a sandbox or a test, must not put services into the real account.
    if Path.home().resolve() != _account_home():
        return Detached()
    if sys.platform == "darwin" and _succeeds("launchctl", "print", _launchd_domain()):
        return Launchd()
    # Containers and WSL often have systemctl with no systemd behind it.
    if _succeeds("systemctl", "--user", "show-environment"):
        return Systemd()
    return Detached()


def systemd_unit(service: Service) -> str:
    command = " ".join(_quote(word.replace("$", "$$")) for word in service.command)
    settings = [f"Environment={_quote(f'{k}={v}')}" for k, v in service.environment.items()]
    return "\n".join(
        [
            "[Unit]",
            f"Description={_one_line(service.description)}",
            "StartLimitIntervalSec=0",
            "",
            "[Service]",
            f"ExecStart={command}",
            *settings,
            # The service ends its own children. Workers that agentd started outlive its restart.
            "KillMode=process",
            "Restart=on-failure",
            f"RestartSec={RESTART_DELAY_S}",
            f"TimeoutStopSec={STOP_TIMEOUT_S}",
            "",
            "[Install]",
            "WantedBy=default.target",
            "",
        ]
    )


def launchd_plist(service: Service) -> bytes:
    return plistlib.dumps(
        {
            "Label": service.name,
            "ProgramArguments": list(service.command),
            "EnvironmentVariables": dict(service.environment),
            "WorkingDirectory": str(Path.home()),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": STOP_TIMEOUT_S,
            # Hooks wait on these processes, so launchd must not throttle them as background jobs.
            "ProcessType": "Interactive",
            "StandardOutPath": str(service.log_path),
            "StandardErrorPath": str(service.log_path),
        }
    )


def _started(pid: int) -> str | None:
    times = processes.started(pid)
    return f"{processes.steady_start(times):.2f}" if times else None


def _quote(word: str) -> str:
    """One word of a unit file, by the rules of systemd.syntax(7)."""
    escaped = re.sub(r'[\x00-\x1f"\\]', lambda found: f"\\x{ord(found[0]):02x}", word)
    return '"' + escaped.replace("%", "%%") + '"'


def _one_line(text: str) -> str:
    """The value of a setting that takes no quotes, and so has no way to escape a line's end."""
    if "\n" in text or "\r" in text or text.endswith("\\"):
        raise SwbError(f"A systemd unit can't hold {text!r}. Leave out the line break.")
    return text.replace("%", "%%")


def _write_private(path: Path, content: bytes) -> bool:
    """Write a file that may hold API keys, and say whether it changed."""
    if path.exists() and path.read_bytes() == content:
        return False
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(path, content)
    return True


def _account_home() -> Path | None:
    with suppress(KeyError):  # A container may run under a uid that has no account.
        return Path(pwd.getpwuid(os.getuid()).pw_dir).resolve()
    return None


def _launchd_domain() -> str:
    return f"gui/{os.getuid()}"


def _run(*command: str) -> str:
    if not shutil.which(command[0]):
        raise SwbError(f"{command[0]} is not on PATH.")
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise SwbError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout.strip()


def _succeeds(*command: str) -> bool:
    try:
        _run(*command)
    except SwbError:
        return False
    return True
