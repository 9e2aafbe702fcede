"""What strict model providers answer with a 400, for the mock API to refuse as they do.

A harness sends its whole conversation each time, so one such item fails every later prompt too.
"""

from collections import Counter


def objection(api, body):
    """Why a strict provider would refuse this request, or None."""
    check = {"anthropic": _anthropic, "responses": _responses, "chat": _chat, "gemini": _gemini}
    return next(check[api](body), None) if api in check else None


def _unpaired(calls, results):
    calls, results = Counter(calls), Counter(results)
    for each in results - calls:
        yield f"No tool call found for the tool output {each!r}."
    for each in calls - results:
        yield f"No tool output found for the tool call {each!r}."


def _anthropic(body):
    """Each result opens the turn right after its call, and no text is blank."""
    turns = []  # It joins neighbouring messages of one role.
    for message in body.get("messages", []):
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if any(block["type"] == "text" and not block["text"].strip() for block in blocks):
            yield "Text content blocks must be non-empty."
        if turns and turns[-1][0] == message["role"]:
            turns[-1][1].extend(blocks)
        else:
            turns.append((message["role"], list(blocks)))
    calls = []
    for _, blocks in [*turns, (None, [])]:
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        yield from _unpaired(calls, results)
        if any(block["type"] != "tool_result" for block in blocks[: len(results)]):
            yield "Tool results must come before a message's other content."
        calls = [block["id"] for block in blocks if block["type"] == "tool_use"]


def _responses(body):
    """Each output has the `call_id` of an earlier call, and each call has an output."""
    calls, results = [], []
    for item in body["input"] if isinstance(body.get("input"), list) else []:
        if item.get("type") in ("function_call", "custom_tool_call"):
            calls.append(item["call_id"])
        elif item.get("type") in ("function_call_output", "custom_tool_call_output"):
            results.append(item.get("call_id"))
            if results[-1] not in calls and not body.get("previous_response_id"):
                yield from _unpaired([], results[-1:])
    yield from _unpaired(calls, [each for each in results if each in calls])


def _chat(body):
    """The `tool` messages follow the message with their calls, with nothing between."""
    calls, results = [], []
    for message in [*body.get("messages", []), {"role": None}]:
        if message["role"] == "tool":
            results.append(message.get("tool_call_id"))
        else:
            yield from _unpaired(calls, results)
            calls, results = [call["id"] for call in message.get("tool_calls") or []], []


def _gemini(body):
    """The turn after some calls has one response for each, by name."""
    calls = []
    for content in [*body.get("contents", []), None]:
        parts = content.get("parts") if content else []
        if content and not parts:
            yield "contents.parts must not be empty."
            return
        responses = [p["functionResponse"]["name"] for p in parts if "functionResponse" in p]
        yield from _unpaired(calls, responses)
        calls = [part["functionCall"]["name"] for part in parts if "functionCall" in part]
