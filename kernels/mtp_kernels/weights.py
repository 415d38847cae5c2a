"""Weights as a checkpoint stores them, and their plain NumPy decoding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}
AFFINE_BITS = (2, 3, 4, 5, 6, 8)
AFFINE_GROUPS = (32, 64, 128)
PACKED_GGUF_TYPES = (  # those with native kernels
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4"),
    *("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
)


class Minifloat(NamedTuple):
    """One of MLX's modes whose codes and scales are both small floats."""

    bits: int
    group: int
    code_type: Any
    scale_type: Any


MINIFLOATS = {
    "mxfp4": Minifloat(4, 32, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu),
    "mxfp8": Minifloat(8, 32, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu),
    "nvfp4": Minifloat(4, 16, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn),
}


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor whose last axis may be packed. The arrays are usually views of a mapped file."""

    encoding: str  # a key of FLOAT_TYPES, "affine2" to "affine8", a GGUF type such as "Q4_K", or a subclass's
    columns: int
    data: NDArray[Any]
    scales: NDArray[Any] | None = None  # [..., columns / group]; GGUF types keep theirs in `data`
    biases: NDArray[Any] | None = None  # affine only

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Weight":
        return cls(values.dtype.name, values.shape[-1], values)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.columns)

    @property
    def is_float(self) -> bool:
        return self.encoding in FLOAT_TYPES

    @property
    def bits(self) -> int:
        return int(self.encoding.removeprefix("affine"))

    @property
    def group(self) -> int:
        """The size of an affine weight's groups, or 0 for any other."""
        return 0 if self.biases is None else self.columns // self.biases.shape[-1]

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [array for array in (self.data, self.scales, self.biases) if array is not None]

    def with_arrays(self, arrays: Sequence[NDArray[Any]]) -> "Weight":
        """The same kind of weight over other `arrays`."""
        return replace(self, **dict(zip(("data", "scales", "biases"), arrays, strict=False)))  # type: ignore[arg-type]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def __getitem__(self, index: Any) -> "Weight":
        """Indexes any axes but the last."""
        return self.with_arrays([array[index] for array in self.arrays])

    def decode(self) -> Floats:
        if self.is_float:
            return self.data.astype(np.float32)
        packed = np.ascontiguousarray(self.data).view(np.uint8)
        if self.scales is None or self.biases is None:
            import gguf

            with np.errstate(all="ignore"):
                return np.asarray(gguf.dequantize(packed, gguf.GGMLQuantizationType[self.encoding]), np.float32)
        # Eight codes fill `bits` bytes, so each eight are read as one little-endian integer.
        eights = np.zeros((packed.size // self.bits, 8), np.uint8)
        eights[:, : self.bits] = packed.reshape(-1, self.bits)
        codes = eights.view("<u8") >> np.arange(0, 8 * self.bits, self.bits, dtype=np.uint64) & (2**self.bits - 1)
        groups = codes.astype(np.float32).reshape(*self.scales.shape, self.group)
        values = groups * self.scales.astype(np.float32)[..., None] + self.biases.astype(np.float32)[..., None]
        return np.asarray(values.reshape(self.shape), np.float32)

    def expand(self, dtype: str) -> NDArray[Any]:
        """Decodes to `dtype` a few rows at a time, needing little memory beyond the result."""
        result = np.empty(self.shape, FLOAT_TYPES[dtype])
        for rows in self.row_slices():
            with np.errstate(over="ignore"):
                result[rows] = self[rows].decode()
        return result

    def row_slices(self, values: int = 2**22) -> list[slice]:
        """Cuts the first axis into parts of about `values` weights."""
        step = max(1, values // math.prod(self.shape[1:]))
        return [slice(start, start + step) for start in range(0, self.shape[0], step)]


@cache
def _byte_values(kind: Any) -> Floats:
    """What each byte stands for in a float type of 8 bits, or as two of 4 bits, the low one first."""
    codes = np.arange(256, dtype=np.uint8)
    pairs = np.stack([codes & 15, codes >> 4], -1)
    return np.asarray((pairs if kind == ml_dtypes.float4_e2m1fn else codes).view(kind), np.float32)


@cache
def _widened_fours() -> NDArray[np.uint64]:
    """For each four 4-bit floats, the four 5-bit codes of `as_affine`."""
    values = _byte_values(ml_dtypes.float4_e2m1fn)[np.arange(2**16, dtype="<u2").view(np.uint8)].reshape(-1, 4)
    return np.asarray((2 * values + 12).astype(np.uint64) @ (32 ** np.arange(4, dtype=np.uint64)))


@dataclass(frozen=True, eq=False)
class MinifloatWeight(Weight):
    """A weight in one of MINIFLOATS: codes packed into uint32, and a byte of scale for each group."""

    scales: NDArray[Any]
    global_scale: NDArray[Any] | None = None  # nvfp4's, broadcast to [..., rows, 1]

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [self.data, self.scales] + ([] if self.global_scale is None else [self.global_scale])

    def with_arrays(self, arrays: Sequence[NDArray[Any]]) -> Weight:
        return replace(self, data=arrays[0], scales=arrays[1], global_scale=arrays[2] if arrays[2:] else None)

    @property
    def gains(self) -> Floats | None:
        """What multiplies each row. A global scale is the value of the largest code, 6, at the largest scale, 448."""
        return None if self.global_scale is None else self.global_scale.astype(np.float32) / np.float32(6 * 448)

    def decode(self) -> Floats:
        mode, gains = MINIFLOATS[self.encoding], self.gains
        values = _byte_values(mode.code_type).take(np.ascontiguousarray(self.data).view(np.uint8), 0)
        scales = _byte_values(mode.scale_type)[self.scales]
        with np.errstate(all="ignore"):
            scales = scales if gains is None else scales * gains
            return np.asarray(values.reshape(*scales.shape, mode.group) * scales[..., None]).reshape(self.shape)

    def as_affine(self) -> Weight:
        """mxfp4's very values in 5-bit affine: they are whole numbers of half scales, from -12 to 12."""
        assert self.encoding == "mxfp4"
        data = np.empty((*self.shape[:-1], self.columns // 8, 5), np.uint8)
        for rows in self.row_slices():
            fours = _widened_fours().take(np.ascontiguousarray(self.data[rows]).view(np.uint16))
            data[rows] = (fours[..., ::2] | fours[..., 1::2] << 20)[..., None].view(np.uint8)[..., :5]
        with np.errstate(over="ignore"):
            steps = _byte_values(MINIFLOATS["mxfp4"].scale_type) / 2
            scales, biases = ((steps * n).astype(FLOAT_TYPES["bfloat16"])[self.scales] for n in (1, -12))
        return Weight("affine5", self.columns, data.reshape(*self.shape[:-1], -1).view(np.uint32), scales, biases)


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockScaledWeight(Weight):
    """FP8 values, with a scale for each block of rows and columns. The last blocks may be cut short."""

    scales: NDArray[Any]  # [..., blocks down, blocks across]
    row_blocks: NDArray[np.intp]  # which row of the scales each row has
    block_width: int

    def __getitem__(self, index: Any) -> Weight:
        *outer, rows = (*(index if isinstance(index, tuple) else [index]), slice(None))[: self.data.ndim - 1]
        return replace(self, data=self.data[index], scales=self.scales[tuple(outer)], row_blocks=self.row_blocks[rows])

    def decode(self) -> Floats:
        scales = self.scales[..., self.row_blocks, :].astype(np.float32).repeat(self.block_width, -1)
        with np.errstate(all="ignore"):
            return _byte_values(self.data.dtype).take(self.data.view(np.uint8)) * scales[..., : self.columns]


# A layer's experts: one [experts, rows, columns] weight, or a matrix for each.
Stack = Weight | Sequence[Weight]


def parts(stack: Stack) -> Sequence[Weight]:
    """The separately stored weights of a stack."""
    return [stack] if isinstance(stack, Weight) else stack


def matrices(stack: Stack) -> list[Weight]:
    """A stack as two-dimensional weights."""
    if isinstance(stack, Weight):
        return [stack[i] for i in range(stack.shape[0])] if len(stack.shape) == 3 else [stack]
    return list(stack)


def round_to(values: NDArray[Any], dtype: str) -> Floats:
    """Float32 values that `dtype` can hold exactly. Overflow gives infinity."""
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(FLOAT_TYPES[dtype], copy=False).astype(np.float32, copy=False)
