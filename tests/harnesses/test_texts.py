"""What swb's own texts offer a model or a person exists, and works for them."""

import ast
import json
import re
import subprocess

import pytest

from swb.catalog import OPERATIONS
from swb.harnesses.shared.approved import TOOLS, VERBS
from swb.harnesses.shared.greeting import PRIMER
from swb.thin.channel import INSTRUCTIONS
from tests.harnesses.fakes import Hooks
from tests.test_docs import CLI, ROOT, SKILLS, problem_with

SESSION_TOOLS = {name for name, op in OPERATIONS.items() if op.tools and op.mcp}


def strings_in_code():
    """Each string of swb's, with `X` for whatever is filled in."""
    for path in ROOT.glob("swb/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.JoinedStr):
                yield "".join(p.value if isinstance(p, ast.Constant) else "X" for p in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


def test_every_command_and_tool_that_the_code_names_exists():
    texts = list(strings_in_code())
    lines = {line for text in texts for line in re.findall(r"`(swb [^`'\"]*)`", text)}
    lines = {line for line in lines if "X" not in line.split()[1:3]}  # The verb may be filled in.
    assert len(lines) > 30
    assert {line: problem_with(line) for line in lines if problem_with(line)} == {}
    # A model may have the tools, a shell or both.
    named = {name for text in texts for name in re.findall(r"swb `(\w+)`", text)}
    assert named and named <= SESSION_TOOLS & CLI.commands.keys()


@pytest.mark.parametrize("text", [PRIMER, INSTRUCTIONS], ids=["primer", "instructions"])
def test_what_a_session_is_first_offered_runs_without_asking_as_a_tool_and_in_a_shell(text):
    offered = set(re.findall(r"`(\w+)`", text)) - {"swb"}
    assert "reply" in offered
    assert offered <= set(TOOLS) & set(VERBS) & SESSION_TOOLS & CLI.commands.keys()


@pytest.mark.parametrize("skill", SKILLS, ids=lambda path: path.parent.name)
def test_every_operation_that_a_skill_names_is_a_tool(skill):
    words = set(re.findall(r"`(\w+)`", skill.read_text()))
    fields = {name for op in OPERATIONS.values() for name in op.fields}
    assert (words - fields) & OPERATIONS.keys() <= SESSION_TOOLS
    assert {word for word in words if word.startswith("task_")} - fields <= SESSION_TOOLS


def test_the_lead_skills_example_reaches_an_interactive_session(solo):
    session = Hooks(solo, cwd="/nowhere/api")
    skill = (ROOT / "hooks/skills/swb-lead/SKILL.md").read_text()
    script = re.sub(r"(?m)^   ", "", re.search(r"```sh\n(.*?)```", skill, re.DOTALL)[1])
    done = subprocess.run(["sh", "-ec", script], env=solo.env, capture_output=True, text=True)
    assert done.returncode == 0, json.loads(done.stdout)
    assert "You are assigned" in session.context("UserPromptSubmit", prompt="go on")
    assert solo.call("task_take", me=session.id)["task"]["key"] == "port"
