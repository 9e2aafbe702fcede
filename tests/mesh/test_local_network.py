"""A Mac that lacks the Local Network permission, imitated on Linux."""

import sys

import pytest

from swb.machine.scratch import wait_until
from tests.mesh.conftest import join

# While the file exists, multicast fails as it does on such a Mac.
AS_A_MAC = """
import errno, os, socket, sys
from swb.__main__ import main
from swb.mesh import local_network

def send(self, data, address, send=socket.socket.sendto):
    if os.path.exists("denied"):
        raise OSError(errno.EHOSTUNREACH, "No route to host")
    return send(self, data, address)

local_network._has_permissions, socket.socket.sendto = lambda: True, send
sys.exit(main())
"""


@pytest.mark.long
def test_the_doctor_blames_the_permission_and_not_the_other_host(site):
    mac, desktop = site.lan("mac", "desktop", SWB_DISCOVERY="off")
    mac.command = [*mac.net.prefix, sys.executable, "-c", AS_A_MAC, "serve"]
    join(mac, desktop)
    code = desktop.call("invite")["code"]
    desktop.stop()

    def problem():
        return mac.call("hosts")["hosts"][1].get("problem") or ""

    # A sleeping host gives the same error, and is no failure.
    mac.net.ip(f"route add unreachable {desktop.net.address}")
    wait_until(lambda: "no route to host" in problem())
    assert "FAIL" not in mac.swb("doctor").stdout

    (mac.home / "denied").touch()
    wait_until(lambda: "macOS denies this host" in problem())
    assert "FAIL mesh: macOS denies agentd the local network" in mac.swb("doctor").stdout
    assert "Local Network" in mac.swb("join", code).stderr

    (mac.home / "denied").unlink()
    wait_until(lambda: "problem" not in mac.call("hosts")["hosts"][0])
