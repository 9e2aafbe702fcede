"""How to point each real harness at the mock model API, and how to drive it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.mock_models import Call, Reply


def _claude(account, url):
    trusted = {str(account.project): {"hasTrustDialogAccepted": True}}
    path = f"{account.env.get('CLAUDE_CONFIG_DIR', account.home)}/.claude.json"
    account.write(path, json.dumps({"hasCompletedOnboarding": True, "projects": trusted}))
    account.write(".claude/settings.json", "{}\n")
    account.env |= {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "dummy",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }


def _codex(account, url):
    account.write(
        ".codex/config.toml",
        f"""model = "gpt-5.5"
model_provider = "mock"
check_for_update_on_startup = false

[model_providers.mock]
name = "mock"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "MOCK_KEY"

[notice.model_migrations]
"gpt-5.5" = "gpt-6-sol"

[projects."{account.project}"]
trust_level = "trusted"
""",
    )
    account.env["MOCK_KEY"] = "dummy"


def _opencode(account, url):
    options = {"baseURL": f"{url}/v1", "apiKey": "dummy"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"m": {}}}
    config = {"model": "mock/m", "autoupdate": False, "provider": {"mock": provider}}
    account.write(".config/opencode/opencode.json", json.dumps(config))
    account.env |= {"OPENCODE_DISABLE_MODELS_FETCH": "1", "npm_config_offline": "true"}


def _pi(account, url):
    provider = {"baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": "dummy"}
    providers = {"providers": {"mock": {**provider, "models": [{"id": "m"}]}}}
    account.write(".pi/agent/models.json", json.dumps(providers))
    account.write(".pi/agent/settings.json", '{"defaultProvider": "mock", "defaultModel": "m"}')
    account.env["PI_OFFLINE"] = "1"


def _gemini(account, url):
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "model": {"name": "gemini-2.5-pro"},
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False},
    }
    account.write(".gemini/settings.json", json.dumps(settings))
    account.env |= {
        "GEMINI_API_KEY": "dummy",
        "GOOGLE_GEMINI_BASE_URL": url,
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
    }


def _kimi(account, url):
    account.write(
        ".kimi-code/config.toml",
        f"""default_model = "m"

[providers.mock]
type = "openai"
base_url = "{url}/v1"
api_key = "dummy"

[models.m]
provider = "mock"
model = "m"
max_context_size = 200000
""",
    )
    account.env["KIMI_CODE_TRUST_WORKSPACE"] = "1"


def _copilot(account, url):
    account.write(".copilot/config.json", json.dumps({"trustedFolders": [str(account.project)]}))
    account.env |= {
        "COPILOT_OFFLINE": "true",
        "COPILOT_PROVIDER_BASE_URL": f"{url}/v1",
        "COPILOT_PROVIDER_API_KEY": "dummy",
        "COPILOT_MODEL": "m",
        # It unpacks itself there, which would take seconds in each new home.
        "XDG_CACHE_HOME": str(Path(__file__).with_name("node_modules") / ".cache"),
    }


@dataclass
class Program:
    configure: Callable
    interactive: list[str]  # With leave to run shell commands.
    headless: list[str]  # The prompt goes last.
    ready: str  # What the screen shows once the program takes input.
    shell_tool: str
    shell_argument: str = "command"

    tool_prefix: str = "mcp__swb__"
    shell_needs_description: bool = False

    def shell(self, command):
        described = {"description": "a command"} if self.shell_needs_description else {}
        return Call(self.shell_tool, {self.shell_argument: command} | described)

    def tool(self, name, /, **arguments):
        if not self.tool_prefix:
            return Call(name, arguments, namespace="mcp__swb")
        return Call(self.tool_prefix + name, arguments)

    def replying(self, body):
        """A model that answers the last message it was shown."""

        def respond(request):
            msg_id = request.text.rpartition("[mail ")[2][:26]
            return Reply(calls=[self.tool("reply", msg_id=msg_id, body=body)])

        return respond


PROGRAMS = {
    "claude": Program(
        _claude,
        ["claude", "--permission-mode", "default", "--allowedTools", "Bash,Write"],
        ["claude", "--permission-mode", "acceptEdits", "-p"],
        "for shortcuts",
        "Bash",
    ),
    "codex": Program(
        _codex,
        ["codex"],
        ["codex", "exec", "--sandbox=workspace-write", "--dangerously-bypass-hook-trust"],
        "for shortcuts",
        "exec_command",
        "cmd",
        tool_prefix="",
    ),
    "opencode": Program(
        _opencode,
        ["opencode", "--agent", "plan"],
        ["opencode", "run"],
        "Ask anything",
        "bash",
        tool_prefix="swb_",
    ),
    "pi": Program(_pi, ["pi"], ["pi", "-p"], "/project", "bash"),
    "gemini": Program(
        _gemini,
        ["gemini", "--allowed-tools", "run_shell_command,write_file"],
        ["gemini", "--approval-mode", "auto_edit", "-p"],
        "Type your message",
        "run_shell_command",
        tool_prefix="mcp_swb_",
    ),
    "kimi": Program(_kimi, ["kimi", "--yolo"], ["kimi", "-p"], "context:", "Bash"),
    "copilot": Program(
        _copilot,
        ["copilot", "--experimental", "--allow-tool=shell", "--allow-tool=write"],
        ["copilot", "--allow-tool=write", "-p"],
        "? help",
        "bash",
        tool_prefix="swb-",
        shell_needs_description=True,
    ),
}


def is_aside(request):
    """Harnesses ask for titles and the like without offering their tools."""
    return len(request.tools) <= 1
