from itertools import count

import pytest

from tests.repos.repositories import make_repo

_numbers = count(1)


class Session:
    def __init__(self, host, name, cwd=None):
        self.host, self.name = host, name
        self.id = host.register(name, cwd=cwd)

    def __call__(self, operation, /, **fields):
        return self.host.call(operation, me=self.id, **fields)

    def send(self, to, body, **fields):
        return self.host.call("send", from_=self.id, to=to, body=body, **fields)

    def inbox(self, **fields):
        return self("inbox", **fields)["messages"]

    def bodies(self, **fields):
        return [message["body"] for message in self.inbox(**fields)]


class Project:
    """A repository that no other test uses, though it may share its short name with another."""

    def __init__(self, folder, name=None):
        number = next(_numbers)
        self.name = name or f"project{number}"
        self.repo = f"git.example/team{number}/{self.name}"
        self.root = make_repo(folder / f"checkout{number}", f"https://{self.repo}.git")

    def session(self, host, name=None):
        return Session(host, name or unique("s"), str(self.root))


def unique(word):
    return f"{word}{next(_numbers)}"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def other(tmp_path):
    return Project(tmp_path)
