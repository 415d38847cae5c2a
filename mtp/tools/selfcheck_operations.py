"""Checks of single operations at real models' sizes, for which a GPU has other kernels than for the demo's."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mtp_kernels.backends import BACKENDS
from mtp_kernels.backends.reference import ReferenceOps
from mtp_kernels.kv_types import CODE_BITS, KvTypes
from mtp_kernels.ops import AttentionSpec, GatedDeltaSpec, Ops, Vantage
from mtp_kernels.trees import Tree
from mtp_kernels.weights import FLOAT_TYPES, PACKED_GGUF_TYPES, Floats, Weight

from ..speculation.on_device import DeviceSampling
from ..speculation.sampling import Sampler, Sampling, SharedNoise, Stream

Noise = Callable[..., Any]  # from a shape to float32 values
Scenario = Callable[[Ops, Noise], Iterator[Floats]]
_TREE = Tree([-1, 0, 0, 1, 2, 1])
_LONG = 4096  # rows; Metal attends to this many in two passes
_VOCABULARY = 248_320


def _attention(size: int, stored: str | None, ops: Ops, noise: Noise) -> Iterator[Floats]:
    heads, norms = size // 32, (1 + noise(size) / 4 for _ in "qk")
    frequencies = np.geomspace(1, 1e-6, size // 8, dtype=np.float32)
    types = KvTypes(stored, stored) if stored else None
    spec = AttentionSpec(heads, 1, size, True, False, 1e-6, next(norms), next(norms), frequencies, types)
    cache = ops.kv_cache(ops.attention_layer(spec))
    steps = [(36, 36), (1, 1), (3, 3), (9, 9), *([] if stored else [(_LONG, 1)]), (len(_TREE), len(_TREE))]
    for rows, queries in steps:
        k, v, q = (
            ops.activations(noise(*shape)) for shape in ((rows, size), (rows, size), (queries, 2 * heads * size))
        )
        yield ops.read_floats(ops.attention(cache, q=q, k=k, v=v, tree=_TREE if rows == len(_TREE) else None))


def _shared_window(ops: Ops, noise: Noise) -> Iterator[Floats]:
    """What Gemma 4 adds: wide heads with pairs that stand still, a cache that slides, and another layer's queries."""
    size, window, pair = 512, 40, np.arange(256)
    frequencies = np.where(pair < 64, 1e6 ** (-pair / 256), 0).astype(np.float32)
    spec = AttentionSpec(2, 1, size, False, False, 1e-6, None, None, frequencies, window=window)
    cache, reader = ops.kv_cache(ops.attention_layer(spec)), ops.attention_layer(replace(spec, heads=4))
    for rows, queries in ((300, 1), (1, 1), (len(_TREE), len(_TREE))):
        tree, shapes = _TREE if rows == len(_TREE) else None, ((rows, size), (queries, 2 * size), (queries, 4 * size))
        k, q, shared = (ops.activations(noise(*shape)) for shape in shapes)
        cache.forget(max(0, cache.length - window))
        yield ops.read_floats(ops.attention(cache, q=q, k=k, v=ops.gelu_gate(k, k), tree=tree))
        yield ops.read_floats(ops.recall(reader, cache, shared, tree))
        yield ops.read_floats(ops.recall(reader, cache, shared, Vantage(cache.length, 299)))


def _gated_delta(ops: Ops, noise: Noise) -> Iterator[Floats]:
    size, heads = 128, 2
    widths = {"qkv": (2 + heads) * size, "z": heads * size, "a": heads, "b": heads}
    constants = (noise(widths["qkv"], 4) / 2, -np.exp(noise(heads)), noise(heads) - 2, noise(size))
    state = ops.gated_delta_state(ops.gated_delta_layer(GatedDeltaSpec(1, heads, size, size, False, 1e-6, *constants)))
    for rows, kept in [(12, range(12)), (4, range(2)), (len(_TREE), _TREE.paths[-1]), (1, range(1))]:
        inputs = {name: ops.activations(noise(rows, width)) for name, width in widths.items()}
        tree = _TREE if rows == len(_TREE) else None
        yield ops.read_floats(ops.gated_delta(state, **inputs, speculative=True, tree=tree))
        if tree:
            state.gather(kept)
        state.commit(len(kept))


def _gguf_products(encodings: list[str], ops: Ops, noise: Noise) -> Iterator[Floats]:
    import gguf

    rng, rows, columns = np.random.default_rng(0), 8, 512
    for encoding in encodings:
        count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[encoding]]
        blocks = rng.integers(0, 256, (20 * rows * columns // count, size), np.uint8)
        largest = abs(Weight(encoding, count, blocks).decode()).max(-1)
        tame = blocks[(largest > 0.01) & (largest < 1000)]  # any bytes are a block, but most scales are absurd
        matrix = ops.matrix(Weight(encoding, columns, np.resize(tame, (rows, columns // count * size))))
        yield ops.read_floats(ops.linear(ops.activations(noise(3, columns)), matrix))


def _error(scenario: Scenario, ops: Ops) -> float:
    """The largest relative error among the scenario's results."""

    def results(ops: Ops) -> list[Floats]:
        rng = np.random.default_rng(0)
        with ops.running():
            return list(scenario(ops, lambda *shape: rng.standard_normal(shape, np.float32)))

    pairs = zip(results(ops), results(ReferenceOps(ops.dtype)), strict=True)
    return float(np.max([np.linalg.norm(found - wanted) / np.linalg.norm(wanted) for found, wanted in pairs]))


def _draws_that_differ(ops: Ops) -> float:
    """The share of draws from a real vocabulary that are not the host's."""
    rng, differ = np.random.default_rng(0), []
    for seed, settings in enumerate([Sampling(0.7, top_k=20, top_p=0.95), Sampling(1, top_p=0.9), Sampling(0.8)] * 2):
        logits = 4 * rng.standard_normal((1, _VOCABULARY), np.float32)
        host, device = (Sampler(settings, (Stream, SharedNoise)[seed % 2](seed), _VOCABULARY) for _ in range(2))
        with ops.running():
            found = ops.read_tokens(DeviceSampling(ops, device).draw(ops.activations(logits), [])[0])
        differ.append(found != [host.random.draw(host.distribution(logits[0], []), 0)])
    return float(np.mean(differ))


def operation_errors(ops: Ops, limit: float) -> Iterator[tuple[str, float, float]]:
    """Each check's name, error and limit. What does not depend on the precision is checked in float32."""
    for size in (128, 256):
        yield f"attention, heads of {size}", _error(partial(_attention, size, None), ops), limit
    yield "sliding and shared, heads of 512", _error(_shared_window, ops), limit
    yield "recurrence, heads of 128", _error(_gated_delta, ops), limit
    if ops.dtype != "float32":
        return
    for stored in (*FLOAT_TYPES, *CODE_BITS):
        # A value on a border may round the other way, which with 4 bits moves the result by up to 1%.
        bound = limit if stored == ops.dtype else 1e-2 if CODE_BITS.get(stored, 16) > 4 else 4e-2
        yield f"KV in {stored}", _error(partial(_attention, 256, stored), ops), bound
    packed = [name for name in PACKED_GGUF_TYPES if name in BACKENDS[ops.name].packed_types]
    yield "GGUF's types", _error(partial(_gguf_products, packed), ops), limit
    if ops.sampler:
        yield "draws from a large vocabulary", _draws_that_differ(ops), 0
