import itertools

import pytest

from tests.conftest import checked_mesh

_numbers = itertools.count(1)


@pytest.fixture(scope="package")
def pair():
    with checked_mesh() as mesh:
        yield mesh.joined("alpha", "bravo")


@pytest.fixture
def name():
    """Of a repository that no other test uses."""
    return f"api{next(_numbers)}"
