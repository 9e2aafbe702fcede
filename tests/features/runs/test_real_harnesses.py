"""A real harness asks its person before a model's `run`."""

import pytest

from tests.harnesses.conftest import desk, desks  # noqa: F401
from tests.harnesses.sandbox import until
from tests.harnesses.test_real_person import ASKING
from tests.mock_models import Reply

pytestmark = pytest.mark.long

DIALOGS = {"claude": "Do you want to proceed?", "codex": "Allow", "opencode": "Permission required"}


@pytest.mark.parametrize("harness", DIALOGS)
def test_the_tool_waits_for_the_person(desk, harness):  # noqa: F811
    def was_called():
        return any("No host is called" in request.text for request in desk.models.requests)

    program = desk.install(harness)
    terminal = desk.open(harness, *ASKING[harness][0])
    desk.models.script(Reply(calls=[program.tool("run", on="elsewhere", command="true")]))
    terminal.submit("build it over there")
    terminal.wait_for(DIALOGS[harness])
    assert not was_called()
    # A harness may ignore a key that comes just after its dialog.
    until(lambda: terminal.press("Enter") or was_called(), "the tool was not called")
