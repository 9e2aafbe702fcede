"""`swb run` between two real daemons."""

import json
import os
import signal
import subprocess

import pytest

from swb.harnesses.shared import approved
from swb.machine.scratch import wait_until
from swb.protocol.errors import InvalidArgument, NotFound
from tests.features.runs.conftest import allow, finish, wait_ended
from tests.helpers import bodies, files_holding
from tests.repos.repositories import git


def test_it_runs_in_a_warm_copy_of_the_tree_as_it_stands(project):
    project.write({"a.txt": "edited\n", "new.txt": "new\n", "build/mine": "", ".env": "KEY=1"})
    (project.root / "src/b.txt").unlink()
    before = git(project.root, "status", "--porcelain")
    script = "cat a.txt new.txt; ls -A; mkdir build; echo kept > build/o; echo x | tee a.txt > junk"
    code, output, errors = project.run(script)
    assert (code, output.decode().split()) == (
        0,
        ["edited", "new", ".git", ".gitignore", "a.txt", "new.txt"],
    )
    assert b".env" in errors
    assert git(project.root, "status", "--porcelain") == before
    (project.root / ".env").unlink()
    assert project.output("cat a.txt build/o; test ! -e junk") == "edited\nkept\n"


def test_a_hand_edit_in_the_copy_is_undone(project):
    copy = project.output("pwd").strip()
    subprocess.run(["sh", "-c", "echo mine > a.txt; rm src/b.txt"], cwd=copy, check=True)
    assert project.output("cat a.txt src/b.txt") == "one\ntwo\n"


def test_bytes_arguments_and_the_exit_code_pass_through(project):
    data = os.urandom(9_000_000)  # More than either host keeps at once.
    assert project.run("cat; printf '\\377' >&2; exit 7", stdin=data) == (7, data, b"\xff")
    words = [b"", b"a b", b"$HOME", b"\xff", b"--help", b"--on"]
    assert project.run(["printf", "%s|", *words]) == (0, b"|".join([*words, b""]), b"")
    assert project.run("kill -9 $$")[0] == 137
    code, _, errors = project.run(["no-such-program"])
    assert code == 127 and b"Can't run no-such-program on server" in errors
    assert project.run(["./a.txt"])[0] == 126


def test_output_and_errors_that_go_to_one_place_keep_their_order(project):
    script = "for n in $(seq 200); do echo o$n; echo e$n >&2; done"
    _, output, _ = project.run(script, stderr=subprocess.STDOUT)
    assert output.decode().split() == [f"{kind}{n}" for n in range(1, 201) for kind in "oe"]


def test_the_folder_is_the_callers_and_the_environment_is_not(project, pair):
    (project.root / "build/empty").mkdir(parents=True)
    assert project.output("cat b.txt", cwd="src") == "two\n"
    assert project.output("pwd", cwd="build/empty").endswith(f"/{project.root.name}/build/empty\n")
    script = 'echo "$HOME ${MINE-unset} ${SERVICE_TOKEN-unset} $(umask)"'
    assert project.output(script, env={"MINE": "1"}) == f"{pair[1].home} unset unset 0022\n"


def test_two_runs_at_once_have_a_copy_each(project):
    first, _ = project.hold(first="echo first > a.txt", then="cat a.txt")
    assert project.output("cat a.txt; echo second > a.txt") == "one\n"
    assert finish(first, b"\n") == (0, b"first\n", b"")


def test_ctrl_c_reaches_the_command_past_input_that_it_does_not_read(project):
    with open("/dev/zero", "rb") as endless:  # noqa: PTH123
        script = "trap 'echo cleaned; exit 3' INT; sleep 0.5; echo up; sleep 99 & wait"
        client = project.start(script, stdin=endless, bufsize=0)
    assert client.stdout.readline() == b"up\n"
    client.send_signal(signal.SIGINT)
    assert finish(client, None) == (3, b"cleaned\n", b"")


def test_the_command_and_its_children_end_when_the_caller_goes(project):
    client, pid = project.hold(first="sleep 99 & echo $!")
    client.kill()
    wait_ended(pid)
    finish(client)
    client = project.start("echo $$; exec yes", bufsize=0)
    pid = int(client.stdout.readline())
    client.stdout.close()
    assert client.wait(60) == 141
    wait_ended(pid)


def test_a_daemon_that_holds_the_pipes_does_not_hold_the_run(project):
    daemon = "import os, time; os.setsid(); print(os.getpid(), flush=True); open('up', 'w')"
    daemon += "; time.sleep(99)"
    pid = int(project.output(f'python -c "{daemon}" & until [ -e up ]; do sleep 0.02; done'))
    os.kill(pid, signal.SIGKILL)


