from itertools import count

import pytest

from swb.machine.scratch import wait_until

_numbers = count()


class Session:
    """A registered session. Its tasks need its `lane` tag, so tests can share a daemon."""

    def __init__(self, host, lane, *tags, **fields):
        self.host, self.lane, self.name = host, lane, f"s{next(_numbers)}"
        self.id = host.register(self.name, capabilities=[lane, *tags], **fields)

    def __call__(self, operation, **fields):
        return self.host.call(operation, me=self.id, **fields)

    def _in_lane(self, draft):
        return {
            "title": "Work",
            **draft,
            "required_all": [self.lane, *draft.get("required_all", [])],
        }

    def create(self, **fields):
        return self("task_create", **self._in_lane(fields))["task_id"]

    def graph(self, needs, **fields):
        """Post {key: its dependencies, or its fields}, and give the ids by key."""
        drafts = [
            {"key": key, "title": key, **(each if isinstance(each, dict) else {"depends_on": each})}
            for key, each in needs.items()
        ]
        return self("task_graph", tasks=[*map(self._in_lane, drafts)], **fields)["keys"]

    def take(self, wait_seconds=0, **fields):
        return self("task_take", wait_seconds=wait_seconds, **fields)["task"]

    def finish(self, task, status="completed", **fields):
        ids = {"task_id": task["task_id"], "attempt": task["attempt"]}
        return self("task_update", status=status, **ids, **fields)["status"]

    def mail(self):
        messages = self("inbox", limit=100)["messages"]
        for message in messages:
            self("ack", msg_id=message["msg_id"])
        return [message["body"] for message in messages]


def row(host, task_id):
    return next(iter(host.call("tasks", task_id=task_id)["tasks"]), {})


def statuses(host, ids):
    return {key: row(host, task_id).get("status") for key, task_id in ids.items()}


def wait_status(host, task_id, status):
    wait_until(lambda: row(host, task_id).get("status") == status, f"{status} on {host.name}")
    return row(host, task_id)


@pytest.fixture
def session():
    lane = f"lane{next(_numbers)}"
    return lambda host, *tags, **fields: Session(host, lane, *tags, **fields)
