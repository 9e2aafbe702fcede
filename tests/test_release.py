"""What a user installs works, away from the checkout."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from swb.cli.showcase import SUITES

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The `swb` of a wheel, in a new environment that borrows only our dependencies."""
    folder = tmp_path_factory.mktemp("release")
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    build = ["wheel", "--no-deps", "--no-build-isolation", "--no-index", "-w", folder, ROOT]
    subprocess.run([*pip, *build], check=True)
    venv.create(folder / "venv")
    install = ["install", "--no-deps", "--no-index", *folder.glob("*.whl")]
    subprocess.run([*pip, "--python", folder / "venv/bin/python", *install], check=True)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "venv/bin/swb"


def run(mesh, installed, *args):
    host = mesh.add("user", TMPDIR=str(mesh.folder))
    done = subprocess.run(
        [installed, *args], env=host.env, cwd=host.home, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert not list(mesh.folder.glob("swb-*")), "it left files behind"
    return done.stdout


def test_the_demo_passes(mesh, installed):
    assert "Every step passed" in run(mesh, installed, "demo")


@pytest.mark.timeout(400)
def test_every_benchmark_runs(mesh, installed):
    rows = json.loads(run(mesh, installed, "bench", "--quick"))["rows"]
    assert len(rows) > len(SUITES)
    assert [row for row in rows if not row["value"] >= 0] == []
