"""A dev container: namespaces of its own, and either agentd's socket or an agent's token."""

import sys
import tempfile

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


def contained(desk, *command, urls=(), setup=":"):
    """In pid and network namespaces of its own. Only the mock model and `urls` are passed in."""
    inside = f"ip link set lo up; {setup}; "
    for url in (desk.models.url, *urls):
        relay, port = tempfile.mktemp(dir=desk.account.home), url.rpartition(":")[2]
        desk.account.start(sys.executable, "-c", RELAY, "outside", relay, port)
        inside += f'"$0" -c "$1" inside {relay} {port} & '
        inside += (
            f"until [ -S {relay} ] && ss -Htl sport = {port} | grep -q .; do sleep 0.05; done; "
        )
    inside += 'shift; "$@"; true'
    spaces = ["unshare", "--pid", "--net", "--uts", "--fork", "--mount-proc"]
    return [*spaces, "sh", "-c", f"hostname box; {inside}", sys.executable, RELAY, *command]


def with_token(desk, checkout, *command):
    """As docs/tokens.md sets one up. The state folder is hidden, and `checkout` is its project."""
    port = desk.host.url.rpartition(":")[2]
    setup = f"""set -e; mount -t tmpfs none ~/.local/state
        mount --bind {checkout} {desk.account.project}; cd {desk.account.project}
        echo 127.0.0.1 localhost host.docker.internal > ~/hosts; mount --bind ~/hosts /etc/hosts
        export SWB_BROKER_URL=http://host.docker.internal:{port} $(cat ~/swb.env); set +e"""
    return contained(desk, *command, urls=[desk.host.url], setup=setup)
