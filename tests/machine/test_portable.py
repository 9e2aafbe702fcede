"""Wiring that outlasts an upgrade into another folder, and that two machines can share."""

import json
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import swb
from swb import harnesses
from swb.machine import agentd_service, state
from swb.machine.scratch import wait_until
from swb.system import assets, launcher
from tests.wheels import NEXT, PROJECT, Harness, running_version

BARE = "/usr/bin:/bin"
MAIN = "import sys\nfrom swb.__main__ import main\nsys.exit(main())\n"


def copy_package(packages, version):
    shutil.copytree(Path(swb.__file__).parent, packages / "swb")
    shutil.copytree(assets.folder("hooks"), packages / "swb/hooks")
    (packages / "swb/__init__.py").write_text(f'__version__ = "{version}"\n')


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_name("draft")).symlink_to(target)
    draft.replace(path)


def virtual_environment(folder, version):
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    copy_package(packages, version)
    script(folder / "bin/swb", f"#!{folder}/bin/python\n{MAIN}")


def homebrew(root, version):
    """Gives the folder for PATH. The old version is deleted."""
    old = list(root.glob("Cellar/swb/*"))
    keg = root / "Cellar/swb" / version
    virtual_environment(keg / "libexec", version)
    script(keg / "bin/swb", f'#!/bin/sh\nexec {keg}/libexec/bin/swb "$@"\n')
    link(root / "bin/swb", keg / "bin/swb")
    for folder in old:
        shutil.rmtree(folder)
    return root / "bin"


def nix(root, version):
    """The old version stays, and the interpreter finds no packages by itself."""
    folder = root / f"nix/store/hash-swb-{version}"
    copy_package(folder / "lib", version)
    paths = [str(folder / "lib"), *site.getsitepackages()]
    prelude = f"import sys\nsys.argv[0] = '{folder}/bin/swb'\nsys.path += {paths}\n"
    script(folder / "bin/swb", f"#!{sys._base_executable}\n{prelude}{MAIN}")
    link(root / "profile", folder)
    return root / "profile/bin"


def mise(root, version):
    """PATH has the version's own folder."""
    virtual_environment(root / "installs/swb" / version, version)
    link(root / "installs/swb/latest", version)
    return root / "installs/swb" / version / "bin"


@pytest.fixture
def machine(mesh):
    yield lambda name: mesh.add(name, PATH=BARE)
    for host in mesh.hosts:
        agentd_service.end_agentd(host.state_dir)


def run(host, folder, *args):
    env = host.env | {"PATH": f"{folder}:{BARE}"}
    done = subprocess.run(["swb", *args], env=env, cwd=host.home, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def settings_of(host):
    files = (path for path in host.home.rglob("*") if path.is_file())
    return {path: path.read_text() for path in files if ".local" not in path.parts}


def session_works(host, name):
    """Gives the version of the server that its wiring starts."""
    with Harness(host, "claude", name) as session:
        me = session.start()
        host.call("send", from_="operator", to=me, body=f"for {name}")
        wait_until(lambda: f"for {name}" in session.fire("PostToolBatch"), "the mail")
        return session.request("initialize")["serverInfo"]["version"]


@pytest.mark.long
@pytest.mark.parametrize("install", [homebrew, nix, mise])
def test_an_upgrade_into_another_folder_needs_no_command(machine, tmp_path, install):
    host = machine("laptop")
    (host.home / ".claude").mkdir(), (host.home / ".codex").mkdir()
    run(host, install(tmp_path, "1.0.0"), "up")
    wired, pid = settings_of(host), state.running_pid(host.state_dir)
    assert session_works(host, "before") == "1.0.0"

    folder = install(tmp_path, NEXT)
    assert running_version(host) == NEXT and state.running_pid(host.state_dir) == pid
    assert session_works(host, "after") == NEXT
    assert "1.0.0" not in launcher.path(host.home).read_text(), "hooks are on the quick path again"
    run(host, folder, "up")
    assert settings_of(host) == wired, "so Codex still trusts the hooks"

    agentd_service.end_agentd(host.state_dir)
    install(tmp_path, "100.0.0")
    with Harness(host, "claude") as session:
        session.tool("peers")  # It starts agentd.
    assert running_version(host) == "100.0.0"


@pytest.mark.long
def test_up_replaces_the_agentd_and_the_hooks_of_another_installation(machine, tmp_path):
    host = machine("laptop")
    (host.home / ".claude").mkdir()
    run(host, homebrew(tmp_path / "one", "1.0.0"), "up")
    run(host, nix(tmp_path / "two", NEXT), "up")
    assert running_version(host) == session_works(host, "moved") == NEXT


def test_two_machines_share_their_dotfiles(machine, tmp_path):
    hosts = machine("laptop"), machine("desktop")
    folders = homebrew(tmp_path / "brew", "1.0.0"), Path(sys.executable).parent
    for harness in harnesses.known().values():
        name = harness.folder({}).relative_to(Path.home())
        (tmp_path / "dotfiles" / name).mkdir(parents=True)
        for host in hosts:
            link(host.home / name, tmp_path / "dotfiles" / name)

    def dotfiles():
        return {p: p.read_text() for p in (tmp_path / "dotfiles").rglob("*") if p.is_file()}

    run(hosts[0], folders[0], "install")
    first = dotfiles()
    run(hosts[1], folders[1], "install")
    assert dotfiles() == first
    for particular in (tmp_path, hosts[0].home.parent, "python", "1.0.0"):
        assert [path for path, text in first.items() if str(particular) in text] == []

    (hook,) = json.loads(first[tmp_path / "dotfiles/.claude/settings.json"])["hooks"]["SessionEnd"]
    for host in hosts:  # With no agentd, a hook notes its failure in the state folder.
        env = {"HOME": str(host.home), "PATH": BARE}
        subprocess.run(hook["hooks"][0]["command"], shell=True, env=env, input=b"{}", check=True)
        assert "not running" in (host.state_dir / "hook-failure").read_text()


def test_the_launcher_does_not_start_itself_for_ever_once_swb_is_gone(tmp_path):
    gone = launcher.Installation("/gone/swb", "/gone/swb", "/gone/python", "/gone")
    launcher.save(launcher.Launcher([gone]), tmp_path)
    folder = launcher.path(tmp_path).parent
    env = {"PATH": f"{folder}:{BARE}:{folder}"}
    assert subprocess.run([folder / "swb", "version"], env=env, timeout=60).returncode == 127


@pytest.mark.parametrize(("processor", "is_allowed"), [("x86_64", False), ("arm64", True)])
def test_an_intel_mac_gets_no_cryptography_that_lacks_a_wheel_for_it(processor, is_allowed):
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    mac = {"sys_platform": "darwin", "platform_machine": processor}
    limits = [
        each.specifier
        for each in map(Requirement, project["dependencies"])
        if each.name == "cryptography" and (not each.marker or each.marker.evaluate(mac))
    ]
    assert all("49.0.0" in limit for limit in limits) == is_allowed
