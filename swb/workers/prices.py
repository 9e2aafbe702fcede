"""What a model's tokens cost, from the table that genai-prices ships."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from swb.harnesses.shared.headless import ModelCall
from swb.protocol.errors import InvalidArgument
from swb.system.extras import needing_extra
from swb.workers.backend import Price

_PROVIDERS = {"openai-chat": "openai", "openai-responses": "openai", "google-cloud": "google"}
_SAMPLE_TOKENS = 1000


def overridden_price(model: str, overrides: Mapping[str, Price]) -> Price | None:
    """The override for `PROVIDER:NAME`, which may be given for `NAME` alone."""
    lowered = {name.lower(): price for name, price in overrides.items()}
    return lowered.get(model.lower()) or lowered.get(model.lower().partition(":")[2])


def parse_prices(flags: Sequence[str]) -> dict[str, Price]:
    """From `--price` flags, such as `qwen3:8b=0.2,0.6`."""
    found = {}
    for flag in flags:
        model, _, pair = flag.replace("$", "").rpartition("=")
        try:
            input_usd, output_usd = map(float, pair.split(","))
        except ValueError:
            input_usd = output_usd = -1
        if not (model.strip() and 0 <= input_usd < 1e9 and 0 <= output_usd < 1e9):
            raise InvalidArgument(f"Write --price {flag!r} like qwen3:8b=0.2,0.6.")
        found[model.strip()] = Price(input_usd, output_usd)
    return found


@lru_cache(maxsize=4096)
def published_cost(call: ModelCall) -> float | None:
    """What a harness's call costs at its maker's price. None without the prices extra."""
    try:
        import genai_prices
    except ImportError:
        return None
    usage = genai_prices.Usage(
        input_tokens=call.input_tokens,
        output_tokens=call.output_tokens,
        cache_read_tokens=call.cache_read_tokens,
        cache_write_tokens=call.cache_write_tokens,
    )
    # Harnesses write a name as `provider/name`, or as `name[1m]` for a long context.
    name = re.sub(r"^.*/|\[.*\]$", "", call.model)
    try:
        return float(genai_prices.calc_price(usage, name).total_price)
    except (LookupError, ValueError):
        return None


@lru_cache(maxsize=1024)  # A lookup takes milliseconds.
def published_price(model: str, input_tokens: int = _SAMPLE_TOKENS) -> Price | None:
    """The price of `PROVIDER:NAME` with no cache discount. Some rise with `input_tokens`."""
    provider, _, name = model.partition(":")
    if not name:
        return None
    # Its table takes a third of a second to load, which a simulated run can do without.
    with needing_extra("prices"):
        import genai_prices
    input_tokens = max(input_tokens, 1)
    try:
        sample = genai_prices.calc_price(
            genai_prices.Usage(input_tokens=input_tokens, output_tokens=_SAMPLE_TOKENS),
            name,
            provider_id=_PROVIDERS.get(provider, provider),
        )
    except LookupError:
        return None
    return Price(
        input=float(sample.input_price * 1_000_000 / input_tokens),
        output=float(sample.output_price * 1_000_000 / _SAMPLE_TOKENS),
    )
