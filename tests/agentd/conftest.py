from tests.workers.conftest import start_worker  # noqa: F401
