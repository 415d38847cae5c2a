"""GGUF's blocks in MLX's own packed layouts. The codes are moved, on the device, and never rounded again."""

import operator
from collections.abc import Callable
from functools import reduce

import mlx.core as mx

from ...ops import Array
from . import CARRIED

Unpacked = tuple[Array, Array, Array]  # for each block, its codes, and its groups' float32 scales and biases


def _half(blocks: Array, at: int) -> Array:
    return blocks[:, at : at + 2].view(mx.float16).astype(mx.float32)


def _fields(data: Array, bits: int, run: int) -> Array:
    """Splits bytes into fields. Each run of bytes gives all its lowest fields first, then the next lowest."""
    shifts = mx.arange(0, 8, bits, dtype=mx.uint8)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & 2**bits - 1).reshape(len(data), -1)


def _centred(codes: Array, scales: Array, zero: int) -> Unpacked:
    return codes, scales, -zero * scales


def _five_bits(data: Array) -> Array:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4


def _scaled_by_eighths(codes: Array, blocks: Array) -> Unpacked:
    """Q4_K and Q5_K: twelve bytes hold six bits of scale and six of minimum for each of eight groups."""
    first, second, rest = mx.split(blocks[:, 4:16], 3, axis=1)
    scales = mx.concatenate([first & 63, rest & 15 | first >> 6 << 4], axis=1)
    minima = mx.concatenate([second & 63, rest >> 4 | second >> 6 << 4], axis=1)
    return codes, _half(blocks, 0) * scales, -_half(blocks, 2) * minima


def _q2_k(blocks: Array) -> Unpacked:
    both = blocks[:, :16]
    return _fields(blocks[:, 16:80], 2, 32), _half(blocks, 80) * (both & 15), -_half(blocks, 82) * (both >> 4)


def _q3_k(blocks: Array) -> Unpacked:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return _centred(codes, _half(blocks, 108) * (scales.astype(mx.float32) - 32), 4)


def _q6_k(blocks: Array) -> Unpacked:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _centred(codes, _half(blocks, 208) * blocks[:, 192:208].view(mx.int8), 32)


def _levels(data: Array) -> Array:
    from gguf.quants import IQ4_NL

    return mx.array([level + 128 for level in IQ4_NL.kvalues], mx.uint8)[_fields(data, 4, 16)]


def _iq4_xs(blocks: Array) -> Unpacked:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return _centred(_levels(blocks[:, 8:]), _half(blocks, 0) * (scales.astype(mx.float32) - 32), 128)


# A block's size in bytes, and how to read it.
_READERS: dict[str, tuple[int, Callable[[Array], Unpacked]]] = {
    "Q4_0": (18, lambda b: _centred(_fields(b[:, 2:], 4, 16), _half(b, 0), 8)),
    "Q4_1": (20, lambda b: (_fields(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))),
    "Q5_0": (22, lambda b: _centred(_five_bits(b[:, 2:]), _half(b, 0), 16)),
    "Q5_1": (24, lambda b: (_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2))),
    "Q8_0": (34, lambda b: _centred(b[:, 2:] ^ 128, _half(b, 0), 128)),
    "Q2_K": (84, _q2_k),
    "Q3_K": (110, _q3_k),
    "Q4_K": (144, lambda b: _scaled_by_eighths(_fields(b[:, 16:], 4, 32), b)),
    "Q5_K": (176, lambda b: _scaled_by_eighths(_fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4, b)),
    "Q6_K": (210, _q6_k),
    "IQ4_NL": (18, lambda b: _centred(_levels(b[:, 2:]), _half(b, 0), 128)),
    "IQ4_XS": (136, _iq4_xs),
}


def _packed(codes: Array, bits: int) -> Array:
    """Codes as one little-endian stream of bits, in which eight of them fill `bits` bytes."""
    eight, filled = mx.split(codes.reshape(-1, 8), 8, axis=1), []
    for byte in range(bits):
        starts = [(code, place * bits - 8 * byte) for place, code in enumerate(eight)]
        within = [code << start if start >= 0 else code >> -start for code, start in starts if -bits < start < 8]
        filled.append(reduce(operator.or_, within))
    return mx.concatenate(filled, axis=1)


def carried(encoding: str, data: Array, dtype: mx.Dtype) -> list[Array]:
    """A weight's bytes as codes, scales and biases. With groups of 16: the even ones' two, then the odd ones'."""
    layout, rows = CARRIED[encoding], data.shape[:-1]
    size, read = _READERS[encoding]
    codes, scales, biases = read(data.reshape(-1, size))
    floats = [array.astype(dtype).reshape(*rows, -1) for array in (scales, biases)]
    if layout.group == 16:
        floats = [mx.contiguous(array[..., parity::2]) for parity in (0, 1) for array in floats]
    return [_packed(codes, layout.bits).reshape(*rows, -1).view(mx.uint32), *floats]


def as_mxfp4(data: Array) -> list[Array]:
    """The bytes of GGUF's MXFP4 as the codes and scales of MLX's."""
    blocks, rows = data.reshape(-1, 17), data.shape[:-1]
    codes = _packed(_fields(blocks[:, 1:], 4, 16), 4)
    return [codes.reshape(*rows, -1).view(mx.uint32), mx.contiguous(blocks[:, 0].reshape(*rows, -1))]
