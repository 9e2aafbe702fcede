from tests.features.rooms.conftest import other, project  # noqa: F401
