"""`swb serve` and `swb version`."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from swb import __version__, harnesses
from swb.api.verbs import Commands, JsonFlag
from swb.catalog import load_settings
from swb.cli import calls
from swb.log.database import FORMAT
from swb.machine import state
from swb.mesh.handshake import VERSIONS
from swb.node import Answer, Block


class Version(Answer):
    version: str
    format: int
    protocol: tuple[int, int]

    def view(self) -> Iterable[Block]:
        yield f"swb {self.version}"


def add(commands: Commands) -> None:
    example = "swb serve --host bravo --listen off"

    @commands.add("agentd", example, hidden=True)
    @commands.add("serve", example)
    def serve(
        state_dir: Annotated[Path | None, typer.Option(help="The state folder.")] = None,
        db_path: Annotated[Path | None, typer.Option(help="The database file.")] = None,
        host: Annotated[str | None, typer.Option(help="This host's name in the mesh.")] = None,
        listen: Annotated[str | None, typer.Option(help="For REST and MCP, or 'off'.")] = None,
        mesh_listen: Annotated[str | None, typer.Option(help="For other hosts.")] = None,
        metrics_listen: Annotated[str | None, typer.Option(help="For /metrics.")] = None,
        discovery: Annotated[str | None, typer.Option(help="zeroconf,tailnet or off.")] = None,
        unless_running: Annotated[bool, typer.Option(hidden=True)] = False,
    ) -> None:
        """Run agentd in the foreground."""
        chosen = load_settings(
            state_dir=state_dir,
            db_path=db_path,
            host=host,
            listen=listen,
            mesh_listen=mesh_listen,
            metrics_listen=metrics_listen,
            discovery=discovery,
        )
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("swb").setLevel(logging.INFO)
        from swb.agentd import daemon  # aiohttp takes 300 ms to load, and only agentd needs it.

        # Nothing that agentd starts may pass for the session that started agentd.
        for name in os.environ.keys() - harnesses.without_session(os.environ).keys():
            del os.environ[name]
        try:
            daemon.serve(chosen)
        except state.AlreadyRunning:
            if not unless_running:
                raise

    @commands.add("version", "swb version")
    def version(as_json: JsonFlag = False) -> None:
        """Print swb's version."""
        calls.show(Version(__version__, FORMAT, VERSIONS), as_json)
