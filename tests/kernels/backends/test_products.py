"""Every encoding's products, on every SIMD target that this CPU has."""

import ctypes
import mmap
from dataclasses import replace

import numpy as np
import pytest

from environment import needs_mlx
from mtp_kernels.backends.cpu import NativeOps, simd_targets
from mtp_kernels.weights import AFFINE_BITS, AFFINE_GROUPS, FLOAT_TYPES, Weight, round_to
from weights import ENCODINGS, random_weight, relative_error, widths

every_target = pytest.mark.parametrize("simd", simd_targets())
every_encoding = pytest.mark.parametrize("encoding", ENCODINGS)


def eight_bit(x):
    groups = x.reshape(len(x), -1, 32)
    top = np.abs(groups).max(-1, keepdims=True)
    return (np.rint(groups * (127 / top)) * (top / 127)).reshape(x.shape)


@every_target
@every_encoding
@pytest.mark.parametrize("quantize", [False, True])
def test_products_equal_float64_products_of_the_decoded_weights(simd, encoding, quantize):
    rng, ops = np.random.default_rng(0), NativeOps("float32", 2, quantize, simd)
    for columns in widths(encoding) * 2:
        weight = random_weight(rng, encoding, int(rng.integers(5, 70)), columns)
        x = rng.standard_normal((int(rng.integers(1, 10)), columns), np.float32)
        seen = eight_bit(x) if quantize and not weight.is_float else x
        handle = ops.matrix(weight)
        assert relative_error(ops.logits(x, handle), np.float64(seen) @ weight.decode().T) < 5e-6
        assert relative_error(ops.embed(handle, ops.tokens([3, 0, -1])), weight.decode()[[3, 0, -1]]) < 5e-7


@every_target
@every_encoding
@pytest.mark.parametrize("quantize", [False, True])
def test_a_row_has_the_same_bits_whatever_its_neighbours_and_the_threads(simd, encoding, quantize):
    rng = np.random.default_rng(1)
    weight = random_weight(rng, encoding, 301, widths(encoding)[-1])
    x = rng.standard_normal((41, weight.columns), np.float32)
    alone, together = (NativeOps("float32", threads, quantize, simd) for threads in (1, 3))
    expected = np.concatenate([alone.logits(row[None], alone.matrix(weight)) for row in x])
    for rows in (2, 3, 4, 5, 6, 7, 8, 9, 16, 41):
        assert np.array_equal(together.logits(x[-rows:], together.matrix(weight)), expected[-rows:])


@every_target
@pytest.mark.parametrize(("encoding", "columns"), [("Q4_K", 16384), ("Q2_K", 65536), ("Q5_1", 256), ("affine4", 512)])
def test_rows_too_long_for_a_panel_and_short_ones(simd, encoding, columns):
    rng, ops = np.random.default_rng(1), NativeOps("float32", 1, True, simd)
    weight = random_weight(rng, encoding, 37, columns)
    x, handle = rng.standard_normal((18, columns), np.float32), ops.matrix(weight)
    assert relative_error(together := ops.logits(x, handle), np.float64(eight_bit(x)) @ weight.decode().T) < 5e-6
    assert np.array_equal(together[-1:], ops.logits(x[-1:], handle))


@every_target
@pytest.mark.parametrize("columns", [544, 704, 768, 800, 2112, 2816])
def test_rows_that_share_their_last_part_have_the_bits_of_those_in_a_panel(simd, columns):
    rng, ops = np.random.default_rng(7), NativeOps("float32", 1, True, simd)
    weight = random_weight(rng, "Q4_0", 38, columns)
    x, handle = (
        rng.standard_normal((18, columns), np.float32),
        ops.matrix(replace(weight, data=at_end_of_memory(weight.data))),
    )
    assert relative_error(together := ops.logits(x, handle), np.float64(eight_bit(x)) @ weight.decode().T) < 5e-6
    for count in range(1, 6):
        assert np.array_equal(ops.logits(x[:count], handle), together[:count])


@every_target
@pytest.mark.parametrize(("rows", "columns"), [(3, 1), (37, 31), (301, 100), (70, 576), (35, 4161)])
def test_bfloat16_products_are_exact_and_the_same_for_any_number_of_rows(simd, rows, columns):
    rng, ops = np.random.default_rng(6), NativeOps("bfloat16", 2, True, simd)
    weight = random_weight(rng, "bfloat16", rows, columns)
    handle = ops.matrix(replace(weight, data=at_end_of_memory(weight.data)))
    x = ops.activations(rng.standard_normal((67, columns), np.float32))
    alone = np.concatenate([ops.logits(row[None], handle) for row in x])
    assert relative_error(alone, np.float64(x) @ weight.decode().T) < 5e-6
    for count in (*range(2, 19), 32, 33, 67):
        assert np.array_equal(ops.logits(x[-count:], handle), alone[-count:])


