"""Routers that repeat themselves as real ones do.

Every embedding begins with the same few values, and a router reads them as a fixed liking for some experts. So a
block has a real model's distinct experts, in any engine. The liking never changes, which flatters an expert cache.
"""

from dataclasses import replace
from statistics import NormalDist

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Floats, Weight
from mtp_runtime.config import MoeConfig

_SKEW = 0.8  # of the lognormal likings; it fits the counts for four and eight tokens in docs/benchmarks.md
_MOST_OVERLAP = 0.9


def checked_overlap(moe: MoeConfig | None, overlap: float) -> None:
    if moe is None:
        raise MtpError("a dense model takes no --expert-overlap")
    if not (chance := moe.top_k / moe.experts) <= overlap <= _MOST_OVERLAP:
        raise MtpError(
            f"--expert-overlap must be from {chance:.3g}, which chance alone gives, to {_MOST_OVERLAP}, not {overlap}"
        )


def likings(moe: MoeConfig, overlap: float) -> Floats:
    """What to add to logits of unit variance, for two tokens to share that much of their experts; by simulation."""
    shape = np.exp([_SKEW * NormalDist().inv_cdf((n + 0.5) / moe.experts) for n in range(moe.experts)])
    logits, low, high = np.random.default_rng(0).standard_normal((2048, moe.experts)), 0.0, 32.0
    for _ in range(16):
        middle = (low + high) / 2
        liked = logits + middle * shape
        chances = (liked >= np.partition(liked, -moe.top_k)[:, -moe.top_k, None]).mean(0)
        low, high = (middle, high) if chances @ chances < overlap * moe.top_k else (low, middle)
    return np.asarray(high * (shape - shape.mean()), np.float32)


def with_start_of(first: Weight, rows: Weight) -> Weight:
    """Those rows, each with its first 32 weights or so taken from `first`, whatever their encoding."""
    count = {"Q4_0": 18, "Q4_K": 32, "affine4": 4}.get(rows.encoding, 32)  # of the array's elements
    data = rows.data.copy()
    data[:, :count] = first.data[0, :count]
    return replace(rows, data=data)


def common_values(rows: Weight) -> Floats:
    """A row that has the values which all of these share, and zeros elsewhere."""
    values = rows.decode()
    return np.asarray(values[0] * (values == values[0]).all(0), np.float32)
