"""Acceptance, stored as counts. The rates are derived."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .contracts import Round

_PLAUSIBLE = 0.4  # working heads are reported at 0.6 to 0.9 for the first draft


@dataclass(frozen=True)
class Acceptance:
    rounds: int
    drafted_at: Sequence[int]  # [i]: drafts at depth i + 1, of which a chain has one a round
    accepted_at: Sequence[int]  # [i]: rounds that accepted drafts 1 to i + 1

    @classmethod
    def count(cls, rounds: Iterable[tuple[int, int]], depth: int) -> "Acceptance":
        """Counts each round's (drafted, accepted)."""
        pairs = list(rounds)
        drafted_at, accepted_at = ([sum(pair[which] > i for pair in pairs) for i in range(depth)] for which in (0, 1))
        return cls(len(pairs), drafted_at, accepted_at)

    @classmethod
    def of(cls, rounds: Sequence[Round], depth: int) -> "Acceptance":
        """Counts rounds whose drafts may be trees."""
        drafted = Counter(place for finished in rounds for place in finished.depths)
        accepted_at = [sum(finished.accepted > i for finished in rounds) for i in range(depth)]
        return cls(len(rounds), [drafted[i + 1] for i in range(depth)], accepted_at)

    @property
    def rate(self) -> float | None:
        return sum(self.accepted_at) / sum(self.drafted_at) if sum(self.drafted_at) else None

    @property
    def length(self) -> float | None:
        return 1 + sum(self.accepted_at) / self.rounds if self.rounds else None

    @property
    def survival(self) -> list[float]:
        return [accepted / self.rounds for accepted in self.accepted_at] if self.rounds else []

    @property
    def warning(self) -> str | None:
        """A warning, if a head that accepts 40% of first drafts would do this badly once in 100 runs or less."""
        tried, kept = (self.drafted_at[0], self.accepted_at[0]) if self.drafted_at else (0, 0)
        if kept >= _PLAUSIBLE * tried - 2.33 * math.sqrt(tried * _PLAUSIBLE * (1 - _PLAUSIBLE)) or not tried:
            return None
        return (
            f"only {kept} of {tried} first drafts were accepted, which is implausibly low for a working head; "
            "check that it belongs to this model, and run `mtp inspect MODEL --probe`"
        )
