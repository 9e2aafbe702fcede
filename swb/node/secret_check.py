"""The check that stands before every operation that can write: no secret enters the log.

It reads every text of a request, whatever its field, so a new operation has nothing to declare.
"""

from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

from msgspec import Struct, json, to_builtins
from msgspec.structs import astuple

from swb.log.world import World
from swb.node.feature import Feature
from swb.node.operations import CALLER_FIELDS, Answer, Operation, Request
from swb.protocol import secrets
from swb.protocol.errors import HoldsSecret, NotFound
from swb.protocol.limits import MINUTE_MS

Handler = Callable[[Any], Coroutine[Any, Any, Answer]]

ALLOWED_MINUTES = 10
KEPT_REFUSALS = 100
# Reading more than this would hold up other callers for some milliseconds.
LONG_TEXT_CHARACTERS = 256_000
# These only say who is calling.
_NEVER_LOGGED = (*CALLER_FIELDS, "reader", "caller")
# Operations that are given a secret in order to use it, and that log nothing of their request.
_TAKE_A_SECRET = ("join", "start", "move")


class Refusal(NamedTuple):
    code: str
    sender: str
    what: str
    allowed_until_ms: float = float("-inf")


class SecretCheck:
    def __init__(self, world: World) -> None:
        self._world = world
        # By a digest of the sender and its secrets. In memory only, the oldest first.
        self._refusals: dict[bytes, Refusal] = {}

    def before(self, op: Operation, feature: Feature, method: Handler) -> Handler:
        """`method`, behind the check. A read isn't checked, so a leaked key can be searched for."""
        if op.read_only or op.name in _TAKE_A_SECRET:
            return method

        async def checked(request: Request) -> Answer:
            text = "\n".join(_texts(request))
            if len(text) > LONG_TEXT_CHARACTERS:
                found = await self._world.in_thread(partial(secrets.find, text))
            else:
                found = secrets.find(text)
            if found:
                request = self._screen(op, feature, request)
            return await method(request)

        return checked

    def allow(self, code: str) -> Refusal:
        """Let the sender of a refused request log those same secrets, for a while."""
        for digest, refusal in self._refusals.items():
            if refusal.code == code.strip().upper():
                until_ms = self._world.steady_ms() + ALLOWED_MINUTES * MINUTE_MS
                self._refusals[digest] = refusal._replace(allowed_until_ms=until_ms)
                return refusal
        raise NotFound(
            "This host knows no refusal with that code. Run this on the host that refused it, or "
            "send the text again for a new code."
        )

    def _screen(self, op: Operation, feature: Feature, request: Request) -> Request:
        fields = to_builtins(request)
        sender = fields.get(op.caller_field) or ""
        # The shell fills in `cwd`, which its sender can't reword. A worker has nobody to reword
        # its output, and what it has paid for must not be lost.
        for name in fields.keys() - _NEVER_LOGGED:
            if name == "cwd" or sender.startswith("worker:"):
                fields[name] = secrets.mask_within(fields[name])
        logged = {
            secret.value
            for text in _texts(feature.already_logged(request))
            for secret in secrets.find(text)
        }
        new = [
            (path, secret)
            for path, text in _texts_by_path(fields)
            for secret in secrets.find(text)
            if secret.value not in logged
        ]
        if new:
            path, first = new[0]
            more = f", and {len(new) - 1:,} more after it" if len(new) > 1 else ""
            what = f"{first.kind} in `{path}`, at {first.place}{more}"
            self.refuse_unless_allowed(sender, {each.value for _, each in new}, what)
        return op.from_fields(fields)

    def refuse_unless_allowed(self, sender: str, values: set[str], what: str) -> None:
        digest = sha256(json.encode([sender, sorted(values)])).digest()
        refusal = self._refusals.pop(digest, None) or Refusal(self._world.ulid()[-6:], sender, what)
        self._refusals[digest] = refusal
        if len(self._refusals) > KEPT_REFUSALS:
            del self._refusals[next(iter(self._refusals))]
        if self._world.steady_ms() > refusal.allowed_until_ms:
            raise HoldsSecret(
                f"This looks like a secret: {what}. Nothing was stored, since every host would "
                "keep a copy. Leave it out, and name the file or variable that holds it. If it is "
                f"no secret, the operator can run `swb secret allow {refusal.code}` in a terminal "
                "of their own. Then send it again."
            )


def _texts(value: object) -> list[str]:
    """All that is in it. Every write pays for this, so it keeps no track of where they are."""
    texts, values = [], [value]
    for each in values:
        if not each:
            continue
        if isinstance(each, str):
            texts.append(each)
        elif isinstance(each, Struct):
            values += astuple(each)
        elif isinstance(each, list | tuple | set | frozenset):
            values += each
        elif isinstance(each, dict):
            values += each.items()
    return texts


def _texts_by_path(fields: dict[str, Any]) -> Iterator[tuple[str, str]]:
    # Not recursive, because the operation has yet to refuse a value that nests too deeply.
    left = [(name, value) for name, value in reversed(fields.items()) if name not in _NEVER_LOGGED]
    while left:
        path, value = left.pop()
        if isinstance(value, str):
            yield path, value
        elif isinstance(value, list | tuple):
            left += reversed([(f"{path}[{index}]", each) for index, each in enumerate(value)])
        elif isinstance(value, dict):
            for key, each in reversed(value.items()):
                # Only a plain, short key is named, so that a path never repeats a secret.
                name = key if key.isidentifier() and len(key) < 20 else "…"
                left += [(f"{path}.{name}"[:200], each), (path, key)]
