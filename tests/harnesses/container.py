"""A dev container: namespaces of its own, and the home folder with agentd's socket in it."""

import sys

RELAY = """
import asyncio, sys
side, path, port = sys.argv[1:]
async def copy(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()
async def relay(reader, writer):
    inward = asyncio.open_unix_connection(path) if side == "inside" else None
    far_reader, far_writer = await (inward or asyncio.open_connection("127.0.0.1", port))
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))
async def main():
    inside = asyncio.start_server(relay, "127.0.0.1", port) if side == "inside" else None
    await (await (inside or asyncio.start_unix_server(relay, path))).serve_forever()
asyncio.run(main())
"""


def contained(desk, *command):
    """In pid and network namespaces of its own, with only the mock model's port passed in."""
    relay = f"{desk.account.home}/model.sock"
    port = desk.models.url.rpartition(":")[2]
    desk.account.start(sys.executable, "-c", RELAY, "outside", relay, port)
    inside = f'ip link set lo up; "$0" -c "$1" inside {relay} {port} & shift; "$@"; true'
    spaces = ["unshare", "--pid", "--net", "--uts", "--fork", "--mount-proc"]
    return [*spaces, "sh", "-c", f"hostname box; {inside}", sys.executable, RELAY, *command]
