"""The rules of docs/architecture.md that `lint-imports` can't state."""

import ast
import re
from importlib import import_module
from pathlib import Path

from swb.catalog import FEATURES
from swb.log.database import LOG_TABLES
from swb.mesh.members import Members

SOURCE = Path(__file__).parents[1] / "swb"
MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): ast.parse(path.read_text())
    for path in SOURCE.rglob("*.py")
}


def nodes(kind):
    return [(name, n) for name, tree in MODULES.items() for n in ast.walk(tree) if type(n) is kind]


def package_of(module):
    return ".".join(module.split(".")[: 3 if module.startswith("swb.features.") else 2])


def test_a_feature_is_imported_only_through_what_it_exports():
    used = {
        (user, f"{node.module}.{alias.name}")
        for user, node in nodes(ast.ImportFrom)
        for alias in node.names
        if node.module.startswith("swb.features.") and package_of(node.module) != package_of(user)
    }
    assert len(used) > 100
    hidden = [
        (user, name)
        for user, name in used
        if name.split(".")[3] not in import_module(package_of(name)).__all__
    ]
    assert hidden == []


def test_a_table_is_queried_only_by_the_package_that_makes_it():
    owners = dict.fromkeys(LOG_TABLES, "swb.log")
    for kind in (Members, *FEATURES):
        made = re.findall(r"CREATE TABLE (\w+)", "".join(kind.schema))
        owners |= dict.fromkeys(made, package_of(kind.__module__))
    queried = {
        (user, table)
        for user, node in nodes(ast.Constant)
        if isinstance(node.value, str)
        for table in re.findall(r"\b(?:FROM|JOIN|INTO|UPDATE) (\w+)", node.value)
        if table in owners
    }
    assert len(queried) > 20
    assert [(user, table) for user, table in queried if owners[table] != package_of(user)] == []


def test_only_the_node_touches_the_sync_core():
    users = {
        user
        for user, node in nodes(ast.Attribute)
        if node.attr == "sync" and ast.unparse(node.value).endswith("exchange")
    }
    assert users == {"swb.node.node"}
