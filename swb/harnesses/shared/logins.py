"""Which variables a harness needs in order to reach its model, when a worker runs it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from swb.system.variables import matching

# What each cloud's SDK reads. These open far more than a model, so they go only where it is used.
AWS = ("AWS_*",)
GOOGLE_CLOUD = ("GOOGLE_*", "GCLOUD_PROJECT", "CLOUDSDK_*")
AZURE = ("AZURE_*",)

# For a harness that works with any vendor. Not `*_API_KEY`, which a payment service has too.
MODEL_VENDORS = (
    *(
        "ANTHROPIC_*",
        "OPENAI_*",
        "AZURE_OPENAI_*",
        "GEMINI_API_KEY",
        "OLLAMA_*",
        "OPENCODE_API_KEY",
    ),
    *("OPENROUTER_API_KEY", "AI_GATEWAY_API_KEY", "GROQ_API_KEY", "CEREBRAS_API_KEY"),
    *("XAI_API_KEY", "MISTRAL_API_KEY", "DEEPSEEK_API_KEY", "MOONSHOT_API_KEY", "KIMI_API_KEY"),
    *("MINIMAX_*", "FIREWORKS_API_KEY", "TOGETHER_API_KEY", "BASETEN_API_KEY", "NVIDIA_API_KEY"),
)


@dataclass(frozen=True)
class Login:
    """What a harness reads besides the variables that begin with its name."""

    variables: Sequence[str] = ()  # Names, in which `*` stands for any characters.
    # In its settings folder. A project's files don't count, since a task can write those.
    files: Sequence[str] = ()
    reference: str = ""  # A pattern for the places where its settings name a variable.
    # More variables, by the word that switches a provider on: as a variable, or in its settings.
    providers: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def select(
        self, name: str, environ: Mapping[str, str], folder: Path, arguments: Sequence[str]
    ) -> dict[str, str]:
        """`arguments` are those that the worker's owner gave the harness, with its model."""
        texts = list(arguments)
        for file in self.files:
            with suppress(OSError):
                texts.append((folder / file).read_text(errors="replace"))
        settings = "\n".join(texts)
        wanted = [f"{name.upper()}_*", *self.variables]
        for word, variables in self.providers.items():
            if word in settings or environ.get(word, "").lower() not in ("", "0", "false"):
                wanted += variables
        for place in re.finditer(self.reference, settings) if self.reference else ():
            wanted += re.findall(r"\w+", place[0])
        return matching(environ, wanted)
