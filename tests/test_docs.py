"""The docs name only commands, options and files that exist, and the basic examples run."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from swb.cli import app
from swb.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("adr/*.md")])
SKILLS = sorted(ROOT.glob("hooks/**/SKILL.md"))
CLI = typer.main.get_command(app.build())


def commands(group=CLI, words=()):
    for name, command in group.commands.items():
        yield (*words, name), command
        if hasattr(command, "commands"):
            yield from commands(command, (*words, name))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def problem_with(line):
    command, words = CLI, shlex.split(line, comments=True)[1:]
    if words[:1] == ["--mesh"]:  # The thin client takes it out.
        words = words[2:]
    while words and words[0] in getattr(command, "commands", {}):
        command = command.commands[words.pop(0)]
    if hasattr(command, "commands") and words and words[0].isalpha() and words[0].islower():
        return f"no command {words[0]!r}"
    if command.context_settings.get("ignore_unknown_options"):
        return None
    known = {"--help", *(flag for p in command.params for flag in (*p.opts, *p.secondary_opts))}
    for word in words:
        if word in ("|", "&&", "||", ";", "&", "--"):
            break
        if re.fullmatch(r"--?[a-z][\w-]*", word) and word not in known:
            return f"no option {word}"
    return None


@pytest.mark.parametrize("page", PAGES + SKILLS, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_names_only_what_exists(page):
    text = page.read_text()
    scripts = "".join(blocks(page, "(?:sh|console|bash)")).replace("\\\n", " ")
    lines = re.findall(r"^(?:\$ )?(swb .*)", scripts, re.MULTILINE) + re.findall(
        r"`(swb [^`]*)`", text
    )
    lines = [line for line in lines if line.count("'") % 2 == 0 and line.count('"') % 2 == 0]
    assert {line: problem_with(line) for line in lines if problem_with(line)} == {}
    links = re.findall(r"\]\((?!http|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_command_has_help_and_a_valid_example_and_is_in_the_docs():
    manual = "".join(page.read_text() for page in PAGES)
    for words, command in commands():
        assert command.help and "Example: " in (command.epilog or ""), words
        example = re.search(r"swb .*", command.epilog)[0]
        assert problem_with(example.rstrip(")")) is None, words
        assert command.hidden or f"swb {' '.join(words)}" in manual, words


def test_every_page_and_setting_is_listed():
    readme, settings = (ROOT / "README.md").read_text(), (ROOT / "docs/settings.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
    names = set(Settings.__struct_fields__) - {"tables", "environ"}
    assert [name for name in names if f"SWB_{name.upper()}" not in settings] == []


def test_the_examples_of_mail_and_the_api_run(mesh):
    host = mesh.add("box")
    host.state_dir = host.home / ".local/state/swb"
    host.env["SWB_STATE_DIR"] = str(host.state_dir)
    host.start()
    mail, api = ROOT / "docs/mail.md", ROOT / "docs/api.md"
    options = {"env": host.env, "cwd": host.home, "text": True}
    script = "".join(blocks(mail, "sh") + blocks(api, "sh"))
    assert '"delivery_count":1' in subprocess.check_output(["bash", "-ec", script], **options)
    subprocess.check_output([sys.executable, "-c", *blocks(api, "python")], **options)
    inbox = host.call("inbox", me="operator")["messages"]
    assert [message["body"] for message in inbox] == ["hello", "The build is green."]