def at_end_of_memory(array):
    """A copy whose last byte is followed by a page that cannot be read."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + size), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


@every_target
@every_encoding
def test_nothing_is_read_past_the_end_of_a_tensor(simd, encoding):
    rng, ops = np.random.default_rng(2), NativeOps("float32", 1, True, simd)
    for columns in widths(encoding):
        weight = random_weight(rng, encoding, int(rng.choice([3, 8])), columns)
        fields = {
            name: at_end_of_memory(a)
            for name in ("data", "scales", "biases")
            if (a := getattr(weight, name)) is not None
        }
        guarded, plain = ops.matrix(replace(weight, **fields)), ops.matrix(weight)
        for x in np.split(rng.standard_normal((13, columns), np.float32), [1, 4]):
            assert np.array_equal(ops.logits(at_end_of_memory(x), guarded), ops.logits(x, plain))
        assert np.array_equal(ops.embed(guarded, ops.tokens([2])), ops.embed(plain, ops.tokens([2])))


@every_target
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_and_widening_equal_numpys(simd, dtype):
    every_value = np.arange(2**16, dtype=np.uint16).view(FLOAT_TYPES[dtype])
    exact = NativeOps("float32", 1, False, simd)
    widened = exact.embed(exact.matrix(Weight.of(every_value[None])), exact.tokens([0]))[0]
    assert np.array_equal(widened, every_value.astype(np.float32), equal_nan=True)

    half_step = 2**15 if dtype == "bfloat16" else 2**12
    nearby = [widened.view(np.uint32) + np.uint32(half_step + off) for off in (-1, 0, 1)]
    x = np.concatenate([*nearby, np.random.default_rng(3).integers(0, 2**32, 2**16, np.uint32)]).view(np.float32)[None]
    assert np.array_equal(NativeOps(dtype, 1, False, simd).add(x, np.zeros_like(x)), round_to(x, dtype), equal_nan=True)


@every_target
@pytest.mark.parametrize("encoding", ["bfloat16", "affine4", "Q8_0"])
@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan])
def test_argmax_flags_only_the_rows_that_are_not_finite(simd, encoding, poison):
    rng, ops = np.random.default_rng(4), NativeOps("float32", 2, True, simd)
    handle, x = ops.matrix(random_weight(rng, encoding, 37, 64)), rng.standard_normal((3, 64), np.float32)
    expected = ops.logits(x, handle).argmax(-1)
    x[1, 40] = poison
    assert ops.argmax(x, handle).tolist() == [expected[0], -1, expected[2]]


@every_target
def test_argmax_takes_the_lowest_id_of_a_tie(simd):
    ops, scores = NativeOps("float32", 1, False, simd), np.full((50, 1), -2, np.float32)
    scores[[21, 34, 37]] = -1
    assert ops.argmax(np.ones((1, 1), np.float32), ops.matrix(Weight.of(scores))).tolist() == [21]


@needs_mlx
@pytest.mark.parametrize("bits", AFFINE_BITS)
@pytest.mark.parametrize("group", AFFINE_GROUPS)
def test_affine_decoding_equals_mlxs(bits, group):
    import mlx.core as mx

    arrays = mx.quantize(mx.random.normal((3, 5, 256), key=mx.random.key(0)), group_size=group, bits=bits)
    decoded = Weight(f"affine{bits}", 256, *map(np.array, arrays)).decode()
    np.testing.assert_allclose(decoded, np.array(mx.dequantize(*arrays, group_size=group, bits=bits)), atol=1e-6)


@every_target
@pytest.mark.parametrize(("encoding", "columns"), [("bfloat16", 300), ("affine4", 576), ("Q6_K", 512)])
def test_the_shortlist_finds_the_best_row_wherever_it_is(simd, encoding, columns):
    rng, ops = np.random.default_rng(5), NativeOps("float16", 2, True, simd)
    weight = random_weight(rng, encoding, 4099, columns)
    handle, wanted = ops.matrix(weight), [0, 4098, *rng.integers(0, 4099, 40)]
    rows = weight[np.array(wanted)].decode()
    x = ops.activations(rows / rows.std() + 2 * rng.standard_normal(rows.shape, np.float32))
    shortlist = ops.shortlist(handle, 4099)
    lists = [shortlist(row[None]) for row in x]
    assert np.mean([ids[scores.argmax()] for ids, scores in lists] == ops.argmax(x, handle)) >= 0.95
    assert np.array_equal(lists[0][1], ops.logits(x[:1], handle)[0, lists[0][0]])
    assert np.isnan(shortlist(x[:1] * np.nan)[1]).any()
