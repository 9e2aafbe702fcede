"""What discovery makes of its sources. Nothing here touches a network."""

import secrets
from pathlib import Path

import pytest

from swb.mesh import addresses, discovery
from swb.mesh.discovery import lan, tailnet
from swb.mesh.members import Member, Profile
from swb.protocol.errors import InvalidArgument
from swb.settings import Settings
from tests.netns import install_tailscale

STATUS = Path(__file__).with_name("tailscale-status.json").read_bytes()


def test_only_computers_of_this_tailnet_are_probed_and_our_own_come_first():
    view = tailnet.parse(STATUS)
    assert (view.name, view.address) == ("alpha.tail0000.ts.net", "100.64.0.1")
    assert view.candidates == ("100.64.0.2", "100.64.0.3")
    assert view.peers["echo.tail1111.ts.net"] == "100.64.0.5", "a shared-in member is found by name"


async def test_probing_a_large_tailnet_is_bounded(tmp_path, monkeypatch):
    peers = {
        str(n): {"DNSName": f"n{n}.t.ts.net.", "TailscaleIPs": [f"100.64.0.{n}"], "Online": True}
        for n in range(1, 250)
    }
    status = {"BackendState": "Running", "MagicDNSSuffix": "t.ts.net", "Self": {}, "Peer": peers}
    install_tailscale(tmp_path, status)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(discovery, "FIRST_PROBE_S", 3600)
    finder = discovery.Finder(Settings(tmp_path, discovery="tailnet"), b"", lambda: None)
    await finder.refresh()

    named = Member("named", b"", Profile("named", ("nonsense", "n9.t.ts.net:7000")))
    assert finder.hints(named.key, named.profile) == ["100.64.0.9:7000"]
    assert finder.probes(named) == []
    renamed = Member("renamed", b"", Profile("renamed", ("gone.t.ts.net:7781",)))
    rounds = [finder.probes(renamed) for _ in range(100)]
    assert max(map(len, rounds)) == discovery.PROBES_AT_ONCE
    assert sum(map(len, rounds)) == discovery.MAX_PROBED


async def test_wsl_uses_the_tailscale_of_its_windows(tmp_path, monkeypatch):
    install_tailscale(tmp_path, {"BackendState": "Running", "Self": {"DNSName": "pc.t.ts.net."}})
    (tmp_path / "tailscale").rename(tmp_path / "tailscale.exe")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(tailnet, "COMMANDS", [c for c in tailnet.COMMANDS if "/" not in c])
    assert (await tailnet.read()).name == "pc.t.ts.net"


def test_a_tailnet_address_may_be_ipv6():
    v6, others = "fd7a:115c:a1e0::1", ["fe80::1%eth0", "fd00::1", "::1", "192.168.1.2", "8.8.8.8"]
    assert addresses.is_on_tailnet(v6) and not any(map(addresses.is_on_tailnet, others))
    assert addresses.private([*others, v6]) == [v6, "192.168.1.2"]
    assert addresses.private([*others, v6, "100.64.0.1"]) == ["100.64.0.1", "192.168.1.2"]


def test_a_label_is_recognised_only_with_its_key():
    key, other = secrets.token_bytes(32), secrets.token_bytes(32)
    name = f"{lan.label(key, secrets.token_hex(8))}.{lan.SERVICE_TYPE}"
    assert lan.is_label_of(key, name) and not lan.is_label_of(other, name)


def test_the_setting_reads_as_people_type_it():
    assert discovery.sources("Tailnet, ZEROCONF") == {"tailnet", "zeroconf"}
    assert not discovery.sources("Off")
    with pytest.raises(InvalidArgument, match="zeroconf, tailnet"):
        discovery.sources("mdns")
