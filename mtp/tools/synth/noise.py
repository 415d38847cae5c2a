"""Random weights made directly in their encoding, which is many times faster than quantizing floats."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.weights import FLOAT_TYPES, Weight
from mtp_runtime.write.tensors import Storage

# Weights and bytes in a block, and the number of levels that a code has.
_BLOCKS = {
    "Q4_0": (32, 18, 16),
    "Q5_0": (32, 22, 32),
    "Q8_0": (32, 34, 256),
    "Q4_K": (256, 144, 16),
    "Q5_K": (256, 176, 32),
    "Q6_K": (256, 210, 64),
}


def _bytes(rng: np.random.Generator, *shape: int) -> NDArray[np.uint8]:
    count = math.prod(shape)
    return np.asarray(rng.bit_generator.random_raw(-(-count // 8))).view(np.uint8)[:count].reshape(shape)


def _step(deviation: float, levels: int) -> float:
    """The step between equally likely levels that have this standard deviation."""
    return deviation / math.sqrt((levels**2 - 1) / 12)


def _fp16(*values: float) -> NDArray[Any]:
    return np.array(values, np.float16).view(np.uint8)


def random_rows(rng: np.random.Generator, storage: Storage, rows: int, columns: int, deviation: float) -> Weight:
    """Uniform weights about zero."""
    encoding = storage.encoding
    if encoding in FLOAT_TYPES:
        table = ((np.arange(256) - 127.5) * _step(deviation, 256)).astype(FLOAT_TYPES[encoding])
        return Weight.of(table.take(_bytes(rng, rows, columns)))
    if storage.group:
        bits = int(encoding[-1])
        step, shape = _step(deviation, 2**bits), (rows, columns // storage.group)
        floats = (np.full(shape, value, FLOAT_TYPES[storage.scale_type]) for value in (step, -step * (2**bits - 1) / 2))
        return Weight(encoding, columns, _bytes(rng, rows, columns * bits // 8).view(np.uint32), *floats)

    weights, size, levels = _BLOCKS[encoding]
    blocks, step = _bytes(rng, rows, columns // weights, size), _step(deviation, levels)
    if encoding in ("Q4_K", "Q5_K"):  # every sub-block's scale and minimum is 1
        blocks[..., :16] = [*_fp16(step, step * (levels - 1) / 2), *[1] * 8, *[0x11] * 4]
    elif encoding == "Q6_K":  # these codes average -1/2, which scales of both signs cancel
        blocks[..., 192:] = [*[1, 0xFF] * 8, *_fp16(step)]
    else:
        halves = blocks.view(np.uint16)
        halves[..., 0] = halves[..., 0] & 0x8000 | _fp16(step).view(np.uint16)
    return Weight(encoding, columns, blocks.reshape(rows, -1))
