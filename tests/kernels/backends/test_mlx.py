"""What keeps the `mlx` back end quick and small on Metal, as far as MLX's CPU device can show it."""

import subprocess

import gguf
import numpy as np
import pytest

from environment import first_only, needs_mlx
from mtp_kernels import backends
from mtp_kernels.backends import make_ops
from mtp_kernels.backends.mlx import CARRIED
from mtp_kernels.backends.reference import ReferenceOps
from mtp_kernels.errors import MtpError
from mtp_kernels.kv_types import CODE_BITS, KvTypes
from mtp_kernels.ops import AttentionSpec
from mtp_kernels.trees import Tree
from mtp_runtime.footprint import loaded_bytes
from weights import random_weight, relative_error

mx = pytest.importorskip("mlx.core")
pytestmark = needs_mlx


@pytest.mark.parametrize("encoding", [*CARRIED, "MXFP4"])
def test_gguf_stays_packed_with_the_very_same_values(encoding, monkeypatch):
    monkeypatch.setattr("mtp_kernels.backends.mlx.weights._PIECE", 2048)  # so that it is copied in several pieces
    rng, ops = np.random.default_rng(0), make_ops("mlx", "float32")
    stack, x = random_weight(rng, encoding, 3, 9, 512), rng.standard_normal((2, 512), np.float32)
    wanted = gguf.dequantize(stack.data, gguf.GGMLQuantizationType[encoding])
    matrix = ops.matrix(stack[0])
    assert np.array_equal(ops.embed(matrix, ops.tokens(range(9))), wanted[0])
    assert relative_error(ops.linear(mx.array(x), matrix), x @ wanted[0].T) < 1e-5
    for experts in (stack, [stack[0], stack[1], stack[2]]):
        found = ops.matrix(experts).gather_times(mx.array(x)[:, None], mx.array([2, 1]), False)
        assert relative_error(found[:, 0], [wanted[2] @ x[0], wanted[1] @ x[1]]) < 1e-5


@pytest.mark.parametrize("encoding", ["Q4_0", "Q8_0", "Q4_K", "Q6_K", "MXFP4"])
def test_in_float16_it_takes_the_memory_foreseen_and_only_a_k_quants_scales_are_rounded(encoding):
    from mtp_kernels.backends.mlx.weights import _arrays

    weight, ops = random_weight(np.random.default_rng(0), encoding, 64, 512), make_ops("mlx", "float16")
    assert sum(array.nbytes for array in _arrays(weight, "float16")) == loaded_bytes(weight, "mlx", "float16")
    matrix, ids = ops.matrix(weight), ops.tokens(range(64))
    assert relative_error(ops.read_floats(ops.embed(matrix, ids)), weight.decode()) < 1e-3
    if encoding.endswith("_0"):
        wide = (matrix.arrays[0], *(array.astype(mx.float32) for array in matrix.arrays[1:]))
        assert np.array_equal(mx.dequantize(*wide, **matrix.layout), weight.decode())


