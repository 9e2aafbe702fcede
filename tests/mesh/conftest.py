import pytest

from swb.machine import scratch
from tests.conftest import checked_mesh
from tests.netns import Network

# What a user gets by default, and the scratch hosts turn off.
DEFAULTS = {"SWB_MESH_LISTEN": "", "SWB_DISCOVERY": ""}


class Site:
    """Real daemons with default network settings, each in a namespace, which is its `net`."""

    def __init__(self, network, mesh):
        self.network = network
        self.mesh = mesh

    def add(self, name, address=None, **env):
        net = self.network.host(name, address)
        host = self.mesh.add(name, **{**DEFAULTS, "PATH": net.environment["PATH"], **env})
        host.net, host.command = net, [*net.prefix, *host.command]
        return host

    def lan(self, *names, **env):
        return [self.add(name, f"10.0.0.{n}", **env) for n, name in enumerate(names, 1)]


@pytest.fixture
def site():
    with Network() as network, checked_mesh() as mesh:
        yield Site(network, mesh)


def start(*hosts):
    for host in hosts:
        host.launch()
    return [host.start() for host in hosts]


def join(*hosts):
    return scratch.join(*start(*hosts))


def row(host, name):
    return next(row for row in host.call("hosts")["hosts"] if row["name"] == name)


def sessions(*hosts):
    """One session on each host, known to all of them."""
    agents = [host.register(f"on-{host.name}") for host in hosts]
    for host in hosts:
        host.wait_to_know(*agents)
    return agents


def bodies(host, agent):
    return [message["body"] for message in host.call("inbox", me=agent, limit=100)["messages"]]


def deliver(sender, from_, receiver, to, body):
    sender.call("send", from_=from_, to=to, body=body)
    scratch.wait_until(lambda: body in bodies(receiver, to), f"the message {body!r}")
