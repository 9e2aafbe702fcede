"""Runs schemathesis against a throwaway daemon. Arguments are passed on to it."""

import json
import subprocess
import sys
from pathlib import Path

from swb.machine.scratch import Mesh
from tests.generate import ROOT

# `join` would dial made-up addresses, the stream never ends, and `end` would spoil the rest.
LEFT_OUT = ["/v1/join", "/v1/events", "/v1/end"]


def _steer(schema, known):
    """Make most requests get past the first check, and none of them wait."""
    for name in schema.get("properties", {}):
        if name in known:
            schema["properties"][name] = {"type": "string", "enum": known[name]}
        elif name == "wait_seconds":
            schema["properties"][name] = {"const": 0}


def main():
    with Mesh() as mesh:
        host = mesh.add("fuzzed", SWB_SEND_BURST="0").start()
        sessions = [host.register("a"), host.register("b")]
        sent = host.call("send", from_="a", to="b", body="hello")
        known = dict.fromkeys(["me", "from", "to"], sessions)
        known |= {"msg_id": [sent["msg_id"]], "thread_id": [sent["thread_id"]]}
        known["task_id"] = [host.call("task_create", me="a", title="work")["task_id"]]
        spec = json.loads((ROOT / "schemas/openapi.json").read_text())
        spec["paths"] = {
            path: {"post": methods["post"]}
            for path, methods in spec["paths"].items()
            if path not in LEFT_OUT
        }
        for methods in spec["paths"].values():
            body = methods["post"]["requestBody"]["content"]["application/json"]["schema"]
            _steer(spec["components"]["schemas"][body["$ref"].rpartition("/")[2]], known)
        (mesh.folder / "openapi.json").write_text(json.dumps(spec))
        checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
        command = [Path(sys.executable).parent / "schemathesis", "run", "openapi.json"]
        command += ["--url", host.url, "--header", f"Authorization: Bearer {host.token}"]
        command += ["--checks", checks, "--phases", "fuzzing", "--max-examples", "100"]
        done = subprocess.run([*command, *sys.argv[1:]], cwd=mesh.folder, env=host.env)
        print(host.log.read_text()[-6000:])
        return done.returncode


if __name__ == "__main__":
    sys.exit(main())
