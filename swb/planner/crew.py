"""The workers that a run may use, and which of them suit a piece of work."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from swb.planner.shapes import Effort, Settings
from swb.workers.backend import Price
from swb.workers.session import Session

WORKER, METERED, TOOLS = "worker", "metered", "tools"

# For each effort, the tiers in the order in which they are tried.
_TIERS: dict[Effort, Sequence[str]] = {
    "low": ("tier:fast", "tier:balanced", "tier:frontier"),
    "medium": ("tier:balanced", "tier:frontier", "tier:fast"),
    "high": ("tier:frontier", "tier:balanced", "tier:fast"),
}
_PLUMBING = ("from:", "only:", "run:", "tier:")


def run_tag(run_id: str) -> str:
    """Held by the workers that were started for one run."""
    return f"run:{run_id.lower()}"


def planner_tag(owner: str) -> str:
    """Held by a host's standing planner, or by the one that was started for a run."""
    return f"planner:{owner.lower()}"


@dataclass(frozen=True)
class Member:
    agent_id: str
    name: str
    model: str | None
    tags: frozenset[str]

    def takes_work_from(self, host: str) -> bool:
        sources = {tag for tag in self.tags if tag.startswith("from:")}
        return not sources or not sources.isdisjoint({"from:any", f"from:{host.lower()}"})


async def members(session: Session, tags: Sequence[str]) -> list[Member]:
    """The reachable sessions that have some tags."""
    found: list[dict[str, Any]] = []
    cursor = None
    while True:
        page = await session.call("peers", tags=tags, limit=1000, cursor=cursor)
        found += [peer for peer in page["peers"] if peer["state"] in ("live", "idle")]
        if not (cursor := page["next_cursor"]):
            break
    return [
        Member(
            p["agent_id"], f"{p['name']}@{p['host']}", p.get("model"), frozenset(p["capabilities"])
        )
        for p in found
    ]


@dataclass(frozen=True)
class Route:
    """The tags to require of a task, and what is known of the workers that have them."""

    required: Sequence[str]
    models: Sequence[str]
    prices: Mapping[str, Price]
    has_tools: bool

    @property
    def metered(self) -> bool:
        return METERED in self.required

    def cost_usd(self, input_tokens: int, output_tokens: int) -> float:
        """With the dearest of them, as any may take it."""
        prices = [_price(model, self.prices, input_tokens) for model in self.models]
        return max((price.of(input_tokens, output_tokens) for price in prices if price), default=0)


class Crew:
    def __init__(
        self,
        candidates: Iterable[Member],
        base: Sequence[str],
        prices: Mapping[str, Price],
        reluctant: Collection[str] = (),
    ) -> None:
        """`base` is required of every task. `reluctant` workers are the last resort."""
        exclusive = {f"only:{tag}" for tag in base}
        self.members = [
            member
            for member in candidates
            if {tag for tag in member.tags if tag.startswith("only:")} <= exclusive
        ]
        self._base, self._prices, self._reluctant = base, prices, reluctant
        self._routes: dict[tuple[str, ...], Route | None] = {}

    @classmethod
    async def find(
        cls,
        session: Session,
        run_id: str,
        settings: Settings,
        host: str,
        reluctant: Collection[str] = (),
    ) -> Self:
        base = [WORKER, run_tag(run_id)] if settings.workers or settings.simulate else [WORKER]
        willing = [each for each in await members(session, base) if each.takes_work_from(host)]
        return cls(willing, base, settings.prices, reluctant)

    def tags(self) -> list[str]:
        """Those that a planner might choose by, the commonest first."""
        counts = Counter(tag for member in self.members for tag in sorted(member.tags))
        hidden = (WORKER, METERED)
        return [
            t for t, _ in counts.most_common() if t not in hidden and not t.startswith(_PLUMBING)
        ]

    def is_eager_for(self, required: Iterable[str]) -> bool:
        return any(member.agent_id not in self._reluctant for member in self._having(required))

    def route(self, effort: Effort, tags: Sequence[str]) -> Route | None:
        if (key := (effort, *tags)) not in self._routes:
            self._routes[key] = self._route(effort, [*self._base, *tags])
        return self._routes[key]

    def _route(self, effort: Effort, wanted: Sequence[str]) -> Route | None:
        # A cap that holds matters more than the right tier.
        choices = [
            [*wanted, *metered, *tier]
            for metered in ([METERED], [])
            for tier in [*([tier] for tier in _TIERS[effort]), []]
        ]
        possible = [required for required in choices if self._having(required)]
        if not possible:
            return None
        capped = [required for required in possible if METERED in required] or possible
        required = next(filter(self.is_eager_for, capped), capped[0])
        takers = self._having(required)
        models = sorted({member.model for member in takers if member.model})
        has_tools = any(TOOLS in member.tags for member in takers)
        return Route(sorted(set(required)), models, self._prices, has_tools)

    def _having(self, required: Iterable[str]) -> list[Member]:
        needed = set(required)
        return [member for member in self.members if needed <= member.tags]


def _price(model: str, overrides: Mapping[str, Price], input_tokens: int) -> Price | None:
    # Rounded up, since a price rises only in wide bands and looking one up takes milliseconds.
    return _published(model, tuple(overrides.items()), 1 << input_tokens.bit_length())


@lru_cache(maxsize=1024)
def _published(model: str, overrides: tuple[tuple[str, Price], ...], tokens: int) -> Price | None:
    # The table takes a third of a second to load, which a simulated run can do without.
    if ":" not in model:
        return dict(overrides).get(model)
    from swb.workers.prices import price_of

    return price_of(model, dict(overrides), tokens)
