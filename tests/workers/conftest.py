import os
import subprocess

import pytest

from swb.machine.scratch import SWB, wait_until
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


@pytest.fixture
def start_worker(tmp_path):
    """Runs `swb worker` against a host, in `tmp_path`, and waits until it is on the roster."""
    processes = []

    def start(host, name, *flags, **env):
        log = tmp_path / f"{name}-{len(processes)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*SWB, "worker", "--name", name, *flags],
                env=host.env | env,
                cwd=tmp_path,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        process.log = log
        processes.append(process)
        wait_until(lambda: "takes work" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process

    yield start
    for process in processes:
        process.terminate()
    for process in processes:
        process.wait(60)
        assert "Traceback" not in process.log.read_text(), process.log.read_text()
