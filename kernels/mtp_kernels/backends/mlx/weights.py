"""Weights on the MLX device, and their products."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ...ops import Array
from ...weights import MINIFLOATS, MinifloatWeight, Stack, Weight, parts
from . import CARRIED
from .gguf_blocks import as_mxfp4, carried

Release = Callable[[NDArray[Any]], None]  # is told of each array that has been copied
_PIECE = 2**22  # weights that are copied at a time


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

    @cached_property
    def _arguments(self) -> tuple[Any, ...]:
        """Those of `quantized_matmul`, in order. A token takes hundreds of products, and keywords are slow to pass."""
        codes, scales, biases = [*self.arrays, None][:3]
        layout = self.layout
        return codes, scales, biases, True, layout.get("group_size"), layout.get("bits"), layout.get("mode", "affine")

    def times(self, x: Array) -> Array:
        return mx.quantized_matmul(x, *self._arguments)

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


@dataclass(frozen=True)
class HalvedMatrix:
    """Affine in groups of 16, which MLX lacks. Two matrices share the codes, each right in every other 16."""

    even: PackedMatrix
    odd: PackedMatrix
    is_even: Array  # [columns]

    def rows(self, ids: Array) -> Array:
        return mx.where(self.is_even, self.even.rows(ids), self.odd.rows(ids))

    def times(self, x: Array) -> Array:
        even = x * self.is_even
        return self.even.times(even) + self.odd.times(x - even)

    def gather_times(self, x: Array, experts: Array, is_sorted: bool) -> Array:
        even = x * self.is_even
        return self.even.gather_times(even, experts, is_sorted) + self.odd.gather_times(x - even, experts, is_sorted)


Matrix = FloatMatrix | PackedMatrix | GainedMatrix | HalvedMatrix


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
    if weight.encoding in CARRIED:
        return carried(weight.encoding, upload(weight.data), target)
    if weight.encoding == "MXFP4":
        return as_mxfp4(upload(weight.data))
    if weight.scales is not None and weight.biases is not None:
        return [upload(weight.data), upload(weight.scales).astype(target), upload(weight.biases).astype(target)]
    return [upload(weight.data if weight.is_float else weight.expand(dtype)).astype(target)]


def _kind(weight: Weight) -> tuple[str, int, int] | None:
    """What packed weights must share to be stacked. None for those that are floats on the device."""
    is_packed = weight.group or weight.encoding in (*MINIFLOATS, *CARRIED, "MXFP4")
    return (weight.encoding, weight.group, len(weight.arrays)) if is_packed else None


def _copied(stack: Stack, dtype: str, release: Release | None) -> list[Array]:
    """The stack's arrays on the device. They go a piece at a time, so that little is ever in memory twice."""
    count, *each = stack.shape if isinstance(stack, Weight) else (len(stack), *stack[0].shape)
    step, whole = max(1, _PIECE // math.prod(each)), list[Array]()
    for start in range(0, count, step):
        piece = stack[start : start + step]
        if isinstance(piece, Weight):
            arrays = _arrays(piece, dtype)
        else:
            arrays = [mx.stack(list(same)) for same in zip(*(_arrays(part, dtype) for part in piece), strict=True)]
        if step >= count:
            whole = arrays
        else:
            whole = whole or [mx.zeros((count, *array.shape[1:]), array.dtype) for array in arrays]
            for held, array in zip(whole, arrays, strict=True):
                held[start : start + step] = array
        mx.eval(whole)
        if release:
            for stored in (array for part in parts(piece) for array in part.arrays):
                release(stored)
    return whole


def _carried_matrix(weight: Weight, arrays: list[Array], dtype: mx.Dtype) -> Matrix:
    layout = {"bits": CARRIED[weight.encoding].bits, "group_size": 32}
    packed = PackedMatrix(arrays[:3], layout, dtype)
    if not arrays[3:]:
        return packed
    is_even = mx.array(np.arange(weight.columns) % 32 < 16)
    return HalvedMatrix(packed, PackedMatrix([arrays[0], *arrays[3:]], layout, dtype), is_even)


def _uniform(stack: Stack, dtype: str, release: Release | None) -> Matrix:
    first, arrays = parts(stack)[0], _copied(stack, dtype, release)
    if first.encoding in CARRIED:
        return _carried_matrix(first, arrays, getattr(mx, dtype))
    if first.group:
        return PackedMatrix(arrays, {"bits": first.bits, "group_size": first.group}, getattr(mx, dtype))
    if _kind(first) is None:
        return FloatMatrix(arrays[0])
    packed = PackedMatrix(arrays[:2], {"mode": first.encoding.lower()}, getattr(mx, dtype))
    return GainedMatrix(packed, arrays[2]) if arrays[2:] else packed


def device_matrix(stack: Stack, dtype: str, release: Release | None = None) -> Matrix | MixedExperts:
    weights = parts(stack)
    kinds = [_kind(weight) for weight in weights]
    if len(set(kinds)) == 1:
        return _uniform(stack, dtype, release)
    stacks = []
    for kind in dict.fromkeys(kinds):
        members = [expert for expert, other in enumerate(kinds) if other == kind]
        places = np.full(len(kinds), -1, np.int32)
        places[members] = range(len(members))
        stacks.append((_uniform([weights[expert] for expert in members], dtype, release), mx.array(places)))
    return MixedExperts(stacks)
