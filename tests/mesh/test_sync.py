"""The sync core over real logs, with the test carrying its frames and counting its seconds."""

from itertools import pairwise
from random import Random

import pytest

from swb.log import pruning
from swb.log.records import read_header
from swb.mesh import frames
from swb.mesh.sync import MAX_QUEUED_FRAMES, SILENCE_MS, STALLED_TICKS, Sync
from swb.protocol.ids import host_of
from tests.log import toys
from tests.log.toys import KEYS, Noted, finished, notes, prune


class Host:
    def __init__(self, name):
        self.log, self.id = toys.open_log(name), KEYS[name].host
        self.removed, self.records_received, self.signals = set(), 0, []
        self.read = self.log.read
        self.sync = Sync(self.id, self.log.heads, self)

    def describe_floors(self):
        return pruning.describe_floors(self.log)

    def floor(self, stream):
        return self.log.floors.get(stream, 0)

    def has_floor_past_head(self):
        return False

    def is_member(self, host):
        return host not in self.removed

    def counts(self, stream, seq):
        return self.is_member(host_of(stream))

    def write(self, *events):
        for event in events:
            toys.write(self.log, event)
            self.committed()

    def committed(self):
        self.sync.committed(self.log.changes.records, pruned=self.log.changes.pruned)

    def receive(self, peer, frame, now_ms):
        match self.sync.receive(peer, frames.decode(frames.encode(frame)), now_ms, now_ms):
            case frames.Records(records):
                self.records_received += len(records)
                for record in records:
                    if not toys.accept(self.log, record):
                        self.sync.refused(host_of(read_header(record.header).stream))
                    self.committed()
            case frames.Floors(floors):
                with toys.transaction(self.log):
                    pruning.adopt_floors(self.log, floors)
                self.committed()
            case frames.Signal() as signal:
                self.signals.append(signal)


class Network:
    def __init__(self):
        self.hosts = {host.id: host for host in map(Host, KEYS)}
        self.now_ms = 0
        self.loses = lambda sender, receiver, frame: False

    def link(self, *chain):
        for one, other in pairwise(chain):
            one.sync.connect(other.id, self.now_ms)
            other.sync.connect(one.id, self.now_ms)
        self.run()

    def cut(self, one, other):
        one.sync.disconnect(other.id)
        other.sync.disconnect(one.id)
        self.run()

    def run(self, seconds=0):
        """Carry frames until there are none, now and after each second's tick."""
        self._carry()
        for _ in range(seconds):
            self.now_ms += 1000
            for host in self.hosts.values():
                host.sync.tick(self.now_ms)
            self._carry()

    def _carry(self):
        for _ in range(100):
            ready = [(h, peer) for h in self.hosts.values() for peer in h.sync.take_ready()]
            if not ready:
                return
            for sender, peer in ready:
                while frame := sender.sync.next_frame(peer, self.now_ms):
                    if not self.loses(sender, self.hosts[peer], frame):
                        self.hosts[peer].receive(sender.id, frame, self.now_ms)
        pytest.fail("the hosts never stop talking")


@pytest.fixture
def net():
    return Network()


@pytest.fixture
def hosts(net):
    return list(net.hosts.values())


def signal(source, target):
    return frames.Signal(source.id, target.id, 0, b"hello")


def test_old_and_new_records_cross_a_chain_without_waiting_for_a_tick(net, hosts):
    a, *_, d = hosts
    a.write(Noted("before"))
    net.link(*hosts)
    a.write(Noted("after"))
    net.run()
    assert notes(d.log).keys() == {"before", "after"}
    assert d.sync.routes[a.id] == frames.Route(hosts[2].id, 3)


def test_a_record_arrives_once_however_many_links_there_are(net, hosts):
    net.link(*hosts)  # The far hosts begin with a relay, which they must then stop following.
    a, b, c, d = hosts
    net.link(c, a, d, b)
    for second in range(5):
        a.write(Noted(str(second)))
        net.run(1)
    assert [host.records_received for host in hosts] == [0, 5, 5, 5]


def test_records_outlive_their_hosts_links(net, hosts):
    a, b, c, _ = hosts
    net.link(a, b)
    a.write(Noted("x"))
    net.run()
    net.cut(a, b)
    net.link(b, c)
    assert "x" in notes(c.log) and a.id not in c.sync.routes


def test_a_host_gets_its_own_lost_records_back(net, hosts):
    a, b, *_ = hosts
    toys.accept(b.log, toys.write(toys.open_log("a"), Noted("lost")))
    b.committed()
    net.link(a, b)
    assert "lost" in notes(a.log)


def test_a_source_that_stalls_is_replaced(net, hosts):
    a, b, c, _ = hosts
    net.link(a, b, c, a)
    net.loses = lambda *sent: sent[:2] == (a, c) and isinstance(sent[2], frames.Records)
    a.write(Noted("x"))
    net.run(STALLED_TICKS)
    assert notes(c.log) == {}
    net.run(2)
    assert "x" in notes(c.log)


