from tests.mesh.conftest import site  # noqa: F401
