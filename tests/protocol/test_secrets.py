import json
from pathlib import Path
from urllib.parse import quote

import pytest

from swb.protocol.secrets import find, mask
from tests.protocol import keys
from tests.protocol.keys import some

EACH = keys.one_of_each()


@pytest.mark.parametrize("kind", EACH)
def test_each_kind_is_found_placed_and_masked(kind):
    before, secret, after = EACH[kind]
    text = f"première 🔑\n日本 {before}{secret}{after} and more"
    [found] = find(text)
    assert (found.kind, found.value) == (kind, secret)
    assert found.place == f"line 2, column {4 + len(before)}"
    assert secret not in repr(found)
    assert mask(text) == text.replace(secret, f"[masked: {kind}]")


@pytest.mark.parametrize(
    "around",
    [
        *("{}", "KEY={}\r\n", '"{}",', "(`{}`).", "TOKEN_{}", "x\r{}", "鍵は{}です"),
        *("a\\n{}", "?a%3D{}&b", "\x1b[01;31m{}\x1b[0m", "https://{}@github.com/a/b"),
    ],
)
def test_a_key_is_found_in_whatever_holds_it(around):
    key = keys.github()
    assert [each.value for each in find(around.format(key))] == [key]


def test_a_key_that_storing_would_put_together_is_found():
    as_utf16 = keys.aws().encode("utf-16-le").decode()
    assert mask(as_utf16) == "[masked: AWS access key]"


@pytest.mark.parametrize(
    "written",
    [
        json.dumps,
        lambda key: key.replace("\n", "\r\n"),
        lambda key: key.replace("\n", " "),
        lambda key: key.replace("\n", '\\n" +\n    "'),
        lambda key: key.replace("\n", "\ndeploy/id_rsa:12:"),
        lambda key: key.rpartition("\n")[0].rpartition("\n")[0],  # Cut off.
    ],
)
@pytest.mark.parametrize("headers", [[], ["Proc-Type: 4,ENCRYPTED", "Comment: me@example.com", ""]])
def test_every_line_of_a_private_key_is_masked(written, headers):
    key = keys.private_key(headers=headers)
    masked = mask(f"before {written(key)} after")
    assert masked.startswith("before ") and masked.endswith(" after")
    assert not any(line in masked for line in key.splitlines()[-7:] if line)


def test_masked_json_is_still_json():
    value = {"key": keys.private_key(""), "url": f"redis://:{some(9)}@cache", "n": keys.aws()}
    assert json.loads(mask(json.dumps(value))) == {
        "key": "[masked: private key]",
        "url": "redis://:[masked: URL password]@cache",
        "n": "[masked: AWS access key]",
    }


@pytest.mark.parametrize("password", ["hunter2", "p@ss*w0rd", quote("a/b c#d", safe=""), "a:b$c9"])
def test_a_urls_password_is_masked_whole(password):
    assert mask(f"amqp://me:{password}@mq:5672/") == "amqp://me:[masked: URL password]@mq:5672/"


@pytest.mark.parametrize("before", ["jdbc:mysql://db/a?user=me&", "jdbc:sqlserver://db:1433;"])
@pytest.mark.parametrize("name", ["password", "Password"])
def test_a_password_among_a_urls_parameters_is_masked(before, name):
    masked = mask(f"{before}{name}=hunter22&ssl=true")
    assert masked == f"{before}{name}=[masked: URL password]&ssl=true"


def test_a_key_that_is_also_a_urls_password_counts_once():
    assert len(find(f"https://x-access-token:{keys.github()}@github.com/a/b")) == 1


@pytest.mark.parametrize(
    "text",
    [
        "AKIA" + "IOSFODNN7EXAMPLE",
        "aws_secret_access_key=" + "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY",
        "ghp_" + "x" * 36,
        "gho_" + "16C7e42F292c6912E7710c838347Ae178B4a",
        "sk-proj-" + "put-the-key-from-the-dashboard-in-this-place",
        "sk-ant-api03-...",
        "postgresql://scott:" + "tiger@localhost/test",
        "-----BEGIN PRIVATE KEY-----\n...\n-----END PRIVATE KEY-----",
        keys.private_key().replace("RSA PRIVATE", "PUBLIC"),
        *(
            f"postgres://user:{password}@localhost/db"
            for password in (
                *("password", "user", "${DB_PASSWORD}", "$PGPASSWORD", "$(cat pw)", "{{ pw }}"),
                *("<password>", "****", "%s", "%(pw)s", "DB_PASSWORD", "mysecretpassword"),
            )
        ),
        "http://evil:thing@example.com/ https://a:b1c2d3@www.example.org:8080",
        f"https://files.s3.amazonaws.com/a?X-Amz-Credential={keys.aws()}%2F20260101",
        "jdbc:mysql://db/a?password=${PW}&b=1 jdbc:mysql://db/a?password=secret",
        "ssh://git@github.com:22/a/b http://localhost:8080/@me http://localhost:80?to=a@b.c",
        '{"url":"http://localhost:8080","mail":"a@b.c"} http://localhost:8080,me@example.com',
        f"commit {some(40, keys.HEX)}, sha512-{some(86)}==, 01JGFJJZ00Y8M4Z0V3T6W9XQ2B",
        f"the task-proj-{some(50)}, {some(30)}{keys.aws()}, {keys.aws()}X",
    ],
    ids=lambda text: text[:3] + text[16:30],
)
def test_examples_placeholders_and_lookalikes_are_no_secrets(text):
    assert find(text) == []


@pytest.mark.parametrize(
    "piece",
    [
        *("a", "sk-", "sk-proj-", "AKIA", "eyJ", "-eyJ.eyJ", "://", "://a:", "://a:b@", "xoxb-1"),
        *("-----BEGIN PRIVATE KEY-----", "secret_access_key=", "tskey-auth-", "\0a", "ghp_"),
        *("://password=", "://a?password="),
    ],
)
def test_repeats_of_a_prefix_take_no_quadratic_time(piece):
    # If they did, this would take hours.
    text = piece * (100_000 // len(piece))
    assert find(mask(f"{text} .eyJ @ {keys.aws()}")) == []


def test_swbs_own_files_hold_none():
    root = Path(__file__).parents[2]
    files = [*root.glob("*.md"), *root.glob("docs/*.md"), *root.glob("swb/**/*.py")]
    assert {str(file): found for file in files if (found := find(file.read_text()))} == {}
