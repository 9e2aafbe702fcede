"""How swb works inside each coding harness.

Each module here whose name is only letters is one harness, and holds one subclass of
`shared.harness.Harness`. Nothing lists them. `shared/` and `install/` serve them all alike.
"""

from collections.abc import Mapping
from functools import cache
from importlib import import_module

from swb.harnesses.shared.harness import Harness
from swb.system.environment import SESSION_VARIABLES, harness_names


@cache
def known() -> dict[str, Harness]:
    """By name. They load on first use, because they import code that calls this."""
    modules = {import_module(f"{__name__}.{name}").__name__: name for name in harness_names()}
    kinds = {kind.__module__: kind for kind in Harness.__subclasses__()}
    if lacking := modules.keys() - kinds.keys():
        raise TypeError(f"{min(lacking)} must hold a direct subclass of Harness.")
    return {name: kinds[module](name) for module, name in modules.items()}


def named(name: str) -> Harness:
    """Any program may call `swb hook`. One that has no module gets the defaults."""
    return known().get(name) or Harness(name)


def headless_names() -> list[str]:
    """The harnesses that `swb worker --harness` can run."""
    return [name for name, harness in known().items() if harness.headless]


def without_session(environ: Mapping[str, str]) -> dict[str, str]:
    """An environment for a process that must not pass for the session which starts it."""
    prefixes = list(SESSION_VARIABLES)
    for harness in known().values():
        prefixes += filter(None, [harness.session_variable, *harness.other_session_variables])
    return {name: value for name, value in environ.items() if not name.startswith(tuple(prefixes))}
