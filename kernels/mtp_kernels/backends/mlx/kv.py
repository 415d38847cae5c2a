"""Keys or values on MLX, as floats or packed."""

import copy
from collections.abc import Sequence

import mlx.core as mx

from ...kv_types import BLOCK, CODE_BITS, LEVELS, ROTATED, rotation
from ...ops import Array

_STEP = 256  # rows


def whole_steps(rows: int) -> int:
    """That many rows, rounded up. MLX can reuse a freed buffer only for an array that is no larger."""
    return rows + -rows % _STEP


def steps_within(rows: int) -> int:
    """That many rows, rounded down."""
    return rows - rows % _STEP


def _bit_stream(codes: Array, bits: int) -> Array:
    """Whole numbers, packed along the last axis as `mx.dequantize` reads them."""
    stream = (codes.astype(mx.uint32)[..., None] >> mx.arange(bits, dtype=mx.uint32)) & 1
    return (stream.reshape(*codes.shape[:-1], -1, 32) << mx.arange(32, dtype=mx.uint32)).sum(-1)


class FloatCodec:
    has_products = False  # MLX multiplies by it without decoding it
    _rotation: Array | None = None

    def __init__(self, name: str) -> None:
        self._type = getattr(mx, name)

    def rotate(self, x: Array, back: bool = False) -> Array:
        """Turns vectors into the space that `decode` gives vectors in."""
        return x if self._rotation is None else x @ (self._rotation.T if back else self._rotation)

    def encode(self, x: Array) -> list[Array]:
        return [x.astype(self._type)]

    def decode(self, arrays: list[Array], dtype: mx.Dtype) -> Array:
        return arrays[0].astype(dtype)

    def product(self, x: Array, arrays: list[Array], dtype: mx.Dtype, *, transpose: bool) -> Array:
        """x times the stored vectors, in `dtype` or wider."""
        vectors = self.decode(arrays, dtype)
        return x.astype(dtype) @ (vectors.swapaxes(-1, -2) if transpose else vectors)


class _BlockCodec(FloatCodec):
    """GGUF's q8_0 or q4_0, rotated or not."""

    has_products = True

    def __init__(self, name: str, size: int) -> None:
        self._rotation = mx.array(rotation(size)) if name in ROTATED else None
        self._bits = CODE_BITS[name]
        self._zero = 2 ** (self._bits - 1)

    def encode(self, x: Array) -> list[Array]:
        blocks = self.rotate(x).astype(mx.float32).reshape(*x.shape[:-1], -1, BLOCK)
        extreme = mx.take_along_axis(blocks, blocks.abs().argmax(-1, keepdims=True), -1)
        scales = extreme.abs() / 127 if self._bits == 8 else extreme / -8
        units = blocks * mx.where(scales == 0, 0, 1 / scales)
        codes = mx.sign(units) * mx.floor(units.abs() + 0.5) + 128 if self._bits == 8 else mx.floor(units + 8.5)
        codes = mx.clip(codes, 0, 2**self._bits - 1).reshape(x.shape)
        return [_bit_stream(codes, self._bits), scales[..., 0].astype(mx.float16)]

    def _affine(self, arrays: list[Array]) -> list[Array]:
        scales = arrays[1].astype(mx.float32)
        return [arrays[0], scales, -self._zero * scales]

    def decode(self, arrays: list[Array], dtype: mx.Dtype) -> Array:
        return mx.dequantize(*self._affine(arrays), group_size=BLOCK, bits=self._bits).astype(dtype)

    def product(self, x: Array, arrays: list[Array], dtype: mx.Dtype, *, transpose: bool) -> Array:
        return mx.quantized_matmul(x, *self._affine(arrays), transpose=transpose, group_size=BLOCK, bits=self._bits)


class _TurboCodec(FloatCodec):
    def __init__(self, name: str, size: int) -> None:
        levels = LEVELS[name]
        self._bits = CODE_BITS[name]
        self._borders = mx.array((levels[1:] + levels[:-1]) / 2)
        self._codebook = mx.array([*levels.tolist(), *(-levels).tolist()])
        self._rotation = mx.array(rotation(size))

    def encode(self, x: Array) -> list[Array]:
        x = self.rotate(x)
        energy = x.square().mean(-1, keepdims=True)
        levels = (x.abs()[..., None] > energy.sqrt()[..., None] * self._borders).sum(-1)
        scales = (energy / self._codebook[levels].square().mean(-1, keepdims=True)).sqrt()
        return [_bit_stream(levels + (x < 0) * 2 ** (self._bits - 1), self._bits), scales.astype(mx.float16)]

    def decode(self, arrays: list[Array], dtype: mx.Dtype) -> Array:
        codes, scales = arrays
        ones = mx.ones((*codes.shape[:-1], codes.shape[-1] // self._bits), mx.float16)
        indices = mx.dequantize(codes, ones, 0 * ones, group_size=BLOCK, bits=self._bits)
        return self._codebook.astype(dtype)[indices.astype(mx.uint8)] * scales.astype(dtype)


def codec(name: str, size: int) -> FloatCodec:
    return (
        _TurboCodec(name, size)
        if name in LEVELS
        else _BlockCodec(name, size)
        if name in CODE_BITS
        else FloatCodec(name)
    )


class Store:
    """[1, heads, capacity, ...] arrays. They grow by an eighth, so that copying stays a small share of the work."""

    def __init__(self, codec: FloatCodec) -> None:
        self.codec = codec
        self.arrays: list[Array] = []

    def write(self, start: int, x: Array) -> None:
        end, encoded = start + x.shape[2], self.codec.encode(x)
        self.arrays = self.arrays or [new[:, :, :0] for new in encoded]
        for index, new in enumerate(encoded):
            held = self.arrays[index]
            if end > held.shape[2]:
                more = max(end - held.shape[2], end // 8)
                room = mx.zeros((*new.shape[:2], whole_steps(more), new.shape[3]), new.dtype)
                self.arrays[index] = held = mx.concatenate([held, room], axis=2)
            held[:, :, start:end] = new

    def gather(self, start: int, path: Sequence[int]) -> None:
        slots = mx.array([start + row for row in path])
        for held in self.arrays:
            held[:, :, start : start + len(path)] = held[:, :, slots]

    def drop(self, rows: int) -> None:
        """Frees the first rows, which are whole steps."""
        self.arrays = [mx.contiguous(array[:, :, rows:]) for array in self.arrays]

    def first(self, rows: int) -> list[Array]:
        return [array[:, :, :rows] for array in self.arrays]

    def read(self, end: int, dtype: mx.Dtype = mx.float32) -> Array:
        """The first `end` vectors. If they must be converted, whole steps of them are."""
        if self.arrays[0].dtype == dtype:
            return self.arrays[0][:, :, :end]
        return self.codec.decode(self.first(whole_steps(end)), dtype)[:, :, :end]

    def copy(self) -> "Store":
        """A copy with arrays of its own, as `write` changes them in place."""
        other = copy.copy(self)
        other.arrays = [array[...] for array in self.arrays]
        return other
