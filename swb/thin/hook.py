"""`swb hook HARNESS EVENT`: passes the payload to agentd unparsed, and prints the answer."""

import os
import sys

from swb.thin.connection import Connection, NoDaemon, describe


def main(args: list[str]) -> int:
    try:
        body = describe(args, os.environ, sys.stdin.buffer.read())
        status, answer = Connection(os.environ, timeout_s=1.5).request("POST", "/thin/hook", body)
    except NoDaemon:
        return 0
    if status == 200:
        sys.stdout.buffer.write(answer)
    return 0