def attending(ops, heads, kv_heads, size, stored=None, **more):
    """A function that adds rows to a new cache, and returns the output for the last `queries` of them."""
    frequencies = np.geomspace(1, 1e-4, size // 8, dtype=np.float32)
    spec = AttentionSpec(heads, kv_heads, size, False, False, 1e-6, None, None, frequencies, stored, **more)
    cache, rng = ops.kv_cache(ops.attention_layer(spec)), np.random.default_rng(0)

    def attend(rows, queries=None, tree=None):
        shapes = [(queries or rows, heads * size), *[(rows, kv_heads * size)] * 2]
        q, k, v = (ops.activations(rng.standard_normal(shape, np.float32)) for shape in shapes)
        return ops.read_floats(ops.attention(cache, q=q, k=k, v=v, tree=tree))

    return attend


@pytest.mark.parametrize(("heads", "kv_heads"), [(16, 2), (6, 1), (2, 2)])
def test_every_block_meets_the_conditions_of_metals_fused_attention(monkeypatch, heads, kv_heads):
    fused, calls = mx.fast.scaled_dot_product_attention, []
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", lambda *a, **k: calls.append(a) or fused(*a, **k))
    ours, wanted = (attending(ops, heads, kv_heads, 64) for ops in (make_ops("mlx", "float32"), ReferenceOps()))
    for rows, tree in [*((rows, None) for rows in range(1, 17)), (11, Tree([-1, 0, 0, 1, 1, 2, 3, 3, 5, 7, 0]))]:
        assert relative_error(ours(rows, tree=tree), wanted(rows, tree=tree)) < 1e-5
    # The conditions are those of `use_fallback`, in MLX's backend/metal/scaled_dot_product_attention.cpp.
    assert all(q.shape[2] <= min(8, k.shape[2]) and q.shape[2] * heads // kv_heads <= 32 for q, k, _ in calls)


@pytest.mark.parametrize("stored", [("q8_0", "q8_0"), ("q4_0r", "float32"), ("q8_0", "turbo4")])
@pytest.mark.parametrize("sight", [{}, {"window": 7}, {"causal": False}])
def test_products_with_a_packed_cache_give_the_references_attention(stored, sight):
    both = (make_ops("mlx", "float32"), ReferenceOps())
    ours, wanted = (attending(ops, 4, 2, 64, KvTypes(*stored), **sight) for ops in both)
    for step in [(40,), (212, 2), (1,), (5,), (4, None, Tree([-1, 0, 0, 1]))]:  # across the end of a step of 256
        assert relative_error(ours(*step), wanted(*step)) < 2e-3  # a value on a border may round the other way


@pytest.fixture
def keeping_buffers():
    """Gives MLX's cache room, as it has on Metal."""
    limit = mx.set_cache_limit(2 * 10**9)
    yield
    mx.set_cache_limit(limit)


@pytest.mark.parametrize("name", first_only("q8_0", "turbo3", "float16", "q4_0", "q4_0r", "turbo4", count=3))
@pytest.mark.usefixtures("keeping_buffers")
def test_tokens_reuse_each_others_buffers_with_any_kv_type(name):
    ops = make_ops("mlx", "float32")
    attend, sizes = attending(ops, 2, 2, 256, KvTypes(name, name)), []
    attend(240, 1)
    ops.settle([])
    for _ in range(36):
        attend(1)
        sizes.append(mx.get_cache_memory())
    one_copy = 2 * 512 * 256 * 4
    assert sizes[35] - sizes[19] < 4 * one_copy  # it would be a copy or more for each token
    assert name not in CODE_BITS or name.startswith("turbo") or sizes[35] < one_copy  # it is never decoded


@pytest.mark.usefixtures("keeping_buffers")
def test_the_peak_counts_the_cache_which_is_cleared_as_the_context_grows():
    ops = make_ops("mlx", "float32")
    attend = attending(ops, 1, 1, 32)
    attend(255, 1)
    ops.take_peak_bytes()
    held = mx.get_active_memory()
    for megabytes in (1, 2, 3):
        mx.eval(mx.zeros(megabytes * 10**6, mx.uint8))
        mx.synchronize()
    attend(2)
    assert mx.get_cache_memory() < 10**6 and ops.take_peak_bytes() - held > 5.9e6


def test_float32_is_not_tf32():
    mx.config.update("MLX_ENABLE_TF32", 1)
    make_ops("mlx", "float32")
    assert mx.config.get("MLX_ENABLE_TF32", 1) == 0


def test_a_device_is_chosen_or_refused():
    assert make_ops("mlx", "float32", device="cpu").simd == "mlx-cpu"
    assert backends.choose_backend(None, "gpu") == "mlx"
    with pytest.raises(MtpError, match="cannot use a GPU; use --backend mlx"):
        backends.choose_backend("cpu", "gpu")
    if mx.is_available(mx.gpu):
        assert make_ops("mlx", "float32", device="gpu").simd != "mlx-cpu"
    else:
        with pytest.raises(MtpError, match="MLX has no GPU here"):
            make_ops("mlx", "float32", device="gpu")


@pytest.mark.parametrize(
    ("levels", "threads"),
    [({"Performance": 8, "Efficiency": 4}, 8), ({"Super": 6, "Performance": 12}, 18), ({}, 14)],
)
def test_on_a_mac_threads_default_to_the_fast_cores(monkeypatch, levels, threads):
    """The listing is written here, in `sysctl`'s form."""
    listed = "hw.physicalcpu: 14\n" + "".join(
        f"hw.perflevel{n}.physicalcpu: {count}\nhw.perflevel{n}.logicalcpu: {count}\nhw.perflevel{n}.name: {name}\n"
        for n, (name, count) in enumerate(levels.items())
    )
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 14)
    monkeypatch.setattr(subprocess, "run", lambda line, **_: subprocess.CompletedProcess(line, 0, listed))
    monkeypatch.setattr("sys.platform", "darwin")
    assert backends.default_threads() == threads
