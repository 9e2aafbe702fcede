"""A made-up afternoon's work on the demo's hosts, so that the dashboard has something to show."""

import time
from typing import Any

from swb.demo.context import Demo
from swb.machine.scratch import Host, wait_until
from swb.repos import git

# Each session's host, harness, model, branch and summary.
SESSIONS = {
    "web": ("alpha", "claude", "claude-sonnet-4-5", "checkout-v2", "Moving checkout to cents"),
    "review": ("alpha", "gemini", "gemini-2.5-pro", "main", "Reviewing the refund endpoints"),
    "api": ("bravo", "codex", "gpt-5", "refunds", "Partial refunds on /orders"),
    "ops": ("charlie", "opencode", "qwen3-coder", "main", "Rehearsing the migration on staging"),
    "spike": ("charlie", "pi", "gpt-5-mini", "webhooks", "Trying signed webhooks"),
}
# Each task's key, title, assignee and dependencies.
PLAN = [
    ("spec", "Write the spec", "review", []),
    ("api", "Refund endpoint", "api", ["spec"]),
    ("form", "Refund form", "web", ["spec"]),
    ("db", "Migrate staging", "ops", ["spec"]),
    ("audit", "Security review", "review", ["api"]),
    ("e2e", "End-to-end tests", "web", ["form", "db"]),
    ("ship", "Ship partial refunds", "ops", ["audit", "e2e"]),
]
SPEC = """\
# Partial refunds

An order can be refunded in parts, up to its total. Amounts are **integer cents**.

| Case                  | Status |
|-----------------------|--------|
| within what is left   | 201    |
| more than is left     | 409    |
| a repeated request id | 200    |

Refunds go in a new table, so `orders` is never rewritten.
"""
ANSWER = """\
Yes. It answers **409** and says what is left:

```json
{"code": "exceeds_total", "refundable_cents": 1250}
```
Send an `Idempotency-Key`, so that a retry can't refund twice."""
WORK_S = 1.2


class SampleWork(Demo):
    @property
    def hosts(self) -> dict[str, Host]:
        return {name: getattr(self, host) for name, (host, *_) in SESSIONS.items()}

    def create(self) -> None:
        self._register()
        self._talk()
        self._claim()
        self._work()
        for name in ("web", "review", "ops"):
            self.call_as(name, "inbox")

    def send(self, name: str, to: str, body: str, **fields: Any) -> str:
        """Send a message, and wait until every host has it. Gives its id."""
        sent = self.hosts[name].call("send", from_=name, to=to, body=body, **fields)
        path, hosts = f"/v1/status?msg_id={sent['msg_id']}", self.hosts.values()
        wait_until(lambda: all(host.request("GET", path)[0] == 200 for host in hosts), "a message")
        return str(sent["msg_id"])

    def _register(self) -> None:
        known = {p["name"]: p["agent_id"] for p in self.alpha.call("peers")["peers"]}
        for name, (_, harness, model, branch, summary) in SESSIONS.items():
            host = self.hosts[name]
            root = host.home / name
            root.mkdir(exist_ok=True)
            git.run(root, "init", f"--initial-branch={branch}")
            git.run(root, "config", "remote.origin.url", "git@example.com:acme/shop.git")
            session_id = known.get(name, name).rpartition(":")[2]
            facts = {"cwd": str(root), "model": model, "summary": summary}
            host.register(name, harness, session_id=session_id, **facts)

        def all_are_listed() -> bool:
            rosters = [host.call("peers", project="shop")["peers"] for host in self.hosts.values()]
            return all(len(roster) == len(SESSIONS) for roster in rosters)

        wait_until(all_are_listed, "every host to list the sessions")

    def _talk(self) -> None:
        self.call_as("spike", "end")
        self.send("api", "spike@charlie", "Do webhooks fire for partial refunds too?")
        self.call_as("review", "doc_put", name="refunds.md", text=SPEC)
        self.send(
            "review", "#shop", "The spec is pinned as `refunds.md`. @api, the endpoint is yours."
        )
        self.send("api", "#shop", "On it. @ops, staging will need the new `refunds` table.")
        asked = self.send(
            "web", "api", "Does the API refuse a refund above the total?", ticket="ENG-12"
        )
        self.send("api", "web", ANSWER, ticket="ENG-12", in_reply_to=asked)
        self.send("ops", "api", "Does 0042 rewrite `orders`, or only add a table?")
        self.send("review", "web", "Round half to even, or refunds won't add up.", ticket="ENG-15")

    def _claim(self) -> None:
        self.call_as("api", "claim", subject="ENG-12", exclusive=True, note="Partial refunds")
        self.call_as("api", "claim", subject="src/orders/**", note="Adding refund routes")
        self.call_as(
            "ops", "claim", subject="migrations/*", exclusive=True, note="0042_refunds.sql"
        )
        self.call_as("web", "claim", subject="src/orders/money.ts", note="Formatting cents")
        self.call_as("review", "claim", subject="ENG-15", note="Refund emails")
        self.call_as("review", "handoff", claim_id="ENG-15", to="web", note="The copy is agreed.")

    def _work(self) -> None:
        tasks = [
            {"key": key, "title": title, "assigned_to": who, "depends_on": needs}
            | {"description": f"{title}, as `refunds.md` describes. Report what you changed."}
            for key, title, who, needs in PLAN
        ]
        keys = self.call_as("web", "task_graph", tasks=tasks, notify=False)["keys"]
        assignees = {key: who for key, _, who, _ in PLAN}

        def take(key: str) -> None:
            name = assignees[key]
            wait_until(
                lambda: self.call_as(name, "task_take", wait_seconds=5)["task"], f"task {key}"
            )

        def end(key: str, cost_usd: float, **outcome: str) -> None:
            name = assignees[key]
            usage = {"model": SESSIONS[name][2], "input_tokens": 18_400, "output_tokens": 2_100}
            usages = [{**usage, "cost_usd": cost_usd}]
            self.call_as(name, "task_update", task_id=keys[key], usage=usages, **outcome)

        take("spec")
        time.sleep(WORK_S)
        end("spec", 0.044, status="completed", result=SPEC)
        for key in ("api", "form", "db"):
            take(key)
        time.sleep(WORK_S)
        end("api", 0.212, status="completed", result="`POST /orders/{id}/refunds` is in.")
        end("db", 0.018, status="failed", note="The lock on the orders table timed out after 30 s.")
        take("audit")
