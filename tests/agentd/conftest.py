from tests.mesh.conftest import site  # noqa: F401
from tests.workers.conftest import start_worker  # noqa: F401
