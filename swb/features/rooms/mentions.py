"""Finds the @mentions in a post."""

import re

# Code and URLs are full of at signs that mention nobody.
_QUOTED = re.compile(r"(?ms)(```|^~~~).*?(?:\1|\Z)|``[^\n]+?``|`[^`\n]*`|://\S+")
# Not the middle of an email address, and not an npm scope such as @types/node.
_MENTION = re.compile(r"(?<![\wÀ-ɏ@\\])@(\w[\w.-]*+(?:@\w[\w.-]*+)?+)(?!/\w)", re.ASCII)


def mentions(body: str) -> list[str]:
    """Each `name` or `name@host` once, in lower case and without the sentence's punctuation."""
    if "@" not in body:
        return []
    found = _MENTION.findall(_QUOTED.sub(" ", body))
    return list(dict.fromkeys(name.rstrip(".-").lower() for name in found))
