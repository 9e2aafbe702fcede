"""Deeply nested JSON, at the door and from another host."""

import pytest
from msgspec import inspect, json, structs

from swb.catalog import OPERATIONS
from swb.features.tasks.events import Opened
from swb.protocol.errors import TooLarge
from tests.simulator.scripts import play


def nested(depth):
    return json.decode('{"a":' * depth + '"[[{\\"\\\\"' + "}" * depth)


def test_options_have_a_depth_limit_and_a_deeper_task_is_kept_whole():
    async def script(sim, alpha, bravo):
        await alpha.call("task_create", me="a", title="deep", options=nested(64))
        with pytest.raises(TooLarge, match="64 levels"):
            await alpha.call("task_create", me="a", title="deeper", options=nested(65))

        # As a host without the limit would log it.
        opened = next(event for event, _ in sim.logged if isinstance(event, Opened))
        spec = structs.replace(opened.spec, title="deeper")
        bad = structs.replace(opened, task="0" * 26, spec=spec, options=nested(500))
        await alpha.node.write(lambda: alpha.node.emit(bad))
        await alpha.call("task_create", me="a", title="later")
        await sim.settle()
        listed = (await bravo.call("tasks", full=True)).tasks
        deep, deeper, later = sorted(listed, key=lambda task: task.title)
        assert (deep.options, later.options) == (nested(64), {})
        part, levels = deeper.options, 0
        while isinstance(part, dict):
            part, levels = part["a"], levels + 1
        assert levels < 100 and json.decode(part) == nested(500 - levels)
        await alpha.node.write(alpha.node.log.refold)

    play(script)


def free_form_fields(kind, name=""):
    if isinstance(kind, inspect.AnyType | inspect.RawType):
        yield name
    for field in getattr(kind, "fields", ()):
        yield from free_form_fields(field.type, field.name)
    inner = [getattr(kind, part, None) for part in ("type", "item_type", "value_type")]
    for each in filter(None, [*inner, *getattr(kind, "types", ())]):
        yield from free_form_fields(each, name)


def test_options_are_the_only_free_form_field():
    """Another would need `check_depth` too."""
    requests = [inspect.type_info(op.request) for op in OPERATIONS.values()]
    assert {name for each in requests for name in free_form_fields(each)} == {"options"}
