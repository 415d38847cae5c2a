"""Packed KV caches against NumPy and the gguf package, and copies that share their pages."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from environment import needs_mlx
from mtp_kernels.backends import make_ops
from mtp_kernels.backends.cpu import NativeOps, simd_targets
from mtp_kernels.backends.reference import ReferenceOps
from mtp_kernels.kv_types import CODE_BITS, KvTypes, as_stored, resolve_kv_types, rotation, row_bytes
from mtp_kernels.ops import AttentionSpec
from weights import relative_error

PAIRS = [KvTypes(name, name) for name in CODE_BITS] + [KvTypes("q8_0", "turbo3"), KvTypes("float16", "q4_0")]


@pytest.fixture(params=[*simd_targets(), pytest.param("mlx", marks=needs_mlx)])
def ops(request):
    return make_ops("mlx", "float32") if request.param == "mlx" else NativeOps("float32", 2, False, request.param)


def new_cache(ops, stored, size, **changes):
    spec = AttentionSpec(6, 2, size, False, False, 1e-6, None, None, np.float32([0.5, 0.01]), stored)
    return ops.kv_cache(ops.attention_layer(replace(spec, **changes)))


def attend(ops, cache, rng, size, rows, queries):
    k, v, q = (rng.standard_normal((n, heads * size), np.float32) for n, heads in ((rows, 2), (rows, 2), (queries, 6)))
    return ops.read_floats(ops.attention(cache, q=ops.activations(q), k=ops.activations(k), v=ops.activations(v)))


def scenario(ops, stored, size):
    rng, cache = np.random.default_rng(0), new_cache(ops, stored, size)
    for rows, queries, dropped in [(2, 2, 0), (250, 3, 0), (11, 11, 7), (270, 18, 1), (1, 1, 0)]:
        yield attend(ops, cache, rng, size, rows, queries)
        cache.truncate(cache.length - dropped)
    yield from ops.read_state(cache)


@functools.cache
def in_numpy(stored, size):
    return list(scenario(ReferenceOps(), stored, size))


@pytest.mark.parametrize("stored", PAIRS, ids=str)
@pytest.mark.parametrize("size", [96, 128])
def test_attention_reads_what_the_type_keeps(ops, stored, size):
    # A value on the border between two codes may go either way, so this is not a rounding error's size.
    for found, wanted in zip(scenario(ops, stored, size), in_numpy(stored, size), strict=True):
        assert relative_error(found, wanted) < 3e-3


@pytest.mark.parametrize("simd", simd_targets())
@pytest.mark.parametrize(
    ("stored", "size", "heads", "window"),
    [
        ("q8_0/q8_0", 256, 16, 0),
        ("q4_0/q4_0", 32, 2, 0),
        *((f"{name}/{name}", size, 6, 0) for name in ("q8_0", "q4_0", "q4_0r") for size in (32, 256)),
        ("q8_0/q4_0", 96, 22, 270),
        ("q4_0/float16", 544, 6, 0),
        ("float16/q8_0", 64, 10, 21),
        ("float16/q4_0", 64, 10, 0),
    ],
)
def test_integer_attention_is_near_the_float_one_and_batch_invariant(simd, stored, size, heads, window):
    rng = np.random.default_rng(0)
    k, v, q = (rng.standard_normal((300, count * size), np.float32) for count in (2, 2, heads))
    v *= np.exp(rng.standard_normal((300, 1), np.float32))

    def outputs(quantize, *ends):
        ops = NativeOps("float32", 2, quantize, simd)
        cache = new_cache(ops, KvTypes(*stored.split("/")), size, heads=heads, window=window)
        rows = map(slice, (0, *ends), ends)
        return np.concatenate([ops.attention(cache, q=q[some], k=k[some], v=v[some]) for some in rows])

    whole = outputs(True, 300)
    least, most = (1e-5, 1e-3) if stored.startswith("float") else (1e-4, 0.01)  # float keys leave only 16-bit weights
    assert least < relative_error(whole, outputs(False, 300)) < most
    assert np.array_equal(whole, outputs(True, 1, 2, 4, 7, 254, 255, 257, 258, 299, 300))


@pytest.mark.parametrize("simd", simd_targets())
@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_integer_attention_holds_a_page_of_the_largest_codes(simd, name):
    ops, ones = NativeOps("float32", 1, True, simd), np.ones((256, 64), np.float32)
    cache, query = new_cache(ops, KvTypes(name, name), 32), np.zeros((1, 192), np.float32)
    np.testing.assert_allclose(ops.attention(cache, q=query, k=ones, v=-3 * ones), -3, rtol=1e-3)


@pytest.mark.parametrize("simd", simd_targets())
@pytest.mark.parametrize("spoiled", ["q", "k", "v"])
def test_integer_attention_does_not_hide_an_overflow(simd, spoiled):
    ops, rng = NativeOps("float32", 1, True, simd), np.random.default_rng(0)
    rows = {name: rng.standard_normal((9, width), np.float32) for name, width in (("q", 192), ("k", 64), ("v", 64))}
    rows[spoiled][5, 20] = np.inf
    finite = np.isfinite(ops.attention(new_cache(ops, KvTypes("q8_0", "q8_0"), 32), **rows)).all(axis=1)
    assert finite[:5].all()
    assert not finite[5]


def test_rotation_helps_q4_0_with_outliers():
    vectors = np.random.default_rng(0).standard_normal((200, 64), np.float32)
    vectors[:, 7] += 10
    plain, rotated = (relative_error(as_stored(vectors, name), vectors) for name in ("q4_0", "q4_0r"))
    assert rotated < 0.6 * plain


@pytest.mark.parametrize("stored", [None, PAIRS[-2]], ids=str)
def test_a_copy_and_its_original_go_their_own_ways(ops, stored):
    def filled(*seeds):
        cache = new_cache(ops, stored, 32)
        for seed in seeds:
            attend(ops, cache, np.random.default_rng(seed), 32, 300, 1)
        return cache

    original = filled(0)
    copy = original.copy()
    attend(ops, copy, np.random.default_rng(1), 32, 300, 1)
    original.truncate(10)
    attend(ops, original, np.random.default_rng(2), 32, 300, 1)
    np.testing.assert_array_equal(ops.read_state(copy), ops.read_state(filled(0, 1)))


@pytest.mark.parametrize(("name", "bits", "distortion"), [("turbo3", 3.5, 0.036), ("turbo4", 4.5, 0.01)])
def test_turbo_is_small_and_near_the_lloyd_max_error_despite_outliers(name, bits, distortion):
    vectors = np.random.default_rng(0).standard_normal((200, 256), np.float32)
    vectors[:, 7] *= 10
    assert relative_error(as_stored(vectors, name), vectors) ** 2 < distortion
    np.testing.assert_allclose(rotation(256) @ rotation(256).T, np.eye(256), atol=1e-6)
    assert all(8 * row_bytes(name, size) / size <= bits for size in (32, 64, 256))
    ops = NativeOps("float32", 1, False)
    attend(ops, cache := new_cache(ops, KvTypes(name, name), 256), np.random.default_rng(0), 256, 1024, 1)
    assert 8 * sum(cache.allocations().values()) / (1024 * 2 * 2 * 256) <= bits


@pytest.mark.parametrize(
    ("asked", "heads_per_key", "used"),
    [
        ("turbo3", 8, "q8_0/turbo3"),
        ("Turbo4 / TURBO4", 8, "q8_0/turbo4"),
        ("turbo3:force", 8, "turbo3/turbo3"),
        ("turbo3", 3, "turbo3/turbo3"),
        ("turbo4/turbo3", 8, "turbo4/turbo3"),
        ("auto/q4_0", 8, "bfloat16/q4_0"),
    ],
)
def test_shared_keys_stay_in_eight_bits_unless_forced(asked, heads_per_key, used):
    assert str(resolve_kv_types(asked, "bfloat16", heads_per_key, 256)) == used
