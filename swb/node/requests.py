"""Asking another host, and awaiting its reply. docs/protocol.md has the format.

A request or reply may pass through relays, which can be a colleague's machines. So its origin signs
it, together with the id of the host that it is for.

A request can't be replayed. Each start of agentd (a "run") has a random id. A request names the
receiver's run, so a copy is refused after a restart. It also carries a number that rises with each
message, so a copy is refused within the run. No clocks are compared.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from itertools import count
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, get_args, get_type_hints

from msgspec import Struct, json
from msgspec.structs import replace

from swb.log.keys import Purpose, base32, is_signed
from swb.log.projection import Method, decoder_of, marked
from swb.protocol.errors import Conflict
from swb.protocol.ids import Count

if TYPE_CHECKING:
    from swb.node.node import Node

# The signature is the last field of the JSON object, where a host of protocol 1 ignores it.
_SIGNATURE = b',"signature":"%s"}'
_SIGNATURE_BYTES = len(_SIGNATURE % bytes(128))

RequestId = str | int | float


class PeerMessage(Struct, tag_field="kind", kw_only=True, omit_defaults=True):
    """Subclasses set a tag and add their own fields. `Requests` fills in these."""

    since: ClassVar[int] = 2  # The first version of the protocol that has this kind.

    id: RequestId = ""  # A reply has that of its request.
    from_run: str = ""
    to_run: str = ""
    number: Count = 0


class PeerReply(PeerMessage):
    pass


R = TypeVar("R", bound=PeerReply)


class PeerRequest(PeerMessage, Generic[R]):
    """A request whose reply has the type `R`. Neither is logged, and either may be lost."""


class WrongRun(PeerReply, tag="request.wrong_run"):
    """The request named another run of the receiver, which ignored it. `from_run` is its run."""

    uptime_ms: float


def on_request(method: Method) -> Method:
    """Mark `async method(self, request: SomeRequest, host: str)`. What it returns is the reply."""
    hints = get_type_hints(method)
    replies = get_args(hints["return"]) or (hints["return"],)
    kinds = (hints["request"], *(kind for kind in replies if issubclass(kind, PeerReply)))
    method.__dict__["on_request"] = kinds
    return method


class Requests:
    def __init__(self, node: "Node", owners: Iterable[object]) -> None:
        self._node = node
        self._run = base32(node.world.random_bytes(10))
        self._started_ms = node.world.steady_ms()
        self._numbers = count(1)
        self._runs: dict[str, str] = {}  # Each host's run, as last heard.
        self._highest: dict[tuple[str, str], int] = {}  # By host and run: the last number seen.
        self._replies: dict[tuple[str, object], list[Any]] = {}  # By host and id, while awaited.
        self._handlers: dict[type, Callable[[Any, str], Awaitable[PeerReply | None]]] = {}
        self._reply_kinds: dict[type, tuple[type, ...]] = {}
        self.kinds: tuple[type[PeerMessage], ...] = (WrongRun,)
        for owner in owners:
            for method, kinds in marked(owner, "on_request"):
                self._handlers[kinds[0]], self._reply_kinds[kinds[0]] = method, kinds[1:]
                self.kinds += kinds

    async def ask(
        self,
        host: str,
        request: PeerRequest[R],
        timeout_s: float,
        *,
        or_logged: Callable[[], object] | None = None,
    ) -> R | None:
        """The reply of the host with this id, or None if it is out of reach or takes too long.

        The host acts on it once at most. If it may answer by logging an event instead, pass
        `or_logged`: the wait ends, with None, as soon as that gives a true value.
        """
        node, clock = self._node, asyncio.get_running_loop().time
        if node.members.all[host].profile.protocol < request.since:
            name = node.members.name(host)
            raise Conflict(f"{name} is too old for this request: upgrade swb on {name}.")
        # A copy, because one request may go to many hosts at once.
        request = replace(request, id=request.id or next(self._numbers))
        key, deadline, asked_ms = (host, request.id), clock() + timeout_s, node.world.steady_ms()
        replies = self._replies[key] = []
        try:
            self._send(host, request, self._runs.get(host, ""))
            while True:
                await node.wait_for(
                    [key, "routes", "log"] if or_logged else [key, "routes"],
                    lambda: replies or (or_logged and or_logged()) or not node.reaches(host),
                    max(deadline - clock(), 0),
                )
                if not replies:
                    return None
                reply = replies.pop(0)
                if isinstance(reply, self._reply_kinds[type(request)]):
                    return reply  # type: ignore[return-value]
                if isinstance(reply, WrongRun) and request.to_run != reply.from_run:
                    # If it restarted while we waited, its earlier run may have acted already.
                    if request.to_run and reply.uptime_ms < node.world.steady_ms() - asked_ms:
                        return None
                    self._send(host, request, reply.from_run)
        finally:
            del self._replies[key]

    def tell(self, host: str, request: PeerRequest[Any]) -> None:
        """Send a request whose reply nobody needs."""
        if self._node.reaches(host):
            self._node.spawn(self.ask(host, request, timeout_s=1))

    def receive(self, host: str, body: bytes) -> None:
        message = decoder_of(self.kinds)(body)
        if message is None:
            return
        if self._is_signed_by(host, body):
            if not self._is_new(host, message):
                return
        # Protocol 1 has no signatures. A host's own signed record says which protocol it speaks.
        elif (message.since, self._node.members.all[host].profile.protocol) != (1, 1):
            return
        if isinstance(message, PeerRequest):
            self._node.spawn(self._answer(host, message))
        elif (replies := self._replies.get((host, message.id))) is not None:
            replies.append(message)
            self._node.wake((host, message.id))

    def _is_signed_by(self, host: str, body: bytes) -> bool:
        try:
            signature = bytes.fromhex(body[-130:-2].decode())  # The 128 digits before `"}`.
        except ValueError:
            return False
        signed = f"{host}{self._node.host}".encode() + body[:-_SIGNATURE_BYTES] + b"}"
        return is_signed(self._node.members.all[host].key, Purpose.REQUEST, signed, signature)

    def _is_new(self, host: str, message: PeerMessage) -> bool:
        """False for a replay. A request for another run is answered with this run's id."""
        if message.to_run != self._run:
            if isinstance(message, PeerRequest):
                uptime_ms = self._node.world.steady_ms() - self._started_ms
                self._send(host, WrongRun(uptime_ms, id=message.id), message.from_run)
            return False
        if message.number <= self._highest.get((host, message.from_run), 0):
            return False
        self._highest[host, message.from_run] = message.number
        self._runs[host] = message.from_run
        return True

    async def _answer(self, host: str, request: PeerRequest[Any]) -> None:
        if reply := await self._handlers[type(request)](request, host):
            reply.id = reply.id or request.id
            self._send(host, reply, request.from_run)

    def _send(self, host: str, message: PeerMessage, to_run: str) -> None:
        node = self._node
        message.from_run, message.to_run, message.number = self._run, to_run, next(self._numbers)
        body = json.encode(message)
        signature = node.log.key.sign(Purpose.REQUEST, f"{node.host}{host}".encode() + body)
        node.exchange.signal(host, body[:-1] + _SIGNATURE % signature.hex().encode())
