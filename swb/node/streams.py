"""Byte streams between any two hosts. docs/protocol.md has the format, and adr/streams.md the why.

A stream to a neighbour is one pipe, on a link that has already proved who is at each end. A stream
to any other host is a pipe on each link of the route, which the relays join, with TLS inside.
"""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Union, get_type_hints

from msgspec import Struct

from swb.log.projection import Method, marked
from swb.mesh import frames, handshake
from swb.mesh.pipes import Pipe, PipeClosed
from swb.mesh.sync import MAX_HOPS
from swb.mesh.tunnel import NONCE_BYTES, Tunnel
from swb.node.stream import Stream, cut
from swb.protocol.errors import Conflict, PeerFault, SwbError, Unreachable

if TYPE_CHECKING:
    from swb.node.node import Node

PIPES_SINCE = 2  # The first version of the protocol that has them.
# A relay that holds a request back for longer than this has lost it.
HANDSHAKE_S = 10


class StreamRequest(Struct, tag_field="kind", omit_defaults=True):
    """The first message of a stream. Subclasses set a tag and add their fields."""

    since: ClassVar[int] = PIPES_SINCE  # The first version of the protocol that has this kind.


def on_stream(method: Method) -> Method:
    """Mark `async method(self, request: SomeRequest, host: str, stream: Stream)`.

    Returning ends the stream. A SwbError that it raises is raised at the other end.
    """
    method.__dict__["on_stream"] = get_type_hints(method)["request"]
    return method


class Streams:
    def __init__(self, node: "Node", owners: Iterable[object]) -> None:
        self._node = node
        self._handlers: dict[type, Callable[[Any, str, Stream], Awaitable[None]]] = {
            kind: method for owner in owners for method, kind in marked(owner, "on_stream")
        }
        self._requests = Union[(*self._handlers, None)]
        self._open: dict[Pipe, str] = {}  # With the host at the far end.

    @asynccontextmanager
    async def open(self, host: str, request: StreamRequest) -> AsyncIterator[Stream]:
        """A stream to the host with this id. Leaving by an exception cuts it."""
        members, name = self._node.members, self._node.members.name(host)
        self._check_version(host, request.since)
        pipe, via = self._pipe_towards(host, hops=0)
        with self._holding(pipe, host):
            tunnel = None
            if via != host:
                tunnel = Tunnel(pipe, self._client_context, is_server=False)
                try:
                    async with asyncio.timeout(HANDSHAKE_S):
                        await tunnel.connect(self._node.log.key, members.all[host].key)
                except (PipeClosed, PeerFault) as cause:
                    raise cut(name, cause) from None
                except TimeoutError:
                    raise Unreachable(f"{name} did not answer in {HANDSHAKE_S} s.") from None
            stream = Stream(pipe, tunnel, name)
            stream.write_message(request)
            yield stream
            stream.close()

    def accept(self, peer: str, opening: frames.Open, pipe: Pipe) -> None:
        """A neighbour has opened a pipe."""
        if opening.target == self._node.host:
            self._node.spawn(self._answer(None if opening.hops else peer, pipe))
            return
        try:
            pipe.join(self._pipe_towards(opening.target, opening.hops + 1)[0])
        except SwbError as error:
            pipe.close(str(error))

    def close_all(self, host: str) -> None:
        for pipe in [pipe for pipe, other in self._open.items() if other == host]:
            pipe.close(f"{self._node.members.name(host)} was removed from the mesh")

    async def _answer(self, host: str | None, pipe: Pipe) -> None:
        node, tunnel = self._node, None
        deadline_ms = node.world.steady_ms() + HANDSHAKE_S * 1000
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                if host is None:
                    tunnel = Tunnel(pipe, self._server_context, is_server=True)
                    nonce = node.world.random_bytes(NONCE_BYTES)
                    host = await tunnel.accept(node.log.key, nonce, node.members.is_member)
                stream = Stream(pipe, tunnel, node.members.name(host))
                request = await stream.receive_message(self._requests)
            if node.world.steady_ms() > deadline_ms:  # The loop's clock stops during a sleep.
                raise TimeoutError
        except (PipeClosed, PeerFault, SwbError, OSError) as cause:
            return pipe.close(f"{node.name} refused it, as {str(cause) or 'it came too slowly'}")
        with self._holding(pipe, host):
            try:
                if request is not None and node.members.is_member(host):
                    await self._handlers[type(request)](request, host, stream)
                    stream.close()
            except SwbError as error:
                stream.close(error)
            except Exception:
                stream.close(SwbError(f"agentd on {node.name} failed. Its log says why."))
                raise

    def _pipe_towards(self, host: str, hops: int) -> tuple[Pipe, str]:
        node = self._node
        if not (route := node.routes.get(host)) or hops >= MAX_HOPS:
            name = node.members.name(host)
            raise Unreachable(f"{node.name} can't reach {name}. `swb hosts` says why.")
        self._check_version(route.via, PIPES_SINCE)
        return node.exchange.open_pipe(route.via, host, hops), route.via

    def _check_version(self, host: str, since: int) -> None:
        member = self._node.members.all.get(host)
        if member and member.profile.protocol < since:
            name = member.profile.name
            raise Conflict(f"{name} is too old to carry files or commands: upgrade swb on {name}.")

    @contextmanager
    def _holding(self, pipe: Pipe, host: str) -> Iterator[None]:
        self._open[pipe] = host
        try:
            yield
        finally:
            del self._open[pipe]
            pipe.close("it left early")

    @cached_property
    def _client_context(self) -> ssl.SSLContext:
        return handshake.client_context()

    @cached_property
    def _server_context(self) -> ssl.SSLContext:
        return handshake.server_context(self._node.log.key, self._node.settings.state_dir)
