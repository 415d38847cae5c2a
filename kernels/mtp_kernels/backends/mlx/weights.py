"""Weights on the MLX device, and their products."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ...errors import MtpError
from ...ops import Array
from ...weights import Stack, Weight, parts


def upload(values: NDArray[Any]) -> Array:
    values = np.ascontiguousarray(values)
    return mx.array(values.view(np.uint16)).view(mx.bfloat16) if values.dtype.name == "bfloat16" else mx.array(values)


@dataclass(frozen=True)
class FloatMatrix:
    weight: Array

    def rows(self, ids: Array) -> Array:
        return self.weight[ids]

    def times(self, x: Array) -> Array:
        return x @ self.weight.T

    def gather_times(self, x: Array, experts: Array, is_sorted: bool) -> Array:
        weight = self.weight
        if mx.default_device() == mx.cpu and weight.dtype != mx.float32:  # its gather_mm takes only float32
            if experts.size < weight.shape[0]:
                weight, experts = weight[experts.flatten()], mx.arange(experts.size).reshape(experts.shape)
            return (
                FloatMatrix(weight.astype(mx.float32))
                .gather_times(x.astype(mx.float32), experts, False)
                .astype(x.dtype)
            )
        return mx.gather_mm(x, weight.swapaxes(-1, -2), rhs_indices=experts, sorted_indices=is_sorted)


@dataclass(frozen=True)
class AffineMatrix:
    arrays: list[Array]  # codes, scales, biases
    layout: dict[str, int]

    def rows(self, ids: Array) -> Array:
        return mx.dequantize(*(array[ids] for array in self.arrays), **self.layout)

    def times(self, x: Array) -> Array:
        return mx.quantized_matmul(x, *self.arrays, transpose=True, **self.layout)

    def gather_times(self, x: Array, experts: Array, is_sorted: bool) -> Array:
        return mx.gather_qmm(
            x, *self.arrays, rhs_indices=experts, transpose=True, sorted_indices=is_sorted, **self.layout
        )


def _arrays(weight: Weight, dtype: str) -> list[Array]:
    """The weight's arrays on the device. Floats are cast, as MLX would silently promote a mix of types to float32."""
    target = getattr(mx, dtype)
    if weight.scales is not None and weight.biases is not None:
        return [upload(weight.data), upload(weight.scales).astype(target), upload(weight.biases).astype(target)]
    return [upload(weight.data if weight.is_float else weight.expand(dtype)).astype(target)]


def device_matrix(stack: Stack, dtype: str) -> FloatMatrix | AffineMatrix:
    first = parts(stack)[0]
    if isinstance(stack, Weight):
        arrays = _arrays(stack, dtype)
    elif len({part.group and (part.bits, part.group) for part in stack}) > 1:
        raise MtpError("a layer's experts are quantized differently from each other; use --backend cpu")
    else:
        arrays = [mx.stack(list(same)) for same in zip(*(_arrays(part, dtype) for part in stack), strict=True)]
    mx.eval(arrays)
    return (
        AffineMatrix(arrays, {"bits": first.bits, "group_size": first.group}) if first.group else FloatMatrix(arrays[0])
    )
