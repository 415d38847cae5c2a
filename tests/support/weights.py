"""Random weights in every encoding."""

import gguf
import numpy as np

from mtp_kernels.weights import AFFINE_BITS, FLOAT_TYPES, PACKED_GGUF_TYPES, Weight

ENCODINGS = [*FLOAT_TYPES, *(f"affine{bits}" for bits in AFFINE_BITS), *PACKED_GGUF_TYPES]
_FP16_FIELDS = {
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "MXFP4": (),
}  # byte offsets in a block; others have one, at 0


def widths(encoding):
    """Row lengths that are whole, and not whole, numbers of the kernels' steps."""
    if encoding in FLOAT_TYPES:
        return [1, 7, 16, 100, 576]
    return [256, 768] if encoding.endswith(("_K", "S")) else [32, 64, 96, 128, 576, 1152, 2176]


def random_weight(rng, encoding, *shape):
    """Packed codes are random bytes, so every code and both signs of scale occur."""
    *rows, columns = shape
    if encoding in FLOAT_TYPES:
        return Weight.of((rng.standard_normal(shape) * columns**-0.5).astype(FLOAT_TYPES[encoding]))
    if encoding.startswith("affine"):
        bits, group = int(encoding[-1]), rng.choice([g for g in (32, 64, 128) if columns % g == 0])
        scales = rng.standard_normal((*rows, columns // group)) * columns**-0.5 / 2 ** (bits - 1)
        floats = [scales, -scales * 2 ** (bits - 1) * rng.uniform(0.8, 1.2, scales.shape)]
        dtype = FLOAT_TYPES[rng.choice(list(FLOAT_TYPES))]
        codes = rng.integers(0, 2**32, (*rows, columns * bits // 32), np.uint32)
        return Weight(encoding, columns, codes, *(array.astype(dtype) for array in floats))
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[encoding]]
    blocks = rng.integers(0, 256, (*rows, columns // weights, size), np.uint8)
    if encoding == "MXFP4":  # its scale is a power of two
        blocks[..., 0] = rng.integers(112, 122, blocks.shape[:-1])
    for at in _FP16_FIELDS.get(encoding, (0,)):
        blocks[..., at : at + 2] = (
            (rng.standard_normal((*blocks.shape[:-1], 1)) * 2e-4).astype(np.float16).view(np.uint8)
        )
    return Weight(encoding, columns, blocks.reshape(*rows, -1))


def relative_error(found, wanted):
    return np.linalg.norm(np.float64(found) - wanted) / np.linalg.norm(wanted)
