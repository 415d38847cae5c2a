"""Weights on the MLX device, and their products."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ...ops import Array
from ...weights import MINIFLOATS, MinifloatWeight, Stack, Weight, parts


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
class PackedMatrix:
    arrays: list[Array]  # codes, scales, and biases if it is affine
    layout: dict[str, Any]
    dtype: mx.Dtype

    def rows(self, ids: Array) -> Array:
        return mx.dequantize(*(array[ids] for array in self.arrays), **self.layout, dtype=self.dtype)

    def times(self, x: Array) -> Array:
        return mx.quantized_matmul(x, *self.arrays, transpose=True, **self.layout)

    def gather_times(self, x: Array, experts: Array, is_sorted: bool) -> Array:
        return mx.gather_qmm(
            x, *self.arrays, rhs_indices=experts, transpose=True, sorted_indices=is_sorted, **self.layout
        )


@dataclass(frozen=True)
class GainedMatrix:
    """nvfp4 with a global scale, which MLX's products take only for experts, and only on a GPU."""

    packed: PackedMatrix
    gains: Array  # [..., rows]

    @staticmethod
    def _wide(x: Array) -> Array:
        return x.astype(mx.float32) if x.dtype == mx.float16 else x  # a product would overflow before its gain

    def rows(self, ids: Array) -> Array:
        return (self.packed.rows(ids) * self.gains[ids][..., None]).astype(self.packed.dtype)

    def times(self, x: Array) -> Array:
        return (self.packed.times(self._wide(x)) * self.gains).astype(x.dtype)

    def gather_times(self, x: Array, experts: Array, is_sorted: bool) -> Array:
        products = self.packed.gather_times(self._wide(x), experts, is_sorted)
        return (products * self.gains[experts][..., None, :]).astype(x.dtype)


Matrix = FloatMatrix | PackedMatrix | GainedMatrix


@dataclass(frozen=True)
class MixedExperts:
    """Experts that differ in encoding. Each kind has a stack, and each expert's place in it, or -1."""

    kinds: list[tuple[Matrix, Array]]

    def gather_times(self, x: Array, experts: Array, is_sorted: bool) -> Array:
        result = mx.zeros((), x.dtype)
        for stack, places in self.kinds:
            chosen = places[experts]
            products = stack.gather_times(x, mx.maximum(chosen, 0), False)
            result = mx.where(chosen[..., None, None] < 0, result, products)
        return result


def _arrays(weight: Weight, dtype: str) -> list[Array]:
    """The weight's arrays on the device. Floats are cast, as MLX would silently promote a mix of types to float32."""
    target = getattr(mx, dtype)
    if isinstance(weight, MinifloatWeight):
        gains = weight.gains
        return [upload(weight.data), upload(weight.scales)] + ([] if gains is None else [upload(gains[..., 0])])
    if weight.scales is not None and weight.biases is not None:
        return [upload(weight.data), upload(weight.scales).astype(target), upload(weight.biases).astype(target)]
    return [upload(weight.data if weight.is_float else weight.expand(dtype)).astype(target)]


def _kind(weight: Weight) -> tuple[str, int, int] | None:
    """What packed weights must share to be stacked. None for those that are floats on the device."""
    is_packed = weight.group or weight.encoding in MINIFLOATS
    return (weight.encoding, weight.group, len(weight.arrays)) if is_packed else None


def _uniform(stack: Stack, dtype: str) -> Matrix:
    first = parts(stack)[0]
    if isinstance(stack, Weight):
        arrays = _arrays(stack, dtype)
    else:
        arrays = [mx.stack(list(same)) for same in zip(*(_arrays(part, dtype) for part in stack), strict=True)]
    mx.eval(arrays)
    if first.group:
        return PackedMatrix(arrays, {"bits": first.bits, "group_size": first.group}, getattr(mx, dtype))
    if first.encoding not in MINIFLOATS:
        return FloatMatrix(arrays[0])
    packed = PackedMatrix(arrays[:2], {"mode": first.encoding}, getattr(mx, dtype))
    return GainedMatrix(packed, arrays[2]) if arrays[2:] else packed


def device_matrix(stack: Stack, dtype: str) -> Matrix | MixedExperts:
    weights = parts(stack)
    kinds = [_kind(weight) for weight in weights]
    if len(set(kinds)) == 1:
        return _uniform(stack, dtype)
    stacks = []
    for kind in dict.fromkeys(kinds):
        members = [expert for expert, other in enumerate(kinds) if other == kind]
        places = np.full(len(kinds), -1, np.int32)
        places[members] = range(len(members))
        stacks.append((_uniform([weights[expert] for expert in members], dtype), mx.array(places)))
    return MixedExperts(stacks)
