"""What a worker's children are given, and what becomes of a secret that they print."""

import json
import shutil

import pytest

from swb.machine.scratch import wait_until
from swb.workers.backend import Job, JobFailed
from swb.workers.command import CommandBackend
from swb.workers.folder import WorkerFolder
from swb.workers.keys import Redactor
from swb.workers.profile import backend_for, load
from tests.helpers import files_holding, wait_to_agree
from tests.mock_models import Call, Reply
from tests.protocol import keys
from tests.protocol.keys import some
from tests.workers.conftest import provider_environment
from tests.workers.helpers import ask, peer, post, reaches


def shell_secrets(marker):
    names = ("PGPASSWORD", "SECRET_KEY_BASE", "GITHUB_PAT", "STRIPE_KEY", "SWB_MODEL_KEY")
    values = {name: f"{marker}-{number}" for number, name in enumerate(names)}
    return values | {"DATABASE_URL": f"postgres://app:{marker}@db/app"}


def assert_nowhere(hosts, *markers):
    wait_to_agree(*hosts)
    for host in hosts:
        assert [files_holding(host.state_dir, each) for each in markers] == [[]] * len(markers)


def variables_in(text):
    return dict(line.partition("=")[::2] for line in text.splitlines())


def test_a_command_gets_the_basics_and_what_is_named(trio, start_worker, tmp_path):
    alpha, marker = trio[0], some(16)
    (tmp_path / "own.env").write_text("FROM_FILE=1")
    (alpha.state_dir / "workers.env").write_text("SHARED=1\nAPP_SHARED=1")
    shell = shell_secrets(marker) | {"APP_MODE": "test", "EDITOR": "vi", "https_proxy": "p:1"}
    flags = ["--exec", "env", "--env", "APP_*,UNSET", "--env-file", "own.env"]
    worker = start_worker(alpha, "plain", *flags, **shell)
    got = variables_in(reaches(alpha, post(alpha, "go", assigned_to="plain"))["result"])
    assert {name for name in got if not name.startswith("SWB_")} - {"SHLVL", "_"} == {
        *("PATH", "HOME", "LANG", "PWD", "https_proxy", "APP_MODE", "APP_SHARED", "FROM_FILE")
    }
    assert "UNSET is not set" in worker.log.read_text()
    assert_nowhere(trio, marker)


def test_a_service_gets_both_its_file_and_what_is_named(trio):
    alpha, marker = trio[0], some(16)
    (alpha.home / "own.env").write_text("FROM_FILE=1")
    flags = ["--exec", "env", "--env", "APP_MODE", "--env-file", "own.env"]
    said = alpha.swb("worker", "--service", "both", *flags, APP_MODE="1", **shell_secrets(marker))
    try:
        assert "Copied from this shell: APP_MODE\n" in said.stdout, said
        wait_until(lambda: peer(alpha, "both"))
        got = variables_in(reaches(alpha, post(alpha, "go", assigned_to="both"))["result"])
        assert got["FROM_FILE"] == got["APP_MODE"] == "1"
        assert_nowhere(trio, marker)
    finally:
        alpha.swb("worker", "--remove-service", "both")


@pytest.mark.long
def test_a_service_that_would_lack_a_key_of_this_shell_is_not_installed(trio):
    pytest.importorskip("pydantic_ai", reason="needs the models extra")
    (trio[0].home / "empty.env").touch()
    flags = ["--service", "keyless", "--model", "openai:m", "--env-file", "empty.env"]
    said = trio[0].swb("worker", *flags, OPENAI_API_KEY="dummy")
    trio[0].swb("worker", "--remove-service", "keyless")
    assert said.returncode == 3 and "OPENAI_API_KEY" in said.stderr


def test_the_keys_that_the_release_copied_for_a_service_are_not_passed_on(trio, start_worker):
    alpha, folder = trio[0], WorkerFolder(trio[0].state_dir, "released")
    folder.path.mkdir(parents=True)
    folder.keys.write_text("STRIPE_API_KEY='1'\nAPP_API_KEY='1'")
    folder.profile.write_text(json.dumps({"exec": "env", "env_file": str(folder.keys)}))
    start_worker(alpha, "renamed", f"--saved={folder.profile}", "--env", "APP_*")
    got = variables_in(reaches(alpha, post(alpha, "go", assigned_to="renamed"))["result"])
    assert "APP_API_KEY" in got and "STRIPE_API_KEY" not in got


def test_a_log_file_keeps_no_text_that_may_be_redacted(trio, start_worker):
    alpha, marker = trio[0], some(16)
    worker = start_worker(alpha, "quiet", "--exec", "cat >&2; false")
    task_id = post(alpha, marker, assigned_to="quiet")
    assert marker in reaches(alpha, task_id, "failed")["reason"]
    wait_until(lambda: "Notice" in worker.log.read_text())
    assert f"{task_id} failed" in worker.log.read_text() and marker not in worker.log.read_text()


