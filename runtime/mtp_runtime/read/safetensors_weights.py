"""One stored matrix, in whichever encoding its tensors show."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import (
    AFFINE_BITS,
    AFFINE_GROUPS,
    MINIFLOATS,
    BlockScaledWeight,
    MinifloatWeight,
    Weight,
)

from .safetensors_names import TensorFiles

_BLOCK_SCALES = ("weight_scale_inv", "scale_inv", "weight_scale")  # in spite of its name, each multiplies
# Engines that quantize activations and the KV cache to FP8 use these. The weights do not depend on them.
_ACTIVATION_SCALES = ("activation_scale", "input_scale")
_CACHE_SCALES = ("k_scale", "v_scale")


def weight_name(source: TensorFiles, module: str) -> str | None:
    """The name of a module's weight, if it is stored. Fused experts have no `.weight`."""
    return next((name for name in (f"{module}.weight", module) if name in source.arrays), None)


def _companion(source: TensorFiles, module: str, *suffixes: str) -> str | None:
    names = (f"{module}{joint}{suffix}" for suffix in suffixes for joint in "._")
    return next((name for name in names if name in source.arrays), None)


def read_matrix(source: TensorFiles, module: str, shape: tuple[int, ...], transposed: bool = False) -> Weight:
    """A matrix or a stack of them, of that shape. If `transposed`, its last two axes are stored swapped."""
    name = weight_name(source, module) or f"{module}.weight"
    data = source.array(name)
    if data.dtype == np.uint32:
        return _packed(source, module, name, shape)
    is_fp8 = data.dtype.name in ("float8_e4m3fn", "float8_e5m2")
    data = data if is_fp8 else source.floats(name)
    source.expect(name, (*shape[:-2], shape[-1], shape[-2]) if transposed else shape)
    if is_fp8:
        return _block_scaled(source, module, name, transposed)
    return Weight.of(data.mT if transposed else data)


def _packed(source: TensorFiles, module: str, name: str, shape: tuple[int, ...]) -> Weight:
    """MLX's encodings. The shapes give the bits and the group, as a config's overrides are named in too many ways."""
    *rows, columns = shape
    scales_name = _companion(source, module, "scales") or f"{module}.scales"
    data, scales = source.array(name), source.array(scales_name)
    source.expect(
        name, (*rows, columns // 8), *((*rows, columns * b // 32) for b in range(1, 9) if not columns * b % 32)
    )
    groupings = [(*rows, columns // group) for group in (64, 8, 16, 32, 128, 256, 512, columns) if not columns % group]
    source.expect(scales_name, *groupings)
    bits, group = 32 * data.shape[-1] // columns, columns // scales.shape[-1]
    if scales.dtype.itemsize == 1:
        mode = next((key for key, mode in MINIFLOATS.items() if (mode.bits, mode.group) == (bits, group)), None)
        if mode is None or scales.dtype not in (np.uint8, MINIFLOATS[mode].scale_type):
            raise source.unsupported(name, f"{bits}-bit floats in groups of {group} with {scales.dtype} scales")
        whole = _companion(source, module, "global_scale") if mode == "nvfp4" else None
        return MinifloatWeight(mode, columns, data, scales.view(np.uint8), None, _per_row(source, whole, rows))
    if bits not in AFFINE_BITS or group not in AFFINE_GROUPS:
        raise source.unsupported(name, f"{bits}-bit affine quantization in groups of {group}")
    biases_name = _companion(source, module, "biases") or f"{module}.biases"
    scales, biases = source.floats(scales_name), source.floats(biases_name)
    source.expect(biases_name, scales.shape)
    if biases.dtype != scales.dtype:
        raise MtpError(f"{source.places[name][0]}: {module}'s scales and biases differ in type; convert it again")
    return Weight(f"affine{bits}", columns, data, scales, biases)


def _per_row(source: TensorFiles, name: str | None, rows: list[int]) -> NDArray[Any] | None:
    """A scale for a whole tensor, or for each of its experts, as a view with one for each row."""
    if name is None:
        return None
    source.expect(name, tuple(rows[:-1]), (), (1,))
    scales = source.floats(name)
    return np.broadcast_to(scales.reshape(-1, *[1] * len(rows)), (*rows, 1))


@cache
def _row_blocks(rows: int, height: int) -> NDArray[np.intp]:
    return np.arange(rows) // height


def _block_scaled(source: TensorFiles, module: str, name: str, transposed: bool) -> Weight:
    """FP8 with a scale for each block, each row, or the whole."""
    scales_name = _companion(source, module, *_BLOCK_SCALES)
    if scales_name is None:
        raise source.unsupported(name, "FP8 without a weight_scale_inv")
    data, scales = source.array(name), source.array(scales_name)
    is_exponent = scales.dtype.name in ("uint8", "float8_e8m0fnu")
    scales = scales.view(MINIFLOATS["mxfp8"].scale_type) if is_exponent else source.floats(scales_name)
    *experts, rows, columns = data.shape
    if scales.shape in (tuple(experts), (*experts, 1)):
        scales = scales.reshape(*experts, 1, 1)
    block, grid = source.fp8_block, scales.shape[-2:]
    usual = (*experts, -(-rows // block[0]), -(-columns // block[1]))
    if scales.shape != usual:
        if scales.shape[:-2] != tuple(experts) or len(grid) < 2 or 0 in grid or rows % grid[0] or columns % grid[1]:
            source.expect(scales_name, usual)
        block = (rows // grid[0], columns // grid[1])
    cache_scales = (f"{owner}.{suffix}" for owner in (module, module.rpartition(".")[0]) for suffix in _CACHE_SCALES)
    source.used.update(cache_scales, filter(None, [_companion(source, module, *_ACTIVATION_SCALES)]))
    if transposed:
        data, scales, block = data.mT, scales.mT, block[::-1]
    row_blocks, width = _row_blocks(data.shape[-2], block[0]), min(block[1], data.shape[-1])
    return BlockScaledWeight("fp8", data.shape[-1], data, scales=scales, row_blocks=row_blocks, block_width=width)
