"""What a model's tokens cost, from the table that genai-prices ships."""

from collections.abc import Mapping
from functools import lru_cache

from swb.system.extras import needing_extra
from swb.workers.backend import Price

_PROVIDERS = {"openai-chat": "openai", "openai-responses": "openai", "google-cloud": "google"}
_SAMPLE_TOKENS = 1000


def overridden_price(model: str, overrides: Mapping[str, Price]) -> Price | None:
    """The override for `PROVIDER:NAME`, which may be given for `NAME` alone."""
    return overrides.get(model) or overrides.get(model.partition(":")[2])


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
