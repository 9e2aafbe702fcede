"""Messages between two hosts that arrive once and in order, however often their stream is cut.

A sender keeps each message until the receiver has taken it, and sends all that it keeps again on
the next stream. It keeps only so much, so a slow reader holds the writer back, as a pipe would. The
stream itself is always read, which lets a signal overtake input that nobody is taking.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from msgspec import DecodeError, Meta, Struct, msgpack

from swb.features.runs.messages import CHUNK_BYTES, Chunk, Failed, Message
from swb.node import Node, Stream
from swb.protocol.errors import SwbError, TooLarge, error_from_json
from swb.protocol.ids import Count
from swb.protocol.limits import MIB
from swb.protocol.text import one_line
from swb.system import drafts

WINDOW_BYTES = 4 * MIB
OVERHEAD_BYTES = 100  # About what keeping one message costs, beyond its body.
MAX_SIGNALS = 16


class Packet(Struct, tag=True, array_like=True):
    number: Count  # From 0.
    body: bytes


class Progress(Struct, tag=True, array_like=True):
    taken: Count
    signals: Annotated[list[int], Meta(max_length=MAX_SIGNALS)]  # All so far.


@contextmanager
def draft_file(node: Node) -> Iterator[Path]:
    """A path for a file that is on its way."""
    (parent := node.settings.state_dir / "runs").mkdir(exist_ok=True)
    with drafts.draft_folder(parent) as folder:
        yield folder / "file"


class Conversation:
    """Every change wakes the node's waiters for this object."""

    def __init__(self, node: Node, peer_name: str, incoming: Any) -> None:
        self._node = node
        self._peer_name = peer_name
        self._decode = msgpack.Decoder(incoming).decode
        self._kept: deque[bytes] = deque()
        self._first_kept = self._kept_bytes = 0
        self._inbox: deque[tuple[Message, int]] = deque()  # Each with its size.
        self._inbox_bytes = self._unreported_bytes = 0
        self._progress = Progress(0, [])
        self.received = 0
        self.signals_received: list[int] = []
        self.stream: Stream | None = None
        self.ended: SwbError | None = None

    async def send(self, message: Message) -> None:
        await self._until(lambda: self._kept_bytes < WINDOW_BYTES)
        if self.ended:
            raise self.ended
        self.send_now(message)

    def send_now(self, message: Message) -> None:
        self._kept.append(body := msgpack.encode(message))
        self._kept_bytes += len(body) + OVERHEAD_BYTES
        self._node.wake(self)

    def send_signal(self, number: int) -> None:
        self._report(self._progress.taken, [*self._progress.signals, number][:MAX_SIGNALS])

    async def receive(self, kind: Any) -> Any:
        """What arrived before the end is still given."""
        await self._until(lambda: self._inbox)
        if self.ended and not self._inbox:
            raise self.ended
        message, size = self._inbox.popleft()
        self._inbox_bytes -= size
        self._unreported_bytes += size
        if self._unreported_bytes >= WINDOW_BYTES // 4:
            self._unreported_bytes = 0
            self._report(self.received - len(self._inbox), self._progress.signals)
        if not isinstance(message, kind):
            raise self.broken(f"sent {type(message).__name__} out of turn")
        return message

    async def send_file(self, file: BinaryIO) -> None:
        is_last = False
        while not is_last:
            data = await self._node.world.in_thread(partial(file.read, CHUNK_BYTES))
            await self.send(Chunk(data, is_last := len(data) < CHUNK_BYTES))

    async def receive_file(self, path: Path, max_bytes: int) -> int:
        """Gives its size."""
        with path.open("wb") as file:
            while True:
                chunk = await self.receive(Chunk)
                if file.tell() + len(chunk.data) > max_bytes:
                    raise TooLarge(
                        f"The files from {self._peer_name} are over the limit of 10 GiB."
                    )
                await self._node.world.in_thread(partial(file.write, chunk.data))
                if chunk.is_last:
                    return file.tell()

    def end(self, reason: SwbError) -> None:
        """From now on, waiting to send or receive raises `reason`."""
        self.ended = self.ended or reason
        self._node.wake(self)

    def broken(self, what: str) -> SwbError:
        return SwbError(f"{self._peer_name} {what}. That is a bug: upgrade swb on both hosts.")

    async def carry_on(self, stream: Stream) -> None:
        """Use this stream in place of any other, until either host is done. Raises if it is cut."""
        self.stream = stream
        self._node.wake(self)
        reading, writing = (asyncio.create_task(pump(stream)) for pump in (self._read, self._write))
        try:
            done, _ = await asyncio.wait([reading, writing], return_when=asyncio.FIRST_COMPLETED)
            for error in filter(None, [task.exception() for task in done]):
                raise error
        finally:
            reading.cancel()
            writing.cancel()
            if self.stream is stream:
                self.stream = None
                self._node.wake(self)

    async def _read(self, stream: Stream) -> None:
        while arrived := await stream.receive_message(Packet | Progress):
            if isinstance(arrived, Progress):
                while self._kept and self._first_kept < arrived.taken:
                    self._kept_bytes -= len(self._kept.popleft()) + OVERHEAD_BYTES
                    self._first_kept += 1
                self.signals_received = max(self.signals_received, arrived.signals, key=len)
            elif arrived.number == self.received:
                self._take_in(arrived.body)
            self._node.wake(self)
        if self.stream is stream:
            self.end(SwbError(f"{self._peer_name} has left this run."))

    def _take_in(self, body: bytes) -> None:
        size = len(body) + OVERHEAD_BYTES
        if self._inbox_bytes + size > 2 * WINDOW_BYTES:
            return self.end(self.broken("sent more than there was room for"))
        try:
            message = self._decode(body)
        except (DecodeError, UnicodeDecodeError, RecursionError):
            return self.end(self.broken("sent a message that can't be read"))
        if isinstance(message, Failed):  # At once, since we may be waiting to send.
            text = one_line(message.error, 2000)
            return self.end(error_from_json({"code": message.code, "error": text}))
        self.received += 1
        self._inbox.append((message, size))
        self._inbox_bytes += size
        return None

    async def _write(self, stream: Stream) -> None:
        number, reported = 0, Progress(0, [])

        def has_news() -> bool:
            has_packet = max(number, self._first_kept) < self._first_kept + len(self._kept)
            return has_packet or reported != self._progress or self.stream is not stream

        while True:
            await self._until(has_news)
            if self.ended or self.stream is not stream:
                return
            if reported != self._progress:
                await stream.send_message(reported := self._progress)
                continue
            number = max(number, self._first_kept)
            await stream.send_message(Packet(number, self._kept[number - self._first_kept]))
            number += 1

    def _report(self, taken: int, signals: list[int]) -> None:
        self._progress = Progress(taken, signals)
        self._node.wake(self)

    async def _until(self, check: Callable[[], object]) -> None:
        while not (self.ended or check()):
            await self._node.wait_woken([self])
