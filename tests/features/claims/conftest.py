import itertools

import pytest

from swb.machine.scratch import wait_until

_numbers = itertools.count(1)


class Session:
    """A registered session on a real daemon."""

    def __init__(self, host, **fields):
        self.host, self.fields = host, fields
        self.name = f"s{next(_numbers)}"
        self.label = f"{self.name}@{host.name}"
        self.id = host.register(self.name, session_id=self.name, **fields)

    def __call__(self, operation, **fields):
        return self.host.call(operation, me=self.id, **fields)

    def claim(self, subject, **fields):
        return self("claim", subject=subject, **fields)

    def take(self, subject, **fields):
        return self.claim(subject, exclusive=True, **fields)

    def mail(self):
        return [message["body"] for message in self("inbox", limit=100)["messages"]]

    def hears(self, text):
        return wait_until(lambda: [body for body in self.mail() if text in body], repr(text))[0]


def sessions(*hosts, **fields):
    made = [Session(host, **fields) for host in hosts]
    for host in set(hosts):
        host.wait_to_know(*(session.id for session in made))
    return made


def listed(host, subject, **fields):
    claims = host.call("claims", subject=subject, **fields)["claims"]
    return [(claim["holder"], claim["state"]) for claim in claims]


def wait_listed(hosts, subject, expected, **fields):
    def agree():
        return all(listed(host, subject, **fields) == expected for host in hosts)

    wait_until(agree, f"every host to list {expected}")


@pytest.fixture
def ticket():
    return f"ENG-{next(_numbers)}"
