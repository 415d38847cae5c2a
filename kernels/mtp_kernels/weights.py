"""Weights as a checkpoint stores them, and their plain NumPy decoding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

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
PACKED_GGUF_TYPES = ("Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")  # those with native kernels


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor whose last axis may be packed. The arrays are usually views of a mapped file."""

    encoding: str  # a key of FLOAT_TYPES, "affine2" to "affine8", or a GGUF type such as "Q4_K"
    columns: int
    data: NDArray[Any]
    scales: NDArray[Any] | None = None  # affine only, as are the biases: [..., columns / group]
    biases: NDArray[Any] | None = None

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
        return 0 if self.scales is None else self.columns // self.scales.shape[-1]

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [array for array in (self.data, self.scales, self.biases) if array is not None]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def __getitem__(self, index: Any) -> "Weight":
        """Indexes any axes but the last."""
        if self.scales is None or self.biases is None:
            return replace(self, data=self.data[index])
        return replace(self, data=self.data[index], scales=self.scales[index], biases=self.biases[index])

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
