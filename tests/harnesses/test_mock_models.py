"""The mock API refuses what strict providers do, or the tests with real harnesses prove little."""

import json
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from tests.mock_models import MockModels

USER = {"role": "user", "content": "hello"}
# By path: the list's name, a call, its result, and whether a prompt may come between them.
SHAPES = {
    "/v1/messages": (
        "messages",
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a"}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]},
        False,
    ),
    "/v1/responses": (
        "input",
        {"type": "function_call", "call_id": "a"},
        {"type": "function_call_output", "call_id": "a"},
        True,
    ),
    "/v1/chat/completions": (
        "messages",
        {"role": "assistant", "tool_calls": [{"id": "a"}]},
        {"role": "tool", "tool_call_id": "a"},
        False,
    ),
    "/models/m:generateContent": (
        "contents",
        {"role": "model", "parts": [{"functionCall": {"name": "a"}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "a"}}]},
        False,
    ),
}


@pytest.mark.parametrize("path", SHAPES)
def test_each_call_needs_one_result_and_each_result_a_call(path):
    name, call, result, may_be_apart = SHAPES[path]
    user = {"role": "user", "parts": [{"text": "hello"}]} if name == "contents" else USER
    with MockModels() as models:

        def is_taken(*items):
            try:
                urlopen(models.url + path, json.dumps({name: [user, *items]}).encode()).close()
            except HTTPError as error:
                with error:
                    assert error.code == 400
                return False
            return True

        assert is_taken(call, result, user)
        assert not models.refused
        assert not is_taken(result)
        assert not is_taken(call, user)
        assert not is_taken(result, call)
        assert not is_taken(call, result, result)
        assert is_taken(call, user, result) == may_be_apart