def test_a_record_that_came_too_early_is_asked_for_again(net, hosts):
    a, b, *_ = hosts
    net.link(a, b)
    net.loses = lambda *_: True
    a.write(Noted("x"))
    net.run()
    net.loses = lambda *_: False
    a.write(Noted("y"))
    net.run()
    assert notes(b.log) == {}
    net.run(1)
    assert notes(b.log).keys() == {"x", "y"}


def test_a_record_does_not_leave_before_it_is_committed(net, hosts):
    a, b, *_ = hosts
    a.log.begin()
    a.log.append(Noted("x"))
    a.log.seal()
    net.link(a, b)
    net.run(2)
    assert b.records_received == 0


def test_floors_go_ahead_of_pruned_records(net, hosts):
    a, b, c, _ = hosts
    a.write(finished("w"), finished("x"), Noted("y"), finished("z"))
    prune(a.log, after_days=8)
    a.committed()
    net.link(a, b, c)
    assert notes(c.log).keys() == {"y"} and c.sync.heads == a.sync.heads


def test_a_removed_hosts_records_and_signals_are_not_taken(net, hosts):
    a, b, c, _ = hosts
    c.removed.add(a.id)
    a.write(Noted("x"))
    net.link(a, b, c)
    assert a.sync.route_signal(signal(a, c))
    net.run(STALLED_TICKS + 2)
    assert (c.records_received, c.signals, list(c.sync.routes)) == (0, [], [b.id])


def test_signals_and_presence_pass_through_relays(net, hosts):
    a, b, c, d = hosts
    a.sync.set_presence(a.id, b"first")
    net.link(a, b, c)
    assert c.sync.presence[a.id] == b"first"
    a.sync.set_presence(a.id, b"second")
    assert a.sync.route_signal(signal(a, c)) and not a.sync.route_signal(signal(a, d))
    net.run()
    assert c.sync.presence[a.id] == b"second"
    assert [(s.source, s.body) for s in c.signals] == [(a.id, b"hello")] and b.signals == []


def test_presence_counts_only_from_the_neighbour_that_is_followed(net, hosts):
    a, b, c, _ = hosts
    a.sync.set_presence(a.id, b"fresh")
    net.link(a, b, c, a)
    c.receive(b.id, frames.Presence(a.id, b"stale"), net.now_ms)
    assert c.sync.presence[a.id] == b"fresh"


def test_a_route_moves_to_a_relay_and_goes_with_its_host(net, hosts):
    a, b, c, d = hosts
    net.link(a, b, c, d, b)
    net.link(a, c)
    net.run(1)
    net.cut(a, c)
    assert c.sync.routes[a.id] == frames.Route(b.id, 2)
    net.cut(a, b)
    assert [host for host in hosts if a.id in host.sync.routes] == []


def test_pings_keep_an_idle_link_and_silence_ends_it(net, hosts):
    a, b, *_ = hosts
    net.link(a, b)
    net.run(30)
    assert a.sync.tick(net.now_ms + SILENCE_MS) == []
    assert a.sync.tick(net.now_ms + SILENCE_MS + 1) == [b.id]


def test_a_pong_gives_the_round_trip_and_the_clock_skew(hosts):
    a, b, *_ = hosts
    a.sync.connect(b.id, 0)
    a.sync.receive(b.id, frames.Pong(sent_ms=100, wall_ms=9020), now_ms=140, wall_ms=2040)
    link = a.sync.links[b.id]
    assert (link.round_trip_ms, link.clock_skew_ms) == (40, 7000)


def test_a_neighbour_that_reads_nothing_costs_bounded_memory(net, hosts):
    a, b, *_ = hosts
    net.link(a, b)
    for _ in range(MAX_QUEUED_FRAMES + 100):
        a.sync.route_signal(signal(a, b))
    net.run()
    assert len(b.signals) == MAX_QUEUED_FRAMES


@pytest.mark.parametrize("seed", range(15))
def test_hosts_agree_once_they_are_connected_whatever_came_before(net, hosts, seed):
    random, written = Random(seed), set()
    for step in range(60):
        one, other = random.sample(hosts, 2)
        match random.choice(["write", "write", "link", "cut", "wait"]):
            case "write":
                one.write(Noted(str(step)))
                written.add(str(step))
            case "link":
                net.link(one, other)
            case "cut":
                net.cut(one, other)
            case "wait":
                net.run(1)
    net.link(*random.sample(hosts, len(hosts)))
    net.run(STALLED_TICKS + 2)
    for host in hosts:
        assert notes(host.log).keys() == written and len(host.sync.routes) == len(hosts) - 1
