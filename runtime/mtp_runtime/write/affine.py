"""Quantizes to MLX's affine encoding, without needing MLX."""

import numpy as np

from mtp_kernels.weights import FLOAT_TYPES, Floats, Weight


def quantize_affine(values: Floats, bits: int, group: int, dtype: str) -> Weight:
    """Rounds to nearest. Each group's codes span its least to its greatest value."""
    groups = values.reshape(*values.shape[:-1], -1, group)
    top = 2**bits - 1
    biases = groups.min(-1).astype(FLOAT_TYPES[dtype])
    lowest = biases.astype(np.float32)
    scales = ((groups.max(-1) - lowest) / top).astype(FLOAT_TYPES[dtype])
    steps = scales.astype(np.float32)  # codes are chosen against the scales and biases as rounded
    codes = np.rint((groups - lowest[..., None]) / np.where(steps == 0, 1, steps)[..., None]).clip(0, top)

    eights = codes.astype(np.uint64).reshape(-1, 8) @ (np.uint64(1) << np.arange(0, 8 * bits, bits, dtype=np.uint64))
    packed = np.ascontiguousarray(eights.astype("<u8")[:, None].view(np.uint8)[:, :bits])
    return Weight(
        f"affine{bits}", values.shape[-1], packed.reshape(*values.shape[:-1], -1).view(np.uint32), scales, biases
    )