def test_what_a_command_prints_is_masked_and_says_so(trio, start_worker, tmp_path):
    alpha, marker, key, pem = trio[0], some(16), keys.github(), keys.private_key()
    (tmp_path / "found").write_text(f"{key}\n{pem}\n")
    # The end of its errors, which is all that is kept, starts inside the private key.
    command = (
        'env; cat found; read -r what; [ "$what" != fail ] || { cat found; seq 470; false; } >&2'
    )
    start_worker(alpha, "loud", "--exec", command, "--env", "*", **shell_secrets(marker))

    done = reaches(alpha, post(alpha, "go", assigned_to="loud"))
    assert done["result"].endswith("[masked: GitHub token]\n[masked: private key]")
    assert variables_in(done["result"])["PGPASSWORD"] == "[PGPASSWORD]"
    assert "masked" in done["notes"][0]["text"]
    reply = ask(alpha, "loud", "go")
    assert reply.startswith("[swb masked") and "[masked: GitHub token]" in reply
    failed = reaches(alpha, post(alpha, "fail", assigned_to="loud"), "failed")
    assert "exited with 1" in failed["reason"] and "[masked: private key]" in failed["result"]
    assert_nowhere(trio, marker, key[4:], *(line[-20:] for line in pem.splitlines()[1:-1]))


def test_a_result_that_an_older_worker_left_on_disk_is_masked(trio, start_worker):
    alpha, key = trio[0], keys.aws()
    alpha.call("register", harness="worker", session_id="heir", name="heir", pid=0)
    task_id = post(alpha, "Left over", assigned_to="heir")
    attempt = alpha.call("task_take", me="heir", task_id=task_id)["task"]["attempt"]
    folder = WorkerFolder(alpha.state_dir, "heir")
    folder.path.mkdir(parents=True)
    unsent = {"task_id": task_id, "attempt": attempt, "status": "completed", "result": key}
    (folder.path / "unsent-1").write_text(json.dumps(unsent))
    start_worker(alpha, "heir", "--exec", "cat")
    assert reaches(alpha, task_id)["result"] == "[masked: AWS access key]"


def test_a_models_answer_is_masked_in_its_stored_conversation_too(trio, start_worker, models):
    pytest.importorskip("pydantic_ai", reason="needs the models extra")
    alpha, key = trio[0], keys.github()
    models.script(Reply(f"It is {key}."), Reply("As I said."))
    start_worker(alpha, "model", "--model", "ollama:qwen3:8b", **provider_environment(models))
    assert ask(alpha, "model", "Which?").endswith("It is [masked: GitHub token].")
    assert ask(alpha, "model", "Again?") == "As I said."
    assert "It is [masked: GitHub token]." in models.requests[-1].text
    assert_nowhere(trio, key[4:])


@pytest.mark.parametrize(
    ("name", "value", "printed", "shown"),
    [
        ("PGPASSWORD", "hunter22", "hunter22", "[PGPASSWORD]"),
        ("PGPASSWORD", "postgres", "postgres is up", "postgres is up"),
        ("AWS_BEARER_TOKEN_BEDROCK", "a-long-value", "a-long-value", "[AWS_BEARER_TOKEN_BEDROCK]"),
        ("DB_URL", "mysql://me:hunter22@db", "-phunter22", "-p[password of DB_URL]"),
        ("TLS_KEY_FILE", "/etc/ssl/site.key", "/etc/ssl/site.key", "/etc/ssl/site.key"),
        ("MAX_OUTPUT_TOKENS", "123456789012", "123456789012", "123456789012"),
    ],
)
def test_a_variables_value_is_masked_by_its_name(monkeypatch, name, value, printed, shown):
    monkeypatch.setenv(name, value)
    assert Redactor()(printed) == shown


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ('test -n "$DEPLOY_TARGET"', "`--env DEPLOY_TARGET`"),
        ("echo \"KeyError: 'DEPLOY_TARGET'\" >&2; false", "`--env DEPLOY_TARGET`"),
        ("echo 'NEVER_SET is not set' >&2; false", "`--env NEVER_SET`"),
        ("echo 'fe_sendauth: no password supplied' >&2; false", "`--env NAME`"),
        ("echo 'E_DISK_FULL in $HOME' >&2; false", None),
    ],
)
async def test_a_failure_for_want_of_a_variable_names_the_remedy(
    monkeypatch, tmp_path, command, remedy
):
    monkeypatch.setenv("DEPLOY_TARGET", "staging")
    with pytest.raises(JobFailed) as failure:
        await CommandBackend(command, tmp_path).run(Job(""))
    assert remedy in str(failure.value) if remedy else "--env" not in str(failure.value)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bwrap on PATH")
async def test_a_sandbox_gets_what_is_named_and_no_more(models, monkeypatch, tmp_path):
    pytest.importorskip("pydantic_ai", reason="needs the models extra")
    monkeypatch.setenv("APP_MODE", "test")
    settings = {"model": "openai-chat:m", "tools": "shell", "env": "APP_MODE", "dir": str(tmp_path)}
    backend = await backend_for(load(settings))
    models.script(Reply(calls=[Call("shell", {"command": "env"})]), Reply("done"))
    async with backend.opened():
        await backend.run(Job("work"))
    got = variables_in(models.requests[-1].messages[-1]["content"])
    assert got["APP_MODE"] == "test" and "OPENAI_API_KEY" not in got
