"""Calls with wrong sizes are refused before a kernel sees them. docs/development.md runs this under ASan."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from mtp_kernels.backends.cpu import NativeOps, simd_targets
from mtp_kernels.kv_types import CODE_BITS, KvTypes
from mtp_kernels.ops import AttentionSpec, GatedDeltaSpec, Mlp, Moe, Vantage
from mtp_kernels.trees import Tree
from mtp_kernels.weights import FLOAT_TYPES
from weights import ENCODINGS, random_weight, widths


class Fuzzer:
    """Makes valid calls in which each size is, now and then, wrong."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        dtype, simd = self.pick(["float32", "float16", "bfloat16"]), self.pick(simd_targets())
        self.ops = NativeOps(dtype, self.pick([1, 2, 3]), self.pick([True, False]), simd)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def size(self, right):
        return right if self.rng.random() > 0.02 else self.pick([0, 1, right + 1, max(right - 1, 0), 2 * right])

    def floats(self, *shape):
        values = self.rng.standard_normal([self.size(n) for n in shape], np.float32)
        return values * np.float32(self.pick([1] * 20 + [0, 1e30, np.nan]))

    def matrix(self, *shape):
        encoding = self.pick([e for e in ENCODINGS if shape[-1] % widths(e)[0] == 0])
        weight = random_weight(self.rng, encoding, *(self.size(n) or 1 for n in shape[:-1]), shape[-1])
        arrays = {name: getattr(weight, name) for name in ("data", "scales", "biases")}
        cut = {name: a[..., : self.size(a.shape[-1]) or 1].copy() for name, a in arrays.items() if a is not None}
        return self.ops.matrix(replace(weight, columns=self.size(weight.columns), **cut))

    def products(self):
        rows, columns = self.pick([1, 3, 50]), self.pick([5, 32, 160, 256])
        handle, x = self.matrix(rows, columns), self.floats(self.pick([1, 2, 9]), columns)
        assert self.ops.project(x, [handle, handle])[1].shape[0] == len(x)
        assert self.ops.argmax(x, handle).min() >= -1
        assert self.ops.shortlist(handle, self.size(rows))(x[: self.size(1)])[0].min() >= 0
        self.ops.embed(handle, self.ops.tokens([self.pick([rows - 1] * 9 + [rows, -2, 2**31 - 1])]))
        assert self.ops.add_norm(x, self.floats(*x.shape), self.floats(columns), 1e-6)[1].shape == x.shape

    def moe(self):
        width, inner, experts = self.pick([24, 64]), self.pick([7, 32]), self.pick([1, 5])

        def mlp(*count):
            return Mlp(
                self.matrix(*count, inner, width), self.matrix(*count, inner, width), self.matrix(*count, width, inner)
            )

        weights = Moe(
            self.size(min(2, experts)), self.matrix(experts, width), mlp(experts), self.matrix(1, width), mlp()
        )
        x = self.floats(self.pick([1, 6]), width)
        assert self.ops.moe(x, weights).output.shape == self.ops.mlp(x, weights.shared).shape == x.shape
        shares = self.ops.route(x, weights)[1]
        shared, results = self.floats(*x.shape), self.floats(shares.size, width)
        assert self.ops.mix_experts(x, weights, shared, self.floats(*shares.shape), results).shape == x.shape

    def parts_of_rows(self):
        ops, x = self.ops, self.floats(self.pick([1, 3]), 96)
        assert ops.norm_runs(x, self.floats(self.pick([1, 24, 96, 96, 50])), 1e-6).shape == x.shape
        assert len(ops.columns(x, self.size(64), self.size(32))) == len(x)
        tokens = ops.tokens([self.pick([0] * 19 + [-1]), self.size(5), self.size(8)])
        assert ops.some_logits(x[: self.size(1)], self.matrix(9, 96), tokens).shape == (1, 3)
        experts = Mlp(self.matrix(3, 32, 96), self.matrix(3, 32, 96), self.matrix(3, 96, 32))
        weights = Moe(2, self.matrix(3, 96), experts, gelu=True, gains=self.floats(3))
        assert ops.moe(x, weights._replace(router_input=self.floats(*x.shape))).output.shape == x.shape

    def recall(self):
        ops, size, stored = self.ops, self.pick([32, 96]), self.pick([*FLOAT_TYPES, *CODE_BITS])
        spec = AttentionSpec(2, 2, size, False, False, 1e-6, None, None, self.floats(size // 2), window=5)
        cache = ops.kv_cache(ops.attention_layer(replace(spec, stored=KvTypes(stored, stored))))
        reader = replace(spec, heads=self.size(6), kv_heads=self.size(2), size=self.size(size), window=self.size(5))
        for rows in (self.pick([3, 258, 300]), 3, 3):
            ops.attention(cache, q=None, k=self.floats(rows, 2 * size), v=self.floats(rows, 2 * size))
            view = self.pick([self.tree(3), Vantage(self.size(cache.length), self.size(7))])
            assert ops.recall(ops.attention_layer(reader), cache, self.floats(3, 6 * size), view).shape[1] == 6 * size
            cache.forget(self.size(cache.length - 5))
            cache = self.pick([cache, cache.copy()])
            cache.gather(self.size(cache.length - 1), [self.size(0)])
            cache.truncate(self.size(cache.length))
            assert ops.read_state(cache)[0].shape[1] <= cache.length

    def tree(self, rows):
        parents = [int(self.rng.integers(-1, row)) for row in range(rows - 1)]
        return self.pick([None, Tree([*parents, self.size(rows - 2)])])

    def gated_delta(self):
        sizes = keys, values, key_size, value_size = (
            2,
            self.pick([2, 6]),
            self.pick([1, 20, 32]),
            self.pick([3, 32, 70]),
        )
        channels = 2 * keys * key_size + values * value_size
        constants = (
            self.floats(channels, self.pick([1, 4])),
            self.floats(values),
            self.floats(values),
            self.floats(value_size),
        )
        spec = GatedDeltaSpec(*map(self.size, sizes), self.pick([True, False]), 1e-6, *constants)
        state = self.ops.gated_delta_state(self.ops.gated_delta_layer(spec))
        for rows in self.rng.integers(1, 6, 3).tolist():
            widths = {"qkv": channels, "z": values * value_size, "a": values, "b": values}
            speculative = self.pick([True, False])
            inputs, tree = (
                {n: self.floats(rows, w) for n, w in widths.items()},
                self.tree(rows) if speculative else None,
            )
            self.ops.gated_delta(state, **inputs, speculative=speculative, tree=tree)
            if tree:
                state.gather([0, self.size(rows - 1)][:rows])
            if self.size(int(speculative)):
                state.commit(self.size(self.pick(range(rows + 1))))
            state = self.pick([state, state.copy()])
            assert self.ops.read_state(state)[0].shape == (spec.value_heads, spec.key_size, spec.value_size)

    def attention(self):
        sizes = heads, kv_heads, size = self.pick([2, 10]), 2, self.pick([2, 24, 80, 32, 96])
        gated, normed = self.pick([True, False]), self.pick([True, False])
        norms = [self.floats(size) if normed else None for _ in "qk"]
        spec = AttentionSpec(
            *map(self.size, sizes), gated, self.pick([True, False]), 1e-6, *norms, self.floats(size // 2)
        )
        types = [*FLOAT_TYPES, *(CODE_BITS if size % 32 == 0 or self.rng.random() < 0.1 else ())]
        spec = replace(spec, stored=KvTypes(self.pick(types), self.pick(types)), window=self.size(self.pick([0, 3])))
        cache = self.ops.kv_cache(self.ops.attention_layer(spec))
        for rows in (self.pick([1, 255, 300]), 5):
            k, v = (self.floats(rows, kv_heads * size) for _ in "kv")
            self.ops.attention(
                cache, q=self.floats(min(rows, 6), heads * size * (1 + gated)), k=k, v=v, tree=self.tree(rows)
            )
            cache.gather(self.size(cache.length - 1), [self.size(0)])
            cache = self.pick([cache, cache.copy()])
            cache.truncate(self.size(cache.length - 1))
            assert self.ops.read_state(cache)[0].shape[1] == cache.length


@pytest.mark.parametrize("operation", ["products", "moe", "gated_delta", "attention", "parts_of_rows", "recall"])
def test_wrong_sizes_raise_and_right_ones_run(operation, fuzz_cases):
    refused = 0
    for seed in range(fuzz_cases):
        try:
            getattr(Fuzzer(seed), operation)()
        except ValueError:
            refused += 1
    assert 0.1 < refused / fuzz_cases < 0.9


@pytest.fixture
def product():
    rng, ops = np.random.default_rng(0), NativeOps("float32", 3, True)
    handle, x = ops.matrix(random_weight(rng, "Q4_0", 2000, 256)), rng.standard_normal((2, 256), np.float32)
    return lambda _=None: ops.logits(x, handle)


def test_python_threads_can_share_an_engine(product):
    expected = product()
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(result, expected) for result in pool.map(product, range(200)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_can_use_its_parents_engine(product):
    expected = product()
    if (child := os.fork()) == 0:
        os._exit(0 if np.array_equal(product(), expected) else 1)
    assert os.waitpid(child, 0)[1] == 0
