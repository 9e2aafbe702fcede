"""Heavy libraries are optional extras, imported only by what uses them."""

from collections.abc import Iterator
from contextlib import contextmanager

from swb.protocol.errors import InvalidArgument


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into the command that installs what is missing."""
    try:
        yield
    except ImportError as error:
        raise InvalidArgument(
            f"This needs swb's {extra} extra ({error.name or error} is missing). "
            f"In swb's source folder, run: pip install '.[{extra}]'"
        ) from None
