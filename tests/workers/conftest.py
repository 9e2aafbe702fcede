import os

import pytest

from tests.mock_models import MockModels

PROVIDERS = ("ANTHROPIC_", "OPENAI_", "GOOGLE_", "GEMINI_", "OLLAMA_", "CLAUDE")


def provider_environment(models):
    """Variables that send every provider's client to the mock, each with a key of its own."""
    return {
        "ANTHROPIC_BASE_URL": models.url,
        "ANTHROPIC_API_KEY": "key-for-anthropic",
        "OPENAI_BASE_URL": f"{models.url}/v1",
        "OPENAI_API_KEY": "key-for-openai",
        "GOOGLE_GEMINI_BASE_URL": models.url,
        "GEMINI_API_KEY": "key-for-google",
        "OLLAMA_BASE_URL": f"{models.url}/v1",
        "OLLAMA_API_KEY": "key-for-ollama",
        "NO_PROXY": "127.0.0.1",
    }


@pytest.fixture(autouse=True)
def no_real_keys(monkeypatch):
    for name in [name for name in os.environ if name.startswith(PROVIDERS)]:
        monkeypatch.delenv(name)


@pytest.fixture
def models(monkeypatch, no_real_keys):
    with MockModels() as models:
        for name, value in provider_environment(models).items():
            monkeypatch.setenv(name, value)
        yield models
