"""Test hosts in network namespaces, with a LAN, a firewall and a tailnet between them.

    with Network() as network:
        alpha, bravo = network.host("alpha", "10.0.0.1"), network.host("bravo", "10.0.0.2")
        alpha.run("ip", "address")
        alpha.cut(bravo)

Even the bridge lives in a namespace of its own, so nothing is added to the machine's network and
nothing can reach it. Names carry a random part, so tests may run in parallel. A Unix socket is a
file, so a test reaches a daemon's socket from outside its namespace.
"""

import functools
import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from swb.machine.scratch import wait_until

TAILNET_SUFFIX = "tail0000.ts.net"
MAGIC_DNS = "100.100.100.100"
WIREGUARD_PORT = 41641
_NETCAT = """
import os, select, socket, sys
with socket.create_connection((sys.argv[2], int(sys.argv[3]))) as far:
    onward = {0: far.sendall, far.fileno(): lambda data: os.write(1, data)}
    while data := os.read(source := select.select(onward, [], [])[0][0], 65536):
        onward[source](data)
"""


def require(*programs):
    """Skip the test unless all these programs are installed."""
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)} on PATH")


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert done.returncode == 0, f"{command} failed: {done.stderr}"
    return done.stdout.strip()


@functools.cache
def _can_make_namespaces():
    name = f"swb-{secrets.token_hex(4)}"
    if subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
        return False
    _run("ip", "netns", "delete", name)
    return True


class Host:
    """One namespace. `prefix + command` runs a command in it, under the same pid."""

    def __init__(self, name, cleanup):
        self.name = name
        self.id = secrets.token_hex(4)
        self.namespace = f"swb-{self.id}"
        self.prefix = [shutil.which("ip"), "netns", "exec", self.namespace]
        self.address = None
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="swb-")))
        self.bin = self.folder / "bin"
        self.bin.mkdir()
        self.environment = {
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.folder),
        }
        self._children = []

        _run("ip", "netns", "add", self.namespace)
        cleanup.callback(self._destroy)
        self.ip("link set lo up")
        # `ip netns exec` mounts this over /etc/resolv.conf. Until a tailnet answers at that
        # address, lookups fail at once.
        self._etc = Path("/etc/netns", self.namespace)
        self._etc.mkdir(parents=True)
        (self._etc / "resolv.conf").write_text(f"nameserver {MAGIC_DNS}\n")

    def run(self, *command, env=None, **options):
        """Run a command to its end, with only `environment` and `env`, and return its output."""
        return _run(*self.prefix, *command, env=self.environment | (env or {}), **options)

    def spawn(self, *command, env=None, **options):
        """Start a command that ends, at the latest, with the network."""
        child = subprocess.Popen(
            [*self.prefix, *command], env=self.environment | (env or {}), **options
        )
        self._children.append(child)
        return child

    def ip(self, *commands):
        _run("ip", "-netns", self.namespace, "-batch", "-", input="\n".join(commands))

    def move(self, address):
        """Swap the LAN address for another, as a new DHCP lease does."""
        self.ip("address flush dev eth0", f"address add {address}/24 dev eth0")
        self.address = address

    def cut(self, other):
        """Silently drop everything between this host and `other`."""
        self._drop(f"ip saddr {other.address}")
        other._drop(f"ip saddr {self.address}")

    def refuse_calls(self):
        """Let this host dial out but never be dialled, as behind a NAT."""
        self._drop("iifname != lo tcp flags & (syn | ack) == syn")

    def heal(self):
        """Remove this host's firewall rules. A cut has rules at both ends."""
        self.run("nft", "flush ruleset")

    def _drop(self, match):
        require("nft")
        chain = f"chain input {{ type filter hook input priority 0; {match} drop; }}"
        self.run("nft", "-f", "-", input=f"table inet cuts {{\n{chain}\n}}\n")

    def _destroy(self):
        # Whatever runs in this namespace was started by the test, detached daemons included.
        for pid in _run("ip", "netns", "pids", self.namespace).split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        for child in self._children:
            child.kill()
            child.wait()
        _run("ip", "netns", "delete", self.namespace)
        shutil.rmtree(self._etc)


class Network(ExitStack):
    """Hosts on one bridge. Leaving the `with` block ends their processes and removes them."""

    def __init__(self):
        super().__init__()
        require("ip")
        if not _can_make_namespaces():
            pytest.skip("needs the right to make network namespaces (run as root)")

    def host(self, name, address=None):
        """Add a host: on the bridge at `address`/24, or with loopback alone."""
        host = Host(name, self)
        if address:
            self._switch.ip(
                f"link add v{host.id} type veth peer name eth0 netns {host.namespace}",
                f"link set v{host.id} master lan up",
            )
            host.ip("link set eth0 up")
            host.move(address)
        return host

    @functools.cached_property
    def _switch(self):
        switch = Host("switch", self)
        switch.ip("link add lan type bridge mcast_snooping 0", "link set lan up")
        return switch


