"""How a KV cache stores its keys and values, and in NumPy, what each type makes of them."""

from functools import cache
from typing import NamedTuple

import numpy as np

from .errors import MtpError
from .weights import FLOAT_TYPES, Floats, round_to

BLOCK = 32
CODE_BITS = {"q8_0": 8, "q4_0": 4, "q4_0r": 4, "turbo4": 4, "turbo3": 3}
ROTATED = {"q4_0r": "q4_0"}  # GGUF's blocks, of vectors that have been through `rotation`
# The positive halves of the Lloyd-Max codebooks for a unit normal.
LEVELS = {
    "turbo3": np.array([0.2451, 0.7560, 1.3439, 2.1519], np.float32),
    "turbo4": np.array([0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326], np.float32),
}
_ALIASES = {"bf16": "bfloat16", "f16": "float16", "fp16": "float16", "f32": "float32", "fp32": "float32"}
_FORCE = ":force"
_MANY_QUERY_HEADS = 6  # to a key head; an error in that key then reaches them all


class KvTypes(NamedTuple):
    keys: str
    values: str

    def __str__(self) -> str:
        return f"{self.keys}/{self.values}"


def canonical_kv_type(text: str) -> str:
    """One spelling for each request: `K/V`, or one type for both, and perhaps `:force`."""
    typed = "".join(str(text).lower().split())
    names = [_ALIASES.get(name, name) for name in typed.removesuffix(_FORCE).split("/")]
    if len(names) > 2 or not set(names) <= {"auto", *FLOAT_TYPES, *CODE_BITS}:
        raise MtpError(
            f"unknown KV type {text!r:.60}; use auto, f16, bf16, f32, {', '.join(CODE_BITS)}, or two of them as K/V"
        )
    return "/".join(dict.fromkeys(names)) + _FORCE * (typed.endswith(_FORCE) and set(names) <= LEVELS.keys())


def resolve_kv_types(request: str, dtype: str, heads_per_key: int, size: int) -> KvTypes:
    request = canonical_kv_type(request)
    names = [dtype if name == "auto" else name for name in request.removesuffix(_FORCE).split("/")]
    keys, values = names[0], names[-1]
    if size % BLOCK and CODE_BITS.keys() & names:
        raise MtpError(f"{request} needs a head size that {BLOCK} divides, and this model's is {size}; drop --kv-type")
    protected = keys == values and keys in LEVELS and heads_per_key >= _MANY_QUERY_HEADS
    return KvTypes("q8_0" if protected and not request.endswith(_FORCE) else keys, values)


def row_bytes(name: str, size: int) -> int:
    """The size of one head's key or value."""
    if name in FLOAT_TYPES:
        return size * FLOAT_TYPES[name].itemsize
    return size * CODE_BITS[name] // 8 + 2 * (1 if name in LEVELS else size // BLOCK)


@cache
def rotation(size: int) -> Floats:
    """An orthonormal matrix for `x @ rotation`: fixed signs, then Walsh-Hadamard over the largest power of two."""
    mixed = np.arange(1, size + 1, dtype=np.uint32) * np.uint32(0x9E3779B1)
    signs = np.where((mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B) >> 31, -1, 1)
    run = size & -size
    hadamard = np.where(np.bitwise_count(np.arange(run)[:, None] & np.arange(run)) % 2, -1, 1) / np.sqrt(run)
    return np.asarray(signs[:, None] * np.kron(np.eye(size // run), hadamard), np.float32)


def as_stored(vectors: Floats, name: str) -> Floats:
    """What reading the cache gives back. The last axis is a head's."""
    if name in FLOAT_TYPES:
        return round_to(vectors, name)
    if name in ROTATED:
        turn = rotation(vectors.shape[-1])
        return as_stored(vectors @ turn, ROTATED[name]) @ turn.T
    if name not in LEVELS:
        import gguf

        kind = gguf.GGMLQuantizationType[name.upper()]
        return np.asarray(gguf.dequantize(gguf.quantize(vectors, kind), kind), np.float32)
    levels, turn = LEVELS[name], rotation(vectors.shape[-1])
    x = vectors @ turn
    energy = (x * x).mean(-1, keepdims=True)
    chosen = levels[(np.abs(x)[..., None] > np.sqrt(energy)[..., None] * (levels[1:] + levels[:-1]) / 2).sum(-1)]
    scale = round_to(np.sqrt(energy / (chosen * chosen).mean(-1, keepdims=True)), "float16")
    return np.asarray(np.where(x < 0, -chosen, chosen) * scale @ turn.T, np.float32)
