from collections.abc import Iterator

from swb.bench.measure import Row, Scale


def measure(scale: Scale) -> Iterator[Row]:
    yield from ()
