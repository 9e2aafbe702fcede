"""Steady traffic among real daemons, which remembers what was promised."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from ulid import ULID

from swb.machine.scratch import wait_until
from swb.protocol.errors import DaemonFailed

# Reading and acking one at a time is slower than sending, so a sender must not run far ahead.
MOST_UNREAD = 300


@dataclass
class Route:
    """One sender and one reader. Each body is a number, and the next goes once it's answered."""

    source: object
    target: object
    sender: str
    reader: str
    answered: int = 0
    acked: int = 0
    faults: list = field(default_factory=list)


class Load:
    """Every host sends to the next. The reader checks each message as it comes, and acks it."""

    def __init__(self, hosts, pause_s=0.002, longest_s=3600):
        self.routes = []
        for source, target in zip(hosts, [*hosts[1:], hosts[0]], strict=True):
            names = source.register(f"from-{source.name}"), target.register(f"to-{target.name}")
            source.wait_to_know(names[1])
            self.routes.append(Route(source, target, *names))
        self._pause_s = pause_s
        self._send_until = self._read_until = time.monotonic() + longest_s
        self._senders = [threading.Thread(target=self._send, args=[r]) for r in self.routes]
        self._readers = [threading.Thread(target=self._read, args=[r]) for r in self.routes]

    def __enter__(self):
        for thread in self._senders + self._readers:
            thread.start()
        return self

    def __exit__(self, failure, *_):
        self._send_until = 0
        try:
            for thread in self._senders:
                thread.join()
            if not failure:
                wait_until(self._is_drained, "every answered send to be read", 120)
        finally:
            self._read_until = 0
            for thread in self._readers:
                thread.join()
        assert [route.faults for route in self.routes] == [[]] * len(self.routes)

    @property
    def answered(self):
        return sum(route.answered for route in self.routes)

    def _is_drained(self):
        return all(route.faults or route.acked >= route.answered for route in self.routes)

    def _send(self, route):
        msg_id = str(ULID())
        while time.monotonic() < self._send_until:
            time.sleep(self._pause_s)
            if route.answered - route.acked > MOST_UNREAD:
                time.sleep(0.02)
                continue
            message = {"to": route.reader, "body": str(route.answered), "msg_id": msg_id}
            try:
                route.source.call("send", from_=route.sender, **message)
            except DaemonFailed:
                time.sleep(0.02)  # Then the same id again, as the first may have been stored.
            except Exception as error:
                return route.faults.append(error)
            else:
                route.answered, msg_id = route.answered + 1, str(ULID())
        return None

    def _read(self, route):
        unsure = None  # A message whose ack got no answer.
        while time.monotonic() < self._read_until and not route.faults:
            with suppress(DaemonFailed):
                if unsure:
                    route.target.call("ack", me=route.reader, msg_id=unsure)
                    route.acked, unsure = route.acked + 1, None
                inbox = route.target.call("inbox", me=route.reader, limit=1, wait_seconds=0.2)
                for message in inbox["messages"]:
                    if message["body"] != str(route.acked):
                        route.faults.append(f"expected message {route.acked}: {message}")
                    unsure = message["msg_id"]
                continue
            time.sleep(0.02)
