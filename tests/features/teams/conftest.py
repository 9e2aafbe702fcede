from tests.workers.conftest import models, no_real_keys, start_worker  # noqa: F401
