"""Keys of the right shapes that open nothing. Made at run time, so no scanner flags them."""

import random
from string import ascii_letters, ascii_uppercase, digits

# Without x and 0, of which a run would make a key a placeholder.
ALNUM = "".join(sorted(set(ascii_letters + digits) - set("xX0")))
UPPER, HEX = ascii_uppercase.replace("X", "") + "234567", "123456789abcdef"
_random = random.Random(16)


def some(count, alphabet=ALNUM):
    return "".join(_random.choices(alphabet, k=count))


def github():
    return "gh" + "p_" + some(36)


def aws():
    return "AK" + "IA" + some(16, UPPER)


def private_key(label="RSA ", headers=()):
    lines = [*headers, *(some(64, ALNUM + "+/") for _ in range(5)), some(22) + "=="]
    edge = f"{label}PRIVATE " + "KEY-----"
    return "\n".join([f"-----BEGIN {edge}", *lines, f"-----END {edge}"])


def one_of_each():
    """By kind: what comes before the secret, the secret, and what comes after it."""
    words = {
        "AWS access key": aws(),
        "Anthropic key": f"sk-ant-api03-{some(40)}_{some(52)}AA",
        "OpenAI key": f"sk-proj-{some(74)}T3BlbkFJ{some(74)}",
        "OpenRouter key": f"sk-or-v1-{some(64, HEX)}",
        "Google API key": f"AIza{some(34)}-",
        "Google OAuth secret": f"GOCSPX-{some(28)}",
        "swb token": f"swbt_{some(48, UPPER).lower()}",
        "Groq key": f"gsk_{some(52)}",
        "xAI key": f"xai-{some(80)}",
        "Perplexity key": f"pplx-{some(48)}",
        "Hugging Face token": f"hf_{some(34)}",
        "GitHub token": f"github_pat_{some(22)}_{some(59)}",
        "GitLab token": f"glpat-{some(20)}",
        "npm token": f"npm_{some(36)}",
        "PyPI token": f"pypi-AgEIcHlwaS5vcmc{some(150)}",
        "RubyGems key": f"rubygems_{some(48, HEX)}",
        "Docker Hub token": f"dckr_pat_{some(27)}",
        "Slack token": f"xoxb-{some(12, '123')}-{some(12, '456')}-{some(24)}",
        "Stripe key": f"sk_live_{some(24)}",
        "SendGrid key": f"SG.{some(22)}.{some(43)}",
        "Shopify token": f"shpat_{some(32, HEX)}",
        "DigitalOcean token": f"dop_v1_{some(64, HEX)}",
        "Databricks token": f"dapi{some(32, HEX)}",
        "Linear key": f"lin_api_{some(40)}",
        "Notion token": f"ntn_{some(11, '123')}{some(35)}",
        "Tailscale key": f"tskey-auth-{some(12)}CNTRL-{some(32)}",
        "Vault token": f"hvs.{some(95)}",
        "age key": f"AGE-SECRET-KEY-1{some(58, UPPER)}",
        "API key": f"sk-{some(32, HEX)}",
        "swb invite": f"swb1{some(150, UPPER)}",
        "private key": private_key(),
        "JSON Web Token": f"eyJ{some(33)}.eyJ{some(60)}.{some(43)}",
        "Amazon Bedrock key": "ABSK" + f"QmVkcm9ja0FQSUtleS{some(108)}==",
    }
    return {kind: ("", key, "") for kind, key in words.items()} | {
        "URL password": ("postgres://app:", some(12), "@db.internal/app"),
        "Slack webhook": (f"https://hooks.slack.com/services/T{some(9)}/B{some(9)}/", some(24), ""),
        "Azure storage key": ("AccountName=a;AccountKey=", some(86) + "==", ";"),
        "AWS secret key": ("aws_secret_access_key = ", some(39) + "/", ""),
    }
