"""Three ways to accept drafts. Each emits tokens with exactly the target's distribution."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from mtp_kernels.errors import MtpWarning

from .contracts import Draft, Targets, Verifier, parents_of
from .paths import path_to
from .sampling import Distribution, Randomness

V = TypeVar("V", bound=Verifier)


def declare(
    *, shares_noise: bool = False, matches_when_greedy: bool = False, takes_trees: bool = False, lossy: bool = False
) -> Callable[[V], V]:
    """A decorator that says what a verifier does.

    Args:
        shares_noise: Target and drafter draw with the same noise, which depends on the position alone.
        matches_when_greedy: At temperature 0 it accepts just the drafts that are the target's choices, so it need not
            be called, nor the logits be read.
        takes_trees: It heeds the drafts' parents. Any other is refused a tree.
        lossy: Its text is not distributed as the target's. Reports mark its arms.
    """

    def mark(verifier: V) -> V:
        vars(verifier).update(shares_noise=shares_noise, _skipped_when_greedy=verifier if matches_when_greedy else None)
        vars(verifier).update(takes_trees=takes_trees, lossy=lossy)
        return verifier

    return mark


def declared(plugin: Callable[..., Any], name: str) -> bool:
    """What a verifier or a drafter says of itself, even if it has been given parameters."""
    return bool(getattr(plugin, name, isinstance(plugin, functools.partial) and getattr(plugin.func, name, False)))


def shares_noise(verifier: Verifier) -> bool:
    return declared(verifier, "shares_noise")


def is_lossy(verifier: Verifier) -> bool:
    return declared(verifier, "lossy")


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


@declare(shares_noise=True, matches_when_greedy=True, takes_trees=True)
def coupled(drafts: Sequence[Draft], target: Targets, random: Randomness) -> list[int]:
    """Lets the target draw as it would alone. Drafts are often right because they used the same noise."""
    if not random.shared and len(target(0).ids) > 1:
        notice = (
            "coupled was called by a verifier that does not share the target's noise, so few drafts are accepted and "
            "the text depends on them; decorate that verifier with @mtp.verifiers.declare(shares_noise=True)"
        )
        warnings.warn(notice, MtpWarning, stacklevel=2)
    drafted, parents, tokens = [draft.token for draft in drafts], parents_of(drafts), [random.draw(target(0), 0)]
    while len(path := path_to(tokens, drafted, parents)) == len(tokens):
        tokens.append(random.draw(target(path[-1] + 1), len(tokens)))
    return tokens


@declare(matches_when_greedy=True, takes_trees=True)
def rejection(drafts: Sequence[Draft], target: Targets, random: Randomness) -> list[int]:
    """Accepts token by token, with a residual (Leviathan et al., 2023; Chen et al., 2023).

    In a tree, each sibling is tried in turn against what those before it left of the target.
    """
    tokens, reached, wanted = [], -1, target(0)
    for index, (draft, parent) in enumerate(zip(drafts, parents_of(drafts), strict=True)):
        if parent != reached:
            continue
        if random.uniform() * _drawn_from(draft).probability(draft.token) < wanted.probability(draft.token):
            tokens.append(draft.token)
            reached, wanted = index, target(index + 1)
        else:
            wanted = _residual(wanted, draft)[0]
    return [*tokens, random.draw(wanted, len(tokens))]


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
