"""Reading a large file a piece at a time, off the loop."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import BinaryIO

from swb.protocol.errors import InvalidArgument
from swb.protocol.limits import MIB

PIECE_BYTES = 2 * MIB


async def read_pieces(
    file: BinaryIO, size: int, in_thread: Callable[[Callable[[], bytes]], Awaitable[bytes]]
) -> AsyncIterator[bytes]:
    """The next `size` bytes and no more, since a log may grow for ever."""
    while size:
        if not (piece := await in_thread(partial(file.read, min(size, PIECE_BYTES)))):
            raise InvalidArgument("The file shrank while it was being read. Try again.")
        size -= len(piece)
        yield piece