class Tailnet:
    """Real WireGuard tunnels and a real DNS server, behind a stand-in `tailscale` command.

    The hosts' LAN then carries nothing but WireGuard, so there is no multicast and no direct path.
    """

    def __init__(self, network, addresses):
        """`addresses` gives each host on the bridge its address in 100.64.0.0/10."""
        require("wireguard-go", "wg", "dnsmasq", "nft")
        self.addresses = {}
        self.names = {host: host.name for host in addresses}
        self._keys = {}
        self._resolvers = {}
        for host in addresses:
            self._start_tunnel(network, host)
        self.assign(addresses)

    def _start_tunnel(self, network, host):
        # wireguard-go keeps every namespace's control socket in one folder.
        control = Path(f"/var/run/wireguard/w{host.id}.sock")
        network.callback(control.unlink, missing_ok=True)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        host.spawn("wireguard-go", "--foreground", f"w{host.id}", **quiet)
        wait_until(control.exists)
        key = host.folder / "wireguard.key"
        key.write_text(_run("wg", "genkey"))
        self._keys[host] = _run("wg", "pubkey", input=key.read_text())
        host.run("wg", "set", f"w{host.id}", "private-key", key, "listen-port", str(WIREGUARD_PORT))
        host.ip(f"link set w{host.id} mtu 1280 up", f"address add {MAGIC_DNS}/32 dev lo")
        host._drop("iifname eth0 meta l4proto != udp")
        host._drop(f"iifname eth0 udp dport != {WIREGUARD_PORT}")

    def assign(self, addresses, names=None):
        """Give hosts new tailnet addresses and, optionally, new machine names."""
        self.addresses |= addresses
        self.names |= names or {}
        for host, address in addresses.items():
            host.ip(
                f"address flush dev w{host.id}",
                f"address add {address}/10 dev w{host.id}",
            )
        for host in self.addresses:
            for peer in self.addresses.keys() - {host}:
                host.run(
                    *("wg", "set", f"w{host.id}", "peer", self._keys[peer]),
                    *("endpoint", f"{peer.address}:{WIREGUARD_PORT}"),
                    *("allowed-ips", f"{self.addresses[peer]}/32"),
                )
            self._serve_names(host)
            install_tailscale(host.bin, self._status(host))

    def _serve_names(self, host):
        if old := self._resolvers.get(host):
            old.kill()
            old.wait()
        records = [
            f"--host-record={self.names[peer]}.{TAILNET_SUFFIX},{address}"
            for peer, address in self.addresses.items()
        ]
        self._resolvers[host] = host.spawn(
            *("dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"),
            *(f"--listen-address={MAGIC_DNS}", "--bind-interfaces", "--local=/ts.net/", *records),
            stderr=subprocess.DEVNULL,
        )
        wait_until(lambda: f"{MAGIC_DNS}:53" in host.run("ss", "-Hlun"))

    def log_out(self, host):
        """Take a host off the tailnet, until it is assigned an address again."""
        host.ip(f"address flush dev w{host.id}")
        install_tailscale(host.bin, {"BackendState": "NeedsLogin", "Self": None, "Peer": None})

    def lend(self, host, guest):
        """Give `guest` the place of `host` as userspace mode does: through `tailscale nc` alone."""
        (guest.bin / "nc.py").write_text(_NETCAT)
        netcat = [*host.prefix, sys.executable, "-S", str(guest.bin / "nc.py")]
        install_tailscale(guest.bin, self._status(host) | {"TUN": False}, netcat)

    def _status(self, host):
        return {
            "TUN": True,
            "BackendState": "Running",
            "MagicDNSSuffix": TAILNET_SUFFIX,
            "Self": self._describe(host),
            "Peer": {
                f"nodekey:{peer.id}": self._describe(peer)
                for peer in self.addresses.keys() - {host}
            },
        }

    def _describe(self, host):
        return {
            "DNSName": f"{self.names[host]}.{TAILNET_SUFFIX}.",
            "OS": "linux",
            "Online": True,
            "TailscaleIPs": [self.addresses[host]],
        }


def install_tailscale(folder, status, netcat=("false",)):
    """Put a stand-in `tailscale` in a folder. It answers `status --json` with `status`."""
    draft = folder / "draft"
    draft.write_text(
        f"""#!/bin/sh
        case "$*" in
        "status --json") printf '%s\\n' {shlex.quote(json.dumps(status))} ;;
        "nc "*) exec {shlex.join(netcat)} "$@" ;;
        *) exit 1 ;;
        esac
        """
    )
    draft.chmod(0o755)
    draft.replace(folder / "tailscale")