def test_it_needs_the_power_and_each_use_is_audited_without_the_command(project, pair):
    laptop, server = pair
    client, pid = project.hold(first=": marker-of-this-command")
    server.call("disallow", host="laptop")
    try:
        wait_ended(pid)
        code, _, errors = finish(client)
        assert code == 125 and b"took back" in errors
        code, _, errors = project.run(f"touch {project.root}/ran")
        assert code == 125 and b"server runs `swb allow laptop --only run`" in errors
        assert not (project.root / "ran").exists()
    finally:
        allow(server, laptop)
    audit = server.state_dir / "audit.jsonl"
    wait_until(lambda: "power.used" in audit.read_text())
    lines = map(json.loads, audit.read_text().splitlines())
    used = next(line["details"] for line in lines if line["kind"] == "power.used")
    assert used["by"].startswith("operator:laptop") and used["action"] == "run.command"
    assert files_holding(server.state_dir, "marker-of-this-command") == []


def test_a_command_that_was_sent_here_is_no_person(project):
    code, _, errors = project.run(["swb", "allow", "laptop"])
    assert code == 3 and b"Only a person" in errors


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--on", "server"], "Name one host and a command"),
        (["--at", "server", "true"], "--at is no option"),
        (["--on=sever", "true"], "Closest match: 'server'"),
        (["--on", "laptop", "true"], "is this host"),
        (["--on", "server", "true"], "no git working tree"),
    ],
)
def test_swbs_own_failures_are_125(pair, args, said):
    done = pair[0].swb("run", *args)
    assert (done.returncode, done.stdout) == (125, "") and said in done.stderr


def test_get_brings_files_back_even_if_the_command_failed(project):
    script = """mkdir -p out/deep; printf '\\0' > out/deep/x; echo > out/tool; chmod +x out/tool
        ln -s /etc/hostname out/link; echo changed > b.txt; echo no > other; exit 2"""
    code, _, errors = project.run("--get", "out", "--get=*.txt", script, cwd="src")
    src = project.root / "src"
    assert code == 2 and b"not out/link" in errors
    assert (src / "out/deep/x").read_bytes() == b"\0" and os.access(src / "out/tool", os.X_OK)
    assert (src / "b.txt").read_text() == "changed\n"
    assert not (src / "other").exists() and not (src / "out/link").is_symlink()
    assert b"matched nothing" in project.run("--get", "*.whl", "true")[2]


def test_get_keeps_an_edit_made_during_the_run(project):
    client, _ = project.hold("--get", "**/*.txt", then="echo theirs > a.txt")
    project.write({"a.txt": "mine\n", "src/b.txt": "mine too\n"})
    code, _, errors = finish(client, b"\n")
    assert code == 125 and b"a.txt.from-server" in errors
    assert (project.root / "a.txt").read_text() == "mine\n"
    assert (project.root / "a.txt.from-server").read_text() == "theirs\n"
    assert [path.read_text() for path in project.root.glob("src/*")] == ["mine too\n"]


def test_the_tool_is_not_approved_and_gives_both_ends_of_a_long_output(project, pair):
    assert "run" not in (*approved.TOOLS, *approved.VERBS)
    me = pair[0].register("builder", cwd=str(project.root))
    ran = pair[0].call(
        "run", me=me, on="server", command="seq 99999; echo z > z; exit 4", get=["z"]
    )
    assert (ran["exit_code"], ran["files"]) == (4, ["z"])
    assert ran["output"].startswith("1\n2\n") and ran["output"].endswith("\n99999\n")
    assert "bytes left out" in ran["output"] and len(ran["output"]) < 17_000
    with pytest.raises(InvalidArgument, match="inside this folder"):
        pair[0].call("run", me=me, on="server", command="true", get=["../x"])


def test_a_long_run_of_the_tool_goes_on_and_tells_its_session(project, pair, tmp_path):
    laptop = pair[0]
    me, other = (laptop.register(name, cwd=str(project.root)) for name in ("slow", "other"))

    def start(name):
        script = f"echo $$ > {tmp_path}/{name}; while [ -e {tmp_path}/{name} ]; do sleep 0.02; done"
        ran = laptop.call("run", me=me, on="server", command=f"{script}; echo done", wait_seconds=0)
        path = tmp_path / name
        return ran["run_id"], int(wait_until(lambda: path.exists() and path.read_text()))

    run_id, _ = start("finishes")
    with pytest.raises(NotFound):
        laptop.call("run", me=other, run_id=run_id)
    (tmp_path / "finishes").unlink()
    wait_until(lambda: any(run_id in body for body in bodies(laptop, me)))
    assert laptop.call("run", me=me, run_id=run_id) == {"output": "done\n", "exit_code": 0}
    run_id, _ = start("is-stopped")
    assert laptop.call("run", me=me, run_id=run_id, stop=True)["exit_code"] == 143
    _, pid = start("outlives-its-session")
    laptop.call("end", me=me)
    wait_ended(pid)
