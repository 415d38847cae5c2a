"""Replays recorded routing through caches of experts. No model is needed.

Each layer has the same number of slots, and starts a trial empty. A pass reads each distinct expert that it lacks once.
Its experts stay if they fit, and a policy chooses what else does; if they do not fit, it chooses among them.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..storage.routing import RoutingRecord, Visits

POLICIES = ("lru", "lfu", "optimal")
COUNTS = ("hits", "misses", "bytes", "prefill_bytes")
_IN_USE = 2**62


def _earlier(keys: NDArray[Any]) -> NDArray[Any]:
    """For each key, how many before it are equal to it."""
    order, counts = np.argsort(keys, kind="stable"), np.empty(len(keys), int)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts


def _next(keys: NDArray[Any], steps: NDArray[Any], never: int) -> NDArray[Any]:
    """For each key, the step of the next that is equal to it."""
    order, found = np.argsort(keys, kind="stable"), np.full(len(keys), never)
    repeats = keys[order[:-1]] == keys[order[1:]]
    found[order[:-1][repeats]] = steps[order[1:][repeats]]
    return found


def hits(visits: Visits, slots: Sequence[int]) -> NDArray[np.bool_]:
    """[policy, size, each of `visits.experts`]: whether it was in a slot. All layers take their nth visit together."""
    counts, experts = visits.counts.astype(int), visits.experts.astype(int)
    layers, steps = (np.repeat(each.astype(int), counts) for each in (visits.layers, _earlier(visits.layers)))
    width, last = int(experts.max()) + 1, int(steps.max()) + 1
    keys = layers * width + experts
    # What an expert is worth after its visit; no two of a layer tie. A pass uses its hits first, then its misses.
    recency = 2 * width * steps + np.arange(len(keys)) - np.repeat(np.cumsum(counts) - counts, counts) + 1
    frequency = 2 * width * last * _earlier(keys) + recency
    nearness = width * (last - _next(keys, steps, last)) + experts + 1
    values, for_a_miss = np.stack([recency, frequency, nearness])[:, None], np.array([width, width, 0])[:, None, None]

    worth = np.zeros((len(POLICIES), len(slots), layers.max() + 1, width), np.int64)  # 0 for what is not held
    by_key, found = worth.reshape(*worth.shape[:2], -1), np.zeros((*worth.shape[:2], len(keys)), bool)
    places = np.maximum(0, width - np.array(slots)).reshape(1, -1, 1, 1)  # of the last that stays, once sorted
    order = np.argsort(steps, kind="stable")
    for start, end in pairwise(np.searchsorted(steps[order], range(last + 1))):
        wanted = keys[now := order[start:end]]
        found[..., now] = is_held = by_key[..., wanted] > 0
        by_key[..., wanted] = _IN_USE + values[..., now] + for_a_miss * ~is_held
        worth[worth < np.take_along_axis(np.sort(worth), places, -1)] = 0
        worth &= _IN_USE - 1
    return found


def replayed(record: RoutingRecord, slots: Sequence[int]) -> NDArray[np.int64]:
    """[policy, size, each of COUNTS]. All but the last are of decoding."""
    visits, found = record.visits, hits(record.visits, slots)
    sizes = np.repeat(record.layers.expert_bytes[visits.layers], visits.counts)
    prefilling = np.repeat(visits.prefilling, visits.counts)
    missed = ~found & ~prefilling
    return np.stack([(found & ~prefilling).sum(-1), missed.sum(-1), missed @ sizes, (~found & prefilling) @ sizes], -1)
