"""Writes the files that come from the declarations: `python -m tests.generate`."""

import json
from pathlib import Path

from msgspec import NODEFAULT

from swb.api import schemas
from swb.catalog import OPERATIONS
from swb.node.operations import description

ROOT = Path(__file__).parents[1]

PREFACE = """\
# Operations

<!-- Generated from the declarations by `python -m tests.generate`. -->

Each is `POST /v1/<name>` and, unless marked, an MCP tool of the same name. [api.md](api.md) covers
transports and errors, and [the OpenAPI document](../schemas/openapi.json) has every answer's shape.
"""


def _reference():
    lines = [PREFACE]
    for op in OPERATIONS.values():
        notes = [f"`{op.verb.example}`"] if op.verb else []
        notes += ["Also GET."] * op.read_only + ["Not an MCP tool."] * (not op.mcp)
        lines += [f"## {op.name}\n", " ".join([op.help, *notes]) + "\n"]
        if op.fields:
            lines += ["| Field | Default | Meaning |", "|---|---|---|"]
            for name, item in op.fields.items():
                plain = item.default not in (None, NODEFAULT)
                default = f"`{json.dumps(item.default)}`" if plain else "required" * item.required
                lines.append(f"| `{name}` | {default} | {description(item)} |")
            lines.append("")
    return "\n".join(lines)


def generated():
    return {
        "schemas/envelope.v3.json": json.dumps(schemas.envelope_schema(), indent=1) + "\n",
        "schemas/openapi.json": json.dumps(schemas.openapi(OPERATIONS.values()), indent=1) + "\n",
        "docs/operations.md": _reference(),
    }


if __name__ == "__main__":
    for name, text in generated().items():
        (ROOT / name).write_text(text)
