"""The fused operations of each back end against the NumPy reference, on awkward sizes."""

from dataclasses import replace

import numpy as np
import pytest

from environment import needs_mlx
from mtp_kernels.backends import make_ops
from mtp_kernels.backends.cpu import NativeOps, simd_targets
from mtp_kernels.backends.reference import ReferenceOps
from mtp_kernels.kv_types import KvTypes
from mtp_kernels.ops import AttentionSpec, GatedDeltaSpec, Mlp, Moe
from mtp_kernels.trees import Tree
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
        for rows, kept in [(1, None), (9, None), (4, 2), (3, 0), (1, 1), (5, 5), (2, None), (11, 10), (3, 1)]:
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


@pytest.mark.parametrize(("window", "causal"), [(0, False), (7, True), (300, True), (5, False)])
def test_attention_with_a_window_or_a_whole_block_is_torch_s(target, window, causal):
    torch = pytest.importorskip("torch")
    ops = make_ops("mlx", "float32") if target == "mlx" else NativeOps("float32", 3, False, target)
    rng, spec = np.random.default_rng(0), AttentionSpec(4, 2, 16, False, False, 1e-6, None, None, np.float32([1e-30]))
    q, k, v = noise(rng, 20, 64), noise(rng, 520, 32), noise(rng, 520, 32)
    distances = torch.arange(500, 520)[:, None] - torch.arange(520)
    mask = (distances.abs() < (window or 520)) & ((distances >= 0) | (not causal))
    heads = [torch.tensor(x).unflatten(1, (-1, 16)).transpose(0, 1) for x in (q, k, v)]
    wanted = torch.nn.functional.scaled_dot_product_attention(*heads, mask, enable_gqa=True).transpose(0, 1).flatten(1)
    for each in (ops, ReferenceOps()):
        cache = each.kv_cache(each.attention_layer(replace(spec, window=window, causal=causal)))
        each.attention(cache, q=None, k=each.activations(k[:500]), v=each.activations(v[:500]))
        found = each.attention(cache, q=each.activations(q), k=each.activations(k[500:]), v=each.activations(v[500:]))
        assert relative_error(each.read_floats(found), wanted.numpy()) < 1e-5


@pytest.mark.parametrize("simd", simd_targets())
@pytest.mark.parametrize(("stored", "window"), [("bfloat16", 0), ("q8_0", 0), ("turbo4", 0), ("q4_0", 3)])
def test_a_tree_that_straddles_a_page_has_the_bits_of_each_path(simd, stored, window):
    ops, rng = NativeOps("bfloat16", 3, True, simd), np.random.default_rng(0)
    spec = AttentionSpec(6, 2, 32, False, False, 1e-6, None, None, np.float32([0.3, 0.01]), KvTypes(stored, stored))
    cache = ops.kv_cache(ops.attention_layer(replace(spec, window=window)))
    ops.attention(cache, q=None, k=noise(rng, 253, 64), v=noise(rng, 253, 64))
    tree = Tree([rng.integers(max(-1, row - 6), row) for row in range(24)])
    q, k, v, whole = noise(rng, 24, 192), noise(rng, 24, 64), noise(rng, 24, 64), cache.copy()
    passes = [(slice(5), Tree(tree.parents[:5])), (slice(5, 24), tree)]
    found = np.concatenate(
        [ops.attention(whole, q=q[some], k=k[some], v=v[some], tree=so_far) for some, so_far in passes]
    )
    for path in map(list, tree.paths):
        alone, kept = cache.copy(), whole.copy()
        assert (ops.attention(alone, q=q[path], k=k[path], v=v[path]) == found[path]).all()
        kept.gather(253, path)
        kept.truncate(253 + len(path))
        np.testing.assert_array_equal(ops.read_state(kept), ops.read_state(alone))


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
        yield ops.read_floats(ops.moe(ops.activations(x), weights).output)

    assert agree(ops, scenario)


@pytest.mark.parametrize("normalized", [True, False])
@pytest.mark.parametrize(
    "steering",
    [
        {"budgets": ((0, 3),)},
        {"budgets": ((0, 5), (4, 0), (6, 4), (7, 4))},
        {"preferred": (1, 9)},
        {"preferred": (0, 2, 5, 11)},
    ],
)
def test_steered_routing(ops, steering, normalized):
    def scenario(ops, rng):
        weights = Moe(3, ops.matrix(Weight.of(np.eye(12, 64, dtype=np.float32))), None, normalized=normalized)
        x = np.zeros((11, 64), np.float32)
        # Each row has a scale of its own, so that no two experts tie in a block's sums.
        x[:, :12] = rng.permuted(np.arange(12) * np.arange(2, 13)[:, None] / 16, axis=1)
        chosen, shares = ops.route(ops.activations(x), weights._replace(**steering))
        spread = np.zeros((11, 12), np.float32)
        np.put_along_axis(spread, chosen, ops.read_floats(shares), 1)
        yield spread

    assert agree(ops, scenario)
