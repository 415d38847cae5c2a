"""Verifiers that accept a draft which is only plausible. Their text is not the target's, so they are lossy."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated

import numpy as np

from ..settings import Setting
from .contracts import Draft, Targets, parents_of
from .paths import longest_path
from .sampling import Distribution, Randomness
from .verifiers import declare

_relaxed = declare(shares_noise=True, takes_trees=True, lossy=True)


def _accept_above(
    least: Callable[[Distribution], float], drafts: Sequence[Draft], target: Targets, random: Randomness
) -> list[int]:
    """The longest path whose drafts are all that probable, and the target's own token after it."""
    parents, soft = parents_of(drafts), cache(target.soft)
    bar = cache(lambda row: least(soft(row)))

    def passes(index: int, depth: int) -> bool:
        probability = soft(parents[index] + 1).probability(drafts[index].token)
        return probability > 0 and probability >= bar(parents[index] + 1)

    path = longest_path(parents, passes)
    return [*(drafts[index].token for index in path), random.draw(target(path[-1] + 1 if path else 0), len(path))]


@_relaxed
def top_k(
    drafts: Sequence[Draft], target: Targets, random: Randomness, *, k: Annotated[int, Setting(3, "", 1)] = 3
) -> list[int]:
    """Accepts a draft that is among the target's `k` likeliest tokens."""

    def least(soft: Distribution) -> float:
        return float(np.partition(soft.probabilities, -k)[-k]) if k < len(soft.ids) else 0

    return _accept_above(least, drafts, target, random)


@_relaxed
def typical(
    drafts: Sequence[Draft],
    target: Targets,
    random: Randomness,
    *,
    epsilon: Annotated[float, Setting(0.09, "", 0, 1)] = 0.09,
    delta: Annotated[float, Setting(0.3, "", 0, 1)] = 0.3,
) -> list[int]:
    """Accepts a draft whose probability reaches `epsilon`, or `delta` over the target's perplexity, as in Medusa."""

    def least(soft: Distribution) -> float:
        possible = soft.probabilities[soft.probabilities > 0]
        return min(epsilon, delta * math.exp(float(possible @ np.log(possible))))

    return _accept_above(least, drafts, target, random)


@_relaxed
def ratio(
    drafts: Sequence[Draft],
    target: Targets,
    random: Randomness,
    *,
    threshold: Annotated[float, Setting(0.3, "", 0, 1)] = 0.3,
) -> list[int]:
    """Accepts a draft whose probability is at least that share of the likeliest token's."""
    return _accept_above(lambda soft: threshold * float(soft.probabilities.max()), drafts, target, random)
