"""Makes a typed method of an operation. Its parameters are the fields of the request."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from swb.node import Answer, Request
from swb.node.operations import CALLER_FIELDS

P = ParamSpec("P")
A = TypeVar("A", bound=Answer)


class BaseSession(ABC):
    agent_id: str

    @abstractmethod
    async def perform(self, operation: str, fields: dict[str, Any], answer: type[A]) -> A:
        """Every typed method comes through here."""


class Method(Generic[P, A]):
    """Sends only the fields that it is given, and `me` or `from` unless that is one of them."""

    def __init__(self, request: Callable[P, Request], answer: type[A]) -> None:
        self._fields = cast(type[Request], request).__struct_fields__
        self._caller_fields = [f for f in self._fields if f.removesuffix("_") in CALLER_FIELDS]
        self._answer = answer

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, session: BaseSession, _owner: type) -> Callable[P, Coroutine[Any, Any, A]]:
        return partial(self._call, session)

    async def _call(self, session: BaseSession, /, *args: Any, **kwargs: Any) -> A:
        fields = dict.fromkeys(self._caller_fields, session.agent_id)
        fields.update(zip(self._fields[: len(args)], args, strict=True), **kwargs)
        return await session.perform(self._name, fields, self._answer)


class MethodAsMe(Method[P, A]):
    """For a request that starts with `me` or `from`, which the method's parameters leave out."""

    def __init__(self, request: Callable[Concatenate[str, P], Request], answer: type[A]) -> None:
        super().__init__(cast(Callable[P, Request], request), answer)
        self._fields = self._fields[1:]
