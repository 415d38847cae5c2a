"""The costly steps of sampling, for every back end: compiled if they can be, else in NumPy."""

import math
from contextlib import suppress

import numpy as np

from .ops import Ids
from .weights import Floats

LEAST_EXPONENT = -60
HASH_STEPS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))  # shifts and factors
TO_UNIT = math.ldexp(1 - 2**-24, -32)


def reference_softmax_weights(logits: Floats, scale: float) -> Floats:
    """exp(scale * logits) over its largest value. They stop at e^-60, which is never drawn, as subnormals are slow."""
    with np.errstate(over="ignore"):
        return np.asarray(np.exp(np.maximum((logits - logits.max()) * np.float32(scale), LEAST_EXPONENT)), np.float32)


def reference_hashed_uniforms(ids: Ids, first_key: int, second_key: int) -> Floats:
    """For each id, a number in (0, 1) that depends on the id and the keys alone."""
    bits = ids.astype(np.uint32)
    for key in (first_key, second_key):  # MurmurHash3's finalizer, once for each key
        bits ^= np.uint32(key)
        for shift, factor in HASH_STEPS:
            bits ^= bits >> shift
            bits *= np.uint32(factor)
    return (bits.astype(np.float32) + np.float32(0.5)) * np.float32(TO_UNIT)


def reference_nucleus_floor(weights: Floats, share: float) -> float:
    """The largest weight such that those at least as large hold that share of the total. The largest is 1."""
    ordered = np.sort(weights)[::-1]
    totals = np.cumsum(ordered, dtype=np.float64)
    return float(ordered[np.searchsorted(totals, share * totals[-1])])


softmax_weights = reference_softmax_weights
hashed_uniforms, nucleus_floor = reference_hashed_uniforms, reference_nucleus_floor
with suppress(ImportError):
    from . import _native  # type: ignore[attr-defined]

    softmax_weights = _native.softmax_weights
    hashed_uniforms, nucleus_floor = _native.hashed_uniforms, _native.nucleus_floor
