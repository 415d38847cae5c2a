"""The fused operations of each back end against the NumPy reference, on awkward sizes."""

import numpy as np
import pytest

from environment import needs_mlx
from mtp_kernels.backends import make_ops
from mtp_kernels.backends.cpu import NativeOps, simd_targets
from mtp_kernels.backends.reference import ReferenceOps
from mtp_kernels.ops import AttentionSpec, GatedDeltaSpec, Mlp, Moe
from mtp_kernels.weights import Weight
from weights import random_weight, relative_error

LIMITS = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


@pytest.fixture(params=[*simd_targets(), pytest.param("mlx", marks=needs_mlx)])
def target(request):
    return request.param


@pytest.fixture(params=list(LIMITS))
def ops(request, target):
    return make_ops("mlx", request.param) if target == "mlx" else NativeOps(request.param, 3, False, target)


def agree(ops, scenario):
    found, wanted = (scenario(each, np.random.default_rng(0)) for each in (ops, ReferenceOps(ops.dtype)))
    return all(relative_error(*pair) < LIMITS[ops.dtype] for pair in zip(found, wanted, strict=True))


def noise(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize(("key_size", "value_size", "taps"), [(32, 64, 4), (24, 40, 2)])
def test_gated_delta_through_prefill_and_rollbacks(ops, tiled, key_size, value_size, taps):
    def scenario(ops, rng):
        channels = 4 * key_size + 6 * value_size
        constants = (noise(rng, channels, taps) / 2, -np.exp(noise(rng, 6)), noise(rng, 6) - 2, noise(rng, value_size))
        state = ops.gated_delta_state(
            ops.gated_delta_layer(GatedDeltaSpec(2, 6, key_size, value_size, tiled, 1e-6, *constants))
        )
        for rows, kept in [(1, None), (9, None), (4, 2), (3, 0), (1, 1), (5, 5), (2, None), (3, 1)]:
            sizes = {"qkv": channels, "z": 6 * value_size, "a": 6, "b": 6}
            inputs = {name: ops.activations(noise(rng, rows, size)) for name, size in sizes.items()}
            yield ops.read_floats(ops.gated_delta(state, **inputs, speculative=kept is not None))
            if kept is not None:
                state.commit(kept)
            yield from ops.read_state(state)

    assert agree(ops, scenario)


@pytest.mark.parametrize(("size", "pairs", "qwen"), [(64, 8, True), (24, 12, False)])
def test_attention_across_pages_and_truncation(ops, size, pairs, qwen):
    def scenario(ops, rng):
        norms = [1 + noise(rng, size) / 4 if qwen else None for _ in "qk"]
        spec = AttentionSpec(10, 2, size, qwen, not qwen, 1e-6, *norms, np.float32(0.5 ** np.arange(1, pairs + 1)))
        cache = ops.kv_cache(ops.attention_layer(spec))
        for rows, queries, dropped in [(1, 1, 0), (250, 3, 0), (11, 11, 7), (3, 3, 0), (262, 9, 1), (1, 1, 0)]:
            k, v = (ops.activations(noise(rng, rows, 2 * size)) for _ in "kv")
            q = ops.activations(noise(rng, queries, 10 * size * (1 + qwen)))
            yield ops.read_floats(ops.attention(cache, q=q, k=k, v=v))
            cache.truncate(cache.length - dropped)
        yield from ops.read_state(cache)

    assert agree(ops, scenario)


@pytest.mark.parametrize("encoding", ["bfloat16", "affine5", "Q4_0"])
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_moe(ops, encoding, rows):
    def scenario(ops, rng):
        def mlp(*experts):
            return Mlp(
                *(ops.matrix(random_weight(rng, encoding, *experts, *s)) for s in ((96, 64), (96, 64), (64, 96)))
            )

        # The router copies inputs, which every back end has rounded alike, so no choice can flip.
        router = ops.matrix(Weight.of(np.eye(7, 64, dtype=np.float32)))
        weights = Moe(3, router, mlp(7), ops.matrix(random_weight(rng, encoding, 1, 64)), mlp())
        x = noise(rng, rows, 64) * (100 if encoding == "Q4_0" else 1)
        x[:, :7] = rng.permuted(np.tile(np.arange(7) / 4, (rows, 1)), axis=1)
        yield ops.read_floats(ops.moe(ops.activations(x), weights))

    assert agree(ops, scenario)
