"""`swb mesh`: one machine in several meshes, each with its own folders."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from msgspec import Struct

from swb.api.verbs import Commands, JsonFlag
from swb.catalog import load_settings
from swb.cli import calls, uninstall
from swb.machine import agentd_service, assignments, service
from swb.node import Answer, Block, Line, Table
from swb.system.environment import DEFAULT_MESH
from swb.system.meshes import Meshes


class MeshRow(Struct):
    name: str
    state_dir: str
    folders: list[str]


class MeshList(Answer):
    meshes: list[MeshRow]
    notes: list[str]

    def view(self) -> Iterable[Block]:
        rows = [(mesh.name, folder) for mesh in self.meshes for folder in mesh.folders]
        rows += [(mesh.name, "") for mesh in self.meshes[1:] if not mesh.folders]
        yield Table(["mesh", "folder"], [*rows, (DEFAULT_MESH, "every other folder")], "")
        yield from (Line(note, "yellow") for note in self.notes)


def _listing(*notes: str) -> MeshList:
    meshes = Meshes(os.environ)
    rows = [MeshRow(name, meshes.state_dir(name), meshes.folders(name)) for name in meshes.names]
    return MeshList(rows, [*notes, *map(". ".join, assignments.problems())])


def add(commands: Commands) -> None:
    @commands.add("mesh", "swb mesh")
    def mesh(as_json: JsonFlag = False) -> None:
        """List this machine's meshes, and the folders of each."""
        calls.show(_listing(), as_json)

    @commands.add("mesh assign", "swb mesh assign team ~/src/api")
    def assign(
        name: Annotated[str, typer.Argument(help="A mesh, which is made if it is new.")],
        folder: Annotated[Path | None, typer.Argument(help="Default: this repository.")] = None,
        as_json: JsonFlag = False,
    ) -> None:
        """Put a repository or folder in a mesh. Its sessions then appear there, and only there."""
        name, path = assignments.checked_name(name), assignments.checked_folder(folder)
        before = Meshes(os.environ)
        host = load_settings().host
        assignments.assign(name, path)
        notes = []
        if before.of(path) != name and Path(path).is_dir():
            notes.append(
                f"Restart the sessions that are running in {path}. Until then they stay in "
                f"{before.of(path)}, which also keeps what it has already logged."
            )
        if name not in before.names:
            os.environ["SWB_MESH"] = name
            agentd_service.bring_up(load_settings(host=host), service.manager())
            notes.append(
                f"{name} is new. To let someone in, run `swb --mesh {name} invite`. "
                f"To join theirs, run `swb --mesh {name} join CODE`."
            )
        calls.show(_listing(*notes), as_json)

    @commands.add("mesh remove", "swb mesh remove team")
    def remove(name: str, as_json: JsonFlag = False) -> None:
        """Leave a mesh for good, and stop its agentd. Nothing is deleted."""
        name = assignments.removable(name)
        report = uninstall.Removal([], data=[], remains="")
        uninstall.leave(report, name, dry_run=False)
        report.remains = f"Its key and log are in {' and '.join(report.data)}, for you to delete."
        folders = Meshes(os.environ).folders(name)
        assignments.remove(name)
        for folder in folders:
            mesh = Meshes(os.environ).of(folder)
            report.done.append(f"Sessions in {folder} now appear in the mesh {mesh}.")
        calls.show(report, as_json)
