"""`swb token create`, which can write the token to a file for Docker."""

from pathlib import Path

from swb.api.verbs import Commands, Invocation, option
from swb.catalog import OPERATIONS
from swb.cli import calls
from swb.protocol.errors import InvalidArgument
from swb.system.files import write_atomically


def add(commands: Commands) -> None:
    @commands.extend(OPERATIONS["token_create"])
    def create(
        invocation: Invocation,
        env_file: Path | None = option("Write it to this new file, as SWB_TOKEN=...", "FILE"),
    ) -> None:
        if folder := invocation.fields.get("cwd"):
            if not Path(folder).is_dir():
                raise InvalidArgument(f"There is no folder {folder}. Give a checkout on this host.")
            invocation.fields["cwd"] = str(Path(folder).absolute())
        if env_file is None:
            calls.run_verb(invocation)
            return
        if env_file.exists():
            raise InvalidArgument(f"{env_file} exists. Delete it, or name another file.")
        created = calls.perform(invocation)
        try:
            write_atomically(env_file, f"SWB_TOKEN={created.token}\n".encode())
        except OSError as error:
            calls.call("token_revoke", name=created.name)
            raise InvalidArgument(f"Can't write {env_file}: {error.strerror}.") from None
        data = {"name": created.name, "host": created.host, "project": created.project}
        data["mesh"] = created.mesh
        said = f"{created.summary} It is in {env_file}."
        calls.report(data | {"env_file": str(env_file)}, [said], invocation.json)
