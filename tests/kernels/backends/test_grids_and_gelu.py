"""M-RoPE's positions, LayerNorm and GELU on each back end."""

import numpy as np
import pytest
from scipy import special, stats

from environment import needs_mlx
from mtp_kernels.backends import make_ops
from mtp_kernels.backends.cpu import NativeOps, simd_targets
from mtp_kernels.backends.reference import ReferenceOps
from mtp_kernels.grids import Grid, coordinates
from mtp_kernels.ops import AttentionSpec
from mtp_kernels.trees import Tree
from mtp_kernels.weights import FLOAT_TYPES, Weight
from weights import relative_error

GRIDS, AXES = [Grid(2, 2, 3), Grid(9, 4, 1), Grid(13, 3, 5)], [0, 1, 2, 0, 1]


@pytest.fixture(params=["numpy", *simd_targets(), pytest.param("mlx", marks=needs_mlx)])
def ops(request):
    if request.param == "numpy":
        return ReferenceOps()
    return make_ops("mlx", "float32") if request.param == "mlx" else NativeOps("float32", 2, False, request.param)


def new_cache(ops, interleaved=False):
    spec = AttentionSpec(4, 2, 16, False, interleaved, 1e-6, None, None, np.float32([1, 0.7, 0.4, 0.2, 0.1]))
    return ops.kv_cache(ops.attention_layer(spec))


def test_text_resumes_after_an_images_longer_side():
    time, row, column = coordinates(np.arange(11, dtype=np.int32), GRIDS).T.tolist()
    assert time == [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 6]
    assert row == [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 7]
    assert column == [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 6]


@pytest.mark.parametrize("interleaved", [False, True])
def test_positions_survive_chunks_copies_trees_and_rollback(ops, interleaved):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((40, heads * 16), np.float32) for heads in (4, 2, 2))

    def attend(ops, cache, rows, tree=None):
        given = {name: ops.activations(x[rows]) for name, x in {"q": q, "k": k, "v": v}.items()}
        return ops.read_floats(ops.attention(cache, **given, tree=tree))

    reference = ReferenceOps()
    plain, whole, cache = (new_cache(each, interleaved) for each in (reference, reference, ops))
    whole.lay_out(GRIDS, AXES)
    wanted = attend(reference, whole, range(36))
    assert relative_error(attend(reference, plain, range(36)), wanted) > 0.1

    cache.lay_out(GRIDS, AXES)
    found = [attend(ops, cache, range(*ends)) for ends in [(0, 3), (3, 4), (4, 8), (8, 10), (10, 20)]]
    cache = cache.copy()
    attend(ops, cache, range(25, 40))
    cache.truncate(20)
    found += [attend(ops, cache, range(20, 28)), attend(ops, cache, range(28, 30))]
    found.append(attend(ops, cache, [30, 39, 31, 38, 32], Tree([-1, 0, 0, 1, 2]))[::2])
    cache.gather(30, [0, 2, 4])
    cache.truncate(33)
    found.append(attend(ops, cache, range(33, 36)))
    assert relative_error(np.concatenate(found), wanted) < 1e-5


@pytest.mark.parametrize(
    ("grids", "axes"),
    [
        (GRIDS[::-1], AXES),
        (GRIDS, AXES[1:]),
        (GRIDS, [3] * 5),
        ([Grid(0, 1, 0)], AXES),
        ([Grid(0, 2**40, 9)], AXES),
    ],
)
def test_the_engine_refuses_an_impossible_layout(grids, axes):
    with pytest.raises(ValueError):
        new_cache(NativeOps("float32", 1, False)).lay_out(grids, axes)


def test_gelus_match_their_definitions(ops):
    x = np.float32([[*np.linspace(-12, 12, 997), -1e6, 1e6, -100, 0]])
    wide, given = x.astype(np.float64), ops.activations(x)
    by_tanh = wide * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3))) / 2
    for found, wanted in [
        (ops.gelu(given), by_tanh),
        (ops.gelu(given, exact=True), wide * special.ndtr(wide)),
        (ops.gelu_gate(given, ops.activations(np.cos(x))), by_tanh * np.cos(x)),
    ]:
        np.testing.assert_allclose(ops.read_floats(found), wanted, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("width", [3, 64, 101])
def test_layer_norm_matches_its_definition_far_from_zero(ops, width):
    rng = np.random.default_rng(0)
    x, (gamma, beta) = rng.standard_normal((5, width), np.float32) + 30, rng.standard_normal((2, width), np.float32)
    found = ops.layer_norm(ops.activations(x), ops.gamma(gamma), ops.gamma(beta), 1e-9)
    assert relative_error(ops.read_floats(found), stats.zscore(x.astype(np.float64), axis=1) * gamma + beta) < 1e-5


@pytest.mark.parametrize(("height", "width", "size"), [(1, 1, 4), (3, 7, 72), (13, 10, 20), (8, 8, 64)])
def test_attention_within_a_grid_is_that_of_a_cache(ops, height, width, size):
    rng = np.random.default_rng(0)
    inputs = dict(zip("qkv", rng.standard_normal((3, height * width, 3 * size), np.float32), strict=True))
    spec = AttentionSpec(3, 3, size, False, False, 1e-6, None, None, rng.random(size // 2, np.float32), causal=False)
    axes = rng.integers(1, 3, size // 2).tolist()

    def attend(ops):
        given = {name: ops.activations(x) for name, x in inputs.items()}
        return ops.read_floats(ops.grid_attention(ops.attention_layer(spec), Grid(0, height, width), axes, **given))

    assert relative_error(attend(ops), attend(ReferenceOps())) < 1e-5


@pytest.mark.parametrize("simd", simd_targets())
def test_a_towers_operations_in_bfloat16_are_near_the_reference_and_the_same_on_any_threads(simd):
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.standard_normal(shape, np.float32) for shape in [(77, 50), (144, 50), (1, 144)])
    spec = AttentionSpec(2, 2, 72, False, False, 1e-6, None, None, rng.random(36, np.float32), causal=False)

    def run(ops):
        matrix = ops.matrix(Weight.of((weight / 20).astype(FLOAT_TYPES["bfloat16"])))
        y = ops.biased_linear(ops.activations(x), matrix, ops.activations(bias / 3))
        return np.stack([y, ops.grid_attention(ops.attention_layer(spec), Grid(0, 7, 11), [1, 2] * 18, q=y, k=y, v=y)])

    alone, shared = (run(NativeOps("bfloat16", threads, False, simd)) for threads in (1, 3))
    assert np.array_equal(alone, shared) and max(map(relative_error, alone, run(ReferenceOps("bfloat16")))) < 6e-3
