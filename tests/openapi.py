"""The envelope's JSON Schema and the OpenAPI document, from the declarations."""

from msgspec import json

from swb import __version__
from swb.api.tools import schema_of
from swb.protocol.envelope import Envelope
from swb.protocol.errors import ERRORS


def envelope_schema():
    schema = schema_of(Envelope)
    # An unset field is left out, and is never null.
    fields = {name: field.get("anyOf", [field])[0] for name, field in schema["properties"].items()}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "swb envelope v3",
        "properties": fields,
        "additionalProperties": False,
    }


def openapi(operations):
    operations = list(operations)
    kinds = [kind for op in operations for kind in (op.request, op.answer)]
    references, components = json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    reference = dict(zip(kinds, references, strict=True))
    codes = sorted(ERRORS)
    components["Error"] = {
        "type": "object",
        "properties": {"error": {"type": "string"}, "code": {"enum": codes}},
        "required": ["error", "code"],
    }
    paths = {}
    for op in operations:
        responses = {
            "200": _content("Done.", reference[op.answer]),
            "default": _content("Refused.", {"$ref": "#/components/schemas/Error"}),
        }
        common = {"summary": op.help, "responses": responses}
        body = {"required": True, **_content("The request.", reference[op.request])}
        path = paths[f"/v1/{op.name}"] = {
            "post": {"operationId": op.name, **common, "requestBody": body}
        }
        if op.read_only:
            path["get"] = {"operationId": f"get_{op.name}", **common, "parameters": _query(op)}
    stream = {"description": "Server-sent events.", "content": {"text/event-stream": {}}}
    paths["/v1/events"] = {
        "get": {
            "operationId": "events",
            "summary": "Stream changes. Resume with Last-Event-ID or `after`.",
            "parameters": [{"name": "after", "in": "query", "schema": {"type": "integer"}}],
            "responses": {"200": stream},
        }
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "swb agentd", "version": __version__},
        "paths": paths,
        "security": [{"token": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _content(description, schema):
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _query(op):
    schema = schema_of(op.request)
    return [
        {
            "name": name,
            "in": "query",
            "required": name in schema["required"],
            "schema": field.get("anyOf", [field])[0],
        }
        for name, field in schema["properties"].items()
    ]
