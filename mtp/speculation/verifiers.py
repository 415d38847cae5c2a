"""Three ways to accept drafts. Each emits tokens with exactly the target's distribution."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from mtp_kernels.errors import MtpWarning

from .contracts import Draft, Verifier
from .sampling import Distribution, Randomness

Targets = Callable[[int], Distribution]  # after that many drafts
V = TypeVar("V", bound=Verifier)


def declare(*, shares_noise: bool = False, matches_when_greedy: bool = False) -> Callable[[V], V]:
    """A decorator that says what a verifier does.

    Args:
        shares_noise: Target and drafter draw with the same noise, which depends on the position alone.
        matches_when_greedy: At temperature 0 it accepts just the drafts that are the target's choices, so it need not
            be called, nor the logits be read.
    """

    def mark(verifier: V) -> V:
        vars(verifier).update(shares_noise=shares_noise, _skipped_when_greedy=verifier if matches_when_greedy else None)
        return verifier

    return mark


def shares_noise(verifier: Verifier) -> bool:
    return bool(getattr(verifier, "shares_noise", False))


def matches_when_greedy(verifier: Verifier) -> bool:
    """Whether it was itself declared so. `functools.wraps` copies a declaration to a wrapper that may do otherwise."""
    return getattr(verifier, "_skipped_when_greedy", None) is verifier


def _drawn_from(draft: Draft) -> Distribution:
    assert draft.distribution
    return draft.distribution


def _residual(target: Distribution, draft: Draft, weight: float = 1) -> tuple[Distribution, float]:
    """What weight * target has beyond the draft's distribution, and how much that is."""
    excess = np.maximum(weight * target.probabilities - _drawn_from(draft).at(target.ids), 0)
    mass = float(excess.sum())
    return (Distribution(target.ids, excess / mass) if mass else target), mass


@declare(shares_noise=True, matches_when_greedy=True)
def coupled(drafts: Sequence[Draft], target: Targets, random: Randomness) -> list[int]:
    """Lets the target draw as it would alone. Drafts are often right because they used the same noise."""
    if not random.shared and len(target(0).ids) > 1:
        notice = (
            "coupled was called by a verifier that does not share the target's noise, so few drafts are accepted and "
            "the text depends on them; decorate that verifier with @mtp.verifiers.declare(shares_noise=True)"
        )
        warnings.warn(notice, MtpWarning, stacklevel=2)
    tokens = [random.draw(target(0), 0)]
    while len(tokens) <= len(drafts) and tokens[-1] == drafts[len(tokens) - 1].token:
        tokens.append(random.draw(target(len(tokens)), len(tokens)))
    return tokens


@declare(matches_when_greedy=True)
def rejection(drafts: Sequence[Draft], target: Targets, random: Randomness) -> list[int]:
    """Accepts token by token, with a residual (Leviathan et al., 2023; Chen et al., 2023)."""
    tokens = [draft.token for draft in drafts]
    for row, draft in enumerate(drafts):
        if random.uniform() * _drawn_from(draft).probability(draft.token) >= target(row).probability(draft.token):
            return [*tokens[:row], random.draw(_residual(target(row), draft)[0], row)]
    return [*tokens, random.draw(target(len(drafts)), len(drafts))]


@declare(matches_when_greedy=True)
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
