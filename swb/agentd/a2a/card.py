"""The agent card, which says what the mesh would do for a caller just now."""

from collections import Counter
from hashlib import sha256

from a2a import types
from a2a.compat.v0_3.conversions import to_compat_agent_card
from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped]
from msgspec import json
from starlette.requests import Request
from starlette.responses import Response

from swb import __version__
from swb.features.sessions import Directory
from swb.node import Node
from swb.protocol.tags import FOR, FROM, takes_work_from

PATH = "/.well-known/agent-card.json"
VERSION = "A2A-Version"
# Short, since skills come and go with sessions. Private, since the card needs the token.
CACHE_CONTROL = "private, max-age=60"


def respond(node: Node, request: Request, rpc_url: str) -> Response:
    """No one card is valid in both versions, so a client of 0.3 has to say that it is one."""
    card = _card(node, rpc_url)
    version = request.headers.get(VERSION) or request.query_params.get(VERSION, "")
    if version.startswith("0.3"):
        fields = to_compat_agent_card(card).model_dump(mode="json", exclude_none=True)
    else:
        fields = MessageToDict(card)
    body = json.encode(fields, order="sorted")
    tag = f'"{sha256(body).hexdigest()[:32]}"'
    headers = {"Cache-Control": CACHE_CONTROL, "ETag": tag, "Vary": VERSION}
    if tag in (known := request.headers.get("If-None-Match", "")) or known == "*":
        return Response(status_code=304, headers=headers)
    return Response(body, headers=headers, media_type="application/json")


def _card(node: Node, url: str) -> types.AgentCard:
    """A skill for each tag of a session that would take a task from this host."""
    directory = node.feature(Directory)
    holders = Counter(
        tag
        for mailbox in directory.mailboxes.values()
        if not directory.is_gone(mailbox) and takes_work_from(mailbox.tags, node.name)
        for tag in mailbox.tags
        if not tag.startswith((FOR, FROM, "member:"))
    )
    skills = [
        types.AgentSkill(
            id=tag,
            name=tag,
            description=f'Agents with it: {count}. Set metadata {{"required_all": ["{tag}"]}}.',
            tags=[tag],
        )
        for tag, count in sorted(holders.items())
    ]
    anything = types.AgentSkill(
        id="task", name="Any task", description="The first free agent does it.", tags=["task"]
    )
    bearer = types.HTTPAuthSecurityScheme(scheme="Bearer")
    return types.AgentCard(
        name=f"swb on {node.name}",
        description="A mesh of coding agents and models. Each message becomes a task for one.",
        version=__version__,
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=version)
            for version in ("1.0", "0.3")
        ],
        capabilities=types.AgentCapabilities(streaming=True),
        security_schemes={"token": types.SecurityScheme(http_auth_security_scheme=bearer)},
        security_requirements=[types.SecurityRequirement(schemes={"token": types.StringList()})],
        default_input_modes=["text/plain", "application/json"],
        default_output_modes=["text/plain"],
        skills=[anything, *skills],
    )
