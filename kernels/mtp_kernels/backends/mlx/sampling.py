"""Penalties, filters, draws and verifiers in MLX. The host supplies all chance, so a seed gives the host's text."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ...draws import HASH_STEPS, LEAST_EXPONENT, TO_UNIT
from ...ops import Array
from ...sampler import Filters, Penalties

_ABSENT = -1e30  # as a logit; an infinite one would mean that the row is broken
_RUN = 512  # weights that are added up apart, as one float32 sum of a vocabulary would lose its rarest tokens


@mx.compile  # type: ignore[untyped-decorator]
def _race_scores(weights: Array, ids: Array, first_key: Array, second_key: Array, to_unit: Array) -> Array:
    """`to_unit` is an argument because a compiled constant keeps only seven digits."""
    bits = ids
    for key in (first_key, second_key):
        bits = bits ^ key
        for shift, factor in HASH_STEPS:
            bits = (bits ^ bits >> shift) * mx.array(factor, mx.uint32)
    return weights / -mx.log1p(-(bits.astype(mx.float32) + 0.5) * to_unit)


def _floor(weights: Array, filters: Filters) -> Array | float:
    """The least weight that each row keeps."""
    cuts = 0 < filters.most < weights.shape[1]
    if not cuts and filters.share >= 1:
        return filters.floor
    ascending = mx.sort(mx.topk(weights, filters.most) if cuts else weights)
    least = ascending[:, :1]
    if filters.share < 1:
        totals = ascending.cumsum(-1)
        total = (weights * (weights >= least)).sum(-1, keepdims=True) if cuts else totals[:, -1:]  # with any ties
        least = mx.where(totals[:, -1:] - totals < filters.share * total, ascending, 1).min(-1, keepdims=True)
    return mx.maximum(least, filters.floor) if filters.floor else least


def _place(weights: Array, mass: Array) -> tuple[Array, Array]:
    """Where a running sum of the weights passes that mass, which is never at a zero, and the mass left there."""
    before = weights.cumsum(inclusive=False)
    place = mx.where((weights > 0) & (before <= mass), mx.arange(len(weights)), -1).max()
    return place, mass - before[place]


def _drawn(weights: Array, uniform: Array | float) -> Array:
    runs = mx.pad(weights, (0, -len(weights) % _RUN)).reshape(-1, _RUN)
    totals = runs.sum(-1)
    run, left = _place(totals, uniform * totals.sum())
    return mx.maximum(run * _RUN + _place(runs[run], left)[0], -1)


def _compared(target: Array, drafted: Array, drafts: Array) -> tuple[Array, Array, Array, Array]:
    """Both as probabilities, the drafter's with a last row of zeros; then what each gives the drafts."""
    p, q = (weights / mx.maximum(weights.sum(-1, keepdims=True), 1e-30) for weights in (target, drafted))
    rows = mx.arange(len(drafts))
    return p, mx.pad(q, [(0, 1), (0, 0)]), p[rows, drafts], q[rows, drafts]


def _outcome(accepted: Array, excess: Array, target: Array, chance: Array, used: Array) -> Array:
    """Draws the last token from what the target has beyond the drafter, or if that is nothing, from the target."""
    token = _drawn(mx.where(excess.any(), excess, target), chance[used])
    return mx.stack([accepted, token, used + 1]).astype(mx.int32)


class MlxSampler:
    def penalized(
        self, logits: Array, penalties: Penalties, seen: NDArray[np.intp], answered: NDArray[np.int32], after: Array
    ) -> Array:
        rows, vocabulary = logits.shape
        counts = mx.full(vocabulary, -1, mx.int32)
        counts[mx.array(seen.astype(np.int32))] = mx.array(answered)
        added = (mx.pad(after, (1, 0), constant_values=-1)[:, None] == mx.arange(vocabulary)).cumsum(0)[-rows:]
        logits = logits.astype(mx.float32)
        if penalties.divisor != 1:
            lowered = mx.where(logits > 0, logits / penalties.divisor, logits * penalties.divisor)
            logits = mx.where(counts + added >= 0, lowered, logits)
        if penalties.once or penalties.each:
            given = mx.maximum(counts, 0) + added
            logits = logits - (given > 0) * (penalties.once + penalties.each * given)
        return logits

    def widened(self, ids: Array | None, logits: Array, vocabulary: int) -> Array:
        if ids is None and logits.shape[1] == vocabulary:
            return logits
        whole = mx.full(vocabulary, _ABSENT, mx.float32)
        whole[slice(logits.shape[1]) if ids is None else ids] = logits[0]
        return whole[None]

    def best(self, logits: Array) -> Array:
        return mx.where(mx.isfinite(logits).all(-1), logits.argmax(-1).astype(mx.int32), -1)

    def weights(self, logits: Array, filters: Filters) -> Array:
        logits = logits.astype(mx.float32)
        weights = mx.exp(mx.maximum((logits - logits.max(-1, keepdims=True)) * filters.scale, LEAST_EXPONENT))
        floor = mx.where((logits.abs() < math.inf).all(-1, keepdims=True), _floor(weights, filters), math.inf)
        return mx.where(weights >= floor, weights, 0.0)

    def spread(self, ids: NDArray[np.int32], probabilities: NDArray[np.floating], vocabulary: int) -> Array:
        weights, known = np.zeros((1, vocabulary), np.float32), (ids >= 0) & (ids < vocabulary)
        weights[0, ids[known]] = probabilities[known]
        return mx.array(weights)

    def race(self, weights: Array, keys: Sequence[tuple[int, int]]) -> Array:
        columns = (mx.array([[key] for key in some], mx.uint32) for some in zip(*keys, strict=True))
        scores = _race_scores(weights, mx.arange(weights.shape[1], dtype=mx.uint32), *columns, mx.array(TO_UNIT))
        return mx.where(weights.any(-1), scores.argmax(-1).astype(mx.int32), -1)

    def draw(self, weights: Array, uniform: float) -> Array:
        return _drawn(weights[0], uniform)[None]

    def rejection(self, target: Array, drafted: Array, drafts: Array, uniforms: Sequence[float]) -> Array:
        (p, q, wanted, offered), chance, count = _compared(target, drafted, drafts), mx.array(uniforms), len(drafts)
        accepted = (chance[:count] * offered < wanted).astype(mx.int32).cumprod().sum()
        excess = mx.maximum(p[accepted] - q[accepted], 0)
        return _outcome(accepted, excess, p[accepted], chance, mx.minimum(accepted + 1, count))

    def block(self, target: Array, drafted: Array, drafts: Array, uniforms: Sequence[float]) -> Array:
        (p, q, wanted, offered), chance, count = _compared(target, drafted, drafts), mx.array(uniforms), len(drafts)
        running = [mx.ones(1)]
        for ratio in mx.split(wanted / mx.maximum(offered, 1e-38), count):
            running.append(mx.minimum(running[-1] * ratio, 1))
        reach, rows = mx.concatenate(running), mx.arange(count + 1)
        excess = mx.maximum(reach[:, None] * p - q, 0)
        mass = excess.sum(-1)
        # Rows are tried from the last, each with the next uniform. The first needs none, nor one that is out of reach.
        tried = ((reach > 0) & (rows > 0)) | (rows == count)
        used = tried.astype(mx.int32).cumsum(reverse=True)
        own = chance[used - 1]
        ends = tried & mx.where(rows == count, own < reach, own * (mass + 1 - reach) < mass)
        accepted = (rows * ends).max()
        sound = (p.any(-1) | (reach == 0)).all()
        return _outcome(accepted, excess[accepted] * sound, p[accepted] * sound, chance, used[accepted])
