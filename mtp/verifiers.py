"""Three ways to accept drafts. Each emits tokens with exactly the target's distribution."""

from collections.abc import Callable, Sequence

import numpy as np

from .sampling import Distribution, Randomness
from .speculation import Draft

Targets = Callable[[int], Distribution]  # after that many drafts


def _drawn_from(draft: Draft) -> Distribution:
    assert draft.distribution
    return draft.distribution


def _residual(target: Distribution, draft: Draft, weight: float = 1) -> tuple[Distribution, float]:
    """What weight * target has beyond the draft's distribution, and how much that is."""
    excess = np.maximum(weight * target.probabilities - _drawn_from(draft).at(target.ids), 0)
    mass = float(excess.sum())
    return (Distribution(target.ids, excess / mass) if mass else target), mass


def coupled(drafts: Sequence[Draft], target: Targets, random: Randomness) -> list[int]:
    """The target draws as it would alone. Drafts are often right because they used the same noise."""
    tokens = [random.draw(target(0), 0)]
    while len(tokens) <= len(drafts) and tokens[-1] == drafts[len(tokens) - 1].token:
        tokens.append(random.draw(target(len(tokens)), len(tokens)))
    return tokens


def rejection(drafts: Sequence[Draft], target: Targets, random: Randomness) -> list[int]:
    """Token by token, with a residual (Leviathan et al., 2023; Chen et al., 2023)."""
    tokens = [draft.token for draft in drafts]
    for row, draft in enumerate(drafts):
        if random.uniform() * _drawn_from(draft).probability(draft.token) >= target(row).probability(draft.token):
            return [*tokens[:row], random.draw(_residual(target(row), draft)[0], row)]
    return [*tokens, random.draw(target(len(drafts)), len(drafts))]


def block(drafts: Sequence[Draft], target: Targets, random: Randomness) -> list[int]:
    """Judges the block as a whole, so that a likely draft can rescue an unlikely one before it (Sun et al., 2024)."""
    tokens, weights = [draft.token for draft in drafts], [1.0]
    for row, draft in enumerate(drafts):
        wanted = weights[-1] and weights[-1] * target(row).probability(draft.token)
        weights.append(min(1.0, wanted / _drawn_from(draft).probability(draft.token)))
    if random.uniform() < weights[-1]:
        return [*tokens, random.draw(target(len(drafts)), len(drafts))]
    for row in reversed(range(len(drafts))):
        if weights[row]:
            residual, mass = _residual(target(row), drafts[row], weights[row])
            if not row or random.uniform() * (mass + 1 - weights[row]) < mass:
                return [*tokens[:row], random.draw(residual, row)]
    raise AssertionError("row 0 always ends the search")


EXACT = (coupled, rejection, block)
