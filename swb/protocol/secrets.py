"""Finds credentials in text by their well-known shapes, and masks them.

Nothing is guessed from how random a word looks. Time is linear in the text: a repeat in a pattern
is either bounded, or can't fail once it has its minimum.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from swb.protocol.text import without_controls

# Keys that are one word, and that start with their provider's prefix.
_KEYS = {
    "AWS access key": r"(?:AKIA|ASIA)[A-Z0-9]{16}",
    "Anthropic key": r"sk-ant-[a-z]{3,5}\d\d-[\w-]{32,}+",
    "OpenAI key": r"sk-(?:proj|svcacct|admin)-[\w-]{40,}+|sk-[^\W_]{20}T3BlbkFJ[^\W_]{20}",
    "OpenRouter key": r"sk-or-v1-[0-9a-f]{64}",
    "Google API key": r"AIza[\w-]{35}",
    "Google OAuth secret": r"GOCSPX-[\w-]{28}|ya29\.[\w.-]{60,}+",
    "Groq key": r"gsk_[^\W_]{52}",
    "xAI key": r"xai-[^\W_]{80}",
    "Perplexity key": r"pplx-[^\W_]{48}",
    "Hugging Face token": r"hf_[^\W_]{34}",
    "GitHub token": r"gh[opsur]_[^\W_]{36,}+|github_pat_\w{82}",
    "GitLab token": r"gl(?:pat|dt|rt|ptt|oas|agent)-[\w-]{20,}+(?:\.[0-9a-z]{2,9}){0,2}",
    "npm token": r"npm_[^\W_]{36}",
    "PyPI token": r"pypi-AgE[\w-]{60,}+",
    "RubyGems key": r"rubygems_[0-9a-f]{48}",
    "Docker Hub token": r"dckr_pat_[\w-]{27}",
    "Slack token": r"(?:xox[abeprs]|xapp)-\d[A-Za-z0-9-]{24,}+",
    "Stripe key": r"[sr]k_(?:live|test)_[^\W_]{24,}+",
    "SendGrid key": r"SG\.[\w-]{22}\.[\w-]{43}",
    "Shopify token": r"shp(?:at|ca|pa|ss)_[0-9a-fA-F]{32}",
    "DigitalOcean token": r"do[opr]_v1_[0-9a-f]{64}",
    "Databricks token": r"dapi[0-9a-f]{32}",
    "Linear key": r"lin_api_[^\W_]{40}",
    "Notion token": r"ntn_\d{11}[^\W_]{35}",
    "Tailscale key": r"tskey-[a-z]{3,7}-[^\W_]{8,24}-[^\W_]{20,}+",
    "Vault token": r"hv[sb]\.[\w-]{90,}+",
    "age key": r"AGE-SECRET-KEY-1[0-9A-Z]{58}",
    "API key": r"sk-[^\W_]{32,}+",  # Many providers of models have copied this prefix.
    "swb token": r"swbt_[a-z2-7]{48}",
    "swb invite": r"swb1[A-Za-z2-7]{80,}+",
}
# Without a group for each kind, `re` can skip ahead to a letter that starts one of them.
_ANY_KEY = re.compile(f"(?:{'|'.join(_KEYS.values())})(?![A-Za-z0-9])", re.ASCII)
_EACH_KEY = {kind: re.compile(pattern, re.ASCII) for kind, pattern in _KEYS.items()}
_SHORTEST_KEY = 20

_BASE64 = "[A-Za-z0-9+/]"
_KEY_LABEL = "[A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
# Between its lines there may be headers, or the quotes, escapes and line numbers of what holds it.
_BETWEEN = r"(?:(?!-----)[\s\S])"
_PRIVATE_KEY = (
    rf"-----BEGIN {_KEY_LABEL}{_BETWEEN}{{0,200}}?{_BASE64}{{40,}}+"
    rf"(?:{_BETWEEN}{{1,80}}?{_BASE64}{{40,}}+)*+(?:{_BETWEEN}{{0,200}}+-----END {_KEY_LABEL})?"
)
# Those that aren't one word: text that must be present, and a pattern whose group is the secret.
_OTHERS = [
    (kind, needed, re.compile(pattern, re.ASCII))
    for kind, needed, pattern in [
        ("private key", "PRIVATE KEY", f"({_PRIVATE_KEY})"),
        ("URL password", "://", r"://(?P<user>[^\s/:?#\"]{0,128}+):([^\s/?#\"\\]{1,256})@[\w\[]"),
        (
            "URL password",
            "assword=",
            r"://(?:(?!://)[^\s\"']){1,256}?[?&;][Pp]assword=([^\s&;#\"'\\]{1,256})",
        ),
        ("JSON Web Token", ".eyJ", r"((?<![\w-])eyJ[\w-]{10,}+\.eyJ[\w-]{10,}+\.[\w-]{40,}+)"),
        (
            "Slack webhook",
            "hooks.slack",
            r"hooks\.slack\.com/services/T\w{8,12}/B\w{8,12}/(\w{24})",
        ),
        ("Azure storage key", "AccountKey=", rf"AccountKey=({_BASE64}{{86}}==)"),
        ("Amazon Bedrock key", "ABSK", rf"(ABSKQmVkcm9ja0FQSUtleS{_BASE64}{{60,}}+=*+)"),
    ]
]
# It has no prefix, so only its name gives it away. This is matched in lower case.
_AWS_SECRET = re.compile(r"secret_?access_?key[\\\"' \t:=>]{1,12}([a-z0-9+/]{40})(?![a-z0-9+/])")

# A key may follow an escape that ends in a letter or digit: \n, %3D, or a terminal's colour code.
_ESCAPE = re.compile(r"(?:\\[nrt]|%[0-9A-Fa-f]{2}|\[[0-9;]*[mK])\Z")
_PLACEHOLDER = re.compile(
    r"EXAMPLE|[Ee]xample|PLACEHOLDER|placeholder|REDACTED|redacted|DUMMY|dummy|YOUR[-_]|your[-_]"
    r"|[xX]{6}|0{10}"
    # Parts of the examples that GitHub, Stripe, Azure's emulator and jwt.io publish.
    r"|16C7e42F292c|4eC39HqLyjWD|Eby8vdM02xNO|eyJzdWIiOiIxMjM0NTY3ODkw"
)
_PLACEHOLDER_PASSWORD = re.compile(
    r"[$%]\(?[a-z_]\w*\)?s?|.*(?:\$\(|[{}<>\[\]`…]|\.\.\.|\*\*).*|x+|.{1,3}"
    r"|\d+[,;)'|].*"  # A port, and then other text.
    r"|(?:[-_.]|my|your|the|some|db|user|admin|root|test|super|api|access|app|proxy|auth|here|and"
    r"|password|passwd|pass|pwd|secret|token|key|change|me|foo|bar|baz){1,6}\d?",
    re.IGNORECASE,
)
_EXAMPLE_HOST = re.compile(r"@(?:[\w-]{1,63}\.){0,3}example\.(?:com|net|org)(?![\w-]|\.\w)")
_VARIABLE_NAME = re.compile(r"[A-Z]+(?:_[A-Z]+)+")

# Each character as "a" if a key may have it, NUL if it is a control character, and else a space.
_CLASSES = bytes(
    ord("a") if re.match(r"[\w.-]", char, re.ASCII) else ord(" ") if without_controls(char) else 0
    for char in map(chr, range(256))
)
_LONG_WORD = b"a" * _SHORTEST_KEY


class Secret(NamedTuple):
    start: int
    end: int
    kind: str
    source: str  # The text that `start` and `end` count in.

    def __repr__(self) -> str:
        return f"Secret({self.kind!r}, {self.place})"

    @property
    def value(self) -> str:
        return self.source[self.start : self.end]

    @property
    def place(self) -> str:
        line = self.source.count("\n", 0, self.start) + 1
        column = self.start - self.source.rfind("\n", 0, self.start)
        return f"line {line}, column {column}"


def find(text: str) -> list[Secret]:
    """In order, and without overlaps."""
    # Whether there is anything to look at more closely is settled at the speed of a copy.
    classes = text.encode("latin-1", "replace").translate(_CLASSES)
    if _LONG_WORD not in classes and "://" not in text and 0 not in classes:
        return []
    found: list[Secret] = []
    for secret in sorted([*_keys(text, classes), *_others(text)]):
        if found and secret.start < found[-1].end:
            found[-1] = found[-1]._replace(end=max(secret.end, found[-1].end))
        else:
            found.append(secret)
    # Most text is stored without its control characters, and dropping them can put a key together.
    if not found and 0 in classes:
        return find(without_controls(text))
    return found


def mask(text: str) -> str:
    """Put the kind of each secret in its place. `find` finds nothing in the result."""
    while found := find(text):
        source, parts, end = found[0].source, [], 0
        for secret in found:
            parts += [source[end : secret.start], f"[masked: {secret.kind}]"]
            end = secret.end
        text = "".join([*parts, source[end:]])
    return text


def mask_within(value: Any, masked: Callable[[str], str] = mask, depth: int = 100) -> Any:
    """A copy of some decoded JSON, with each of its texts masked, down to `depth` levels."""
    if isinstance(value, str):
        return masked(value)
    if isinstance(value, list | tuple) and depth:
        return [mask_within(each, masked, depth - 1) for each in value]
    if isinstance(value, dict) and depth:
        return {masked(key): mask_within(each, masked, depth - 1) for key, each in value.items()}
    return value


def _keys(text: str, classes: bytes) -> Iterator[Secret]:
    end = 0
    while (start := classes.find(_LONG_WORD, end)) >= 0:
        if (end := classes.find(b" ", start)) < 0:
            end = len(text)
        for key in _ANY_KEY.finditer(text, start, end):
            # A presigned URL is made to be passed on. It names a key, and doesn't hold its secret.
            if text.endswith("X-Amz-Credential=", 0, key.start()):
                continue
            if _starts_a_word(text, key.start()) and not _is_placeholder(key[0]):
                kind = next(kind for kind, each in _EACH_KEY.items() if each.fullmatch(key[0]))
                yield Secret(key.start(), key.end(), kind, text)


def _others(text: str) -> Iterator[Secret]:
    for kind, needed, pattern in _OTHERS:
        for found in pattern.finditer(text) if needed in text else ():
            start, end = found.span(pattern.groups)
            if kind == "URL password":
                user = found.groupdict().get("user", "")
                is_real = not (
                    _EXAMPLE_HOST.match(text, end)
                    or _is_placeholder_password(text[start:end], user)
                )
            elif kind == "private key":  # Its comment may well name example.com.
                is_real = not any(word in found[0] for word in ("EXAMPLE", "x" * 8, "X" * 8))
            else:
                is_real = not _PLACEHOLDER.search(text, start, end)
            if is_real:
                yield Secret(start, end, kind, text)
    if "ccess" in text or "CCESS" in text:
        # As bytes, since `str.lower` changes the length of some letters.
        for found in _AWS_SECRET.finditer(text.encode("ascii", "replace").lower().decode()):
            if not _PLACEHOLDER.search(text, *found.span(1)):
                yield Secret(*found.span(1), "AWS secret key", text)


def _starts_a_word(text: str, at: int) -> bool:
    before = text[max(at - 12, 0) : at]
    return not (before[-1:].isalnum() and before[-1].isascii()) or bool(_ESCAPE.search(before))


def _is_placeholder(key: str) -> bool:
    # Lower-case words and hyphens, as in sk-proj-put-the-key-from-the-dashboard-here.
    is_prose = key.islower() and key.count("-") > 4 and key.replace("-", "").isalpha()
    return is_prose or bool(_PLACEHOLDER.search(key))


def _is_placeholder_password(password: str, user: str) -> bool:
    return bool(
        password == user
        or (user, password) == ("scott", "tiger")  # Database manuals' example, after Oracle's.
        or _PLACEHOLDER_PASSWORD.fullmatch(password)
        or _VARIABLE_NAME.fullmatch(password)
        or _PLACEHOLDER.search(password)
    )
