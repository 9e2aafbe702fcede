"""Which of its owner's variables each harness gets. test_harnesses.py runs the real ones so."""

import pytest

from swb import harnesses
from swb.workers import environment
from swb.workers.profile import load, service_variables

UNRELATED = ["PGPASSWORD", "STRIPE_API_KEY", "SSH_AUTH_SOCK", "CLAUDE_CODE_MESSAGING_TOKEN"]
LOGINS = ["AWS_SECRET_ACCESS_KEY", "GOOGLE_APPLICATION_CREDENTIALS", "AZURE_CLIENT_SECRET"]
LOGINS += ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "CORP_KEY", "CORP_TEAM"]
LOGINS += ["COPILOT_GITHUB_TOKEN", "CURSOR_API_KEY"]
UNRELATED += ["GH_TOKEN", "GITHUB_TOKEN", "COPILOT_AGENT_SESSION_ID", "CURSOR_CONVERSATION_ID"]
AWS, GOOGLE, AZURE, ANTHROPIC, OPENAI, GEMINI, CORP, TEAM, COPILOT, CURSOR = LOGINS
CODEX_PROVIDER = """
[model_providers.corp]
env_key = "CORP_KEY"
env_http_headers = { "X-Team" = "CORP_TEAM" }
[shell_environment_policy]
exclude = ["PGPASSWORD"]
"""


@pytest.mark.parametrize(
    ("name", "chosen", "expected"),
    [
        ("claude", {}, {ANTHROPIC}),
        ("claude", {"CLAUDE_CODE_USE_BEDROCK": "0"}, {ANTHROPIC}),
        ("claude", {"CLAUDE_CODE_USE_BEDROCK": "1"}, {ANTHROPIC, AWS}),
        ("claude", {"CLAUDE_CODE_USE_FOUNDRY": "1"}, {ANTHROPIC, AZURE}),
        (
            "claude",
            {"settings.json": '{"env":{"CLAUDE_CODE_USE_VERTEX":"1"}}'},
            {ANTHROPIC, GOOGLE},
        ),
        ("codex", {"config.toml": CODEX_PROVIDER}, {OPENAI, CORP, TEAM}),
        ("codex", {"argument": "model_providers.corp.env_key=CORP_KEY"}, {OPENAI, CORP}),
        ("copilot", {}, {COPILOT}),
        ("cursor", {}, {CURSOR}),
        ("gemini", {}, {GEMINI}),
        ("gemini", {"GOOGLE_GENAI_USE_VERTEXAI": "true"}, {GEMINI, GOOGLE}),
        ("kimi", {"config.toml": 'type = "openai"\napi_key_env = "CORP_KEY"'}, {OPENAI, CORP}),
        ("opencode", {"opencode.json": '"{env:CORP_KEY}"'}, {ANTHROPIC, OPENAI, GEMINI, CORP}),
        ("pi", {"models.json": '"${CORP_KEY}"'}, {ANTHROPIC, OPENAI, GEMINI, COPILOT, CORP}),
        ("pi", {"argument": "amazon-bedrock/claude"}, {ANTHROPIC, OPENAI, GEMINI, COPILOT, AWS}),
    ],
)
def test_a_harness_gets_the_login_that_it_uses(monkeypatch, tmp_path, name, chosen, expected):
    network = {"HTTPS_PROXY", "NODE_EXTRA_CA_CERTS"}
    shell = {"HOME": str(tmp_path), **dict.fromkeys([*UNRELATED, *LOGINS, *network], "1")}
    monkeypatch.setattr("os.environ", shell | {k: v for k, v in chosen.items() if k.isupper()})
    harness = harnesses.named(name)
    harness.folder(shell).mkdir(parents=True)
    for file in (file for file in chosen if "." in file):
        (harness.folder(shell) / file).write_text(chosen[file])
    got = environment.for_child(login=environment.login(harness, [chosen.get("argument", "")]))
    assert got.keys() - chosen.keys() == {"HOME", *network, *expected}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"exec": "cat", "env": "CORP_*"}, {CORP, TEAM}),
        ({"model": "anthropic:a", "fallback": ["google:b"]}, {ANTHROPIC, GEMINI}),
        ({"model": "openai-chat:a"}, {OPENAI}),
        ({"harness": "codex"}, {OPENAI}),
        ({"harness": "codex", "env": CORP, "env_file": "own.env"}, {CORP}),
        ({"a2a": "https://agent.test"}, {"SWB_A2A_TOKEN"}),
        ({"planner": True}, set()),
    ],
)
def test_a_service_copies_only_what_it_uses(monkeypatch, tmp_path, settings, expected):
    shell = dict.fromkeys([*UNRELATED, *LOGINS, "HTTPS_PROXY", "SWB_A2A_TOKEN"], "1")
    monkeypatch.setattr("os.environ", shell | {"HOME": str(tmp_path)})
    assert service_variables(load(settings)).keys() == {"HTTPS_PROXY", *expected}
