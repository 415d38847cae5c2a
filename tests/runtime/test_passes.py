"""A pass gives the same whether its rows are a tree or each path alone, and whether it is recorded or not."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tiny
from environment import needs_mlx
from mtp.model import Model
from mtp_kernels.backends import make_ops
from mtp_kernels.backends.cpu import NativeOps
from mtp_kernels.backends.reference import ReferenceOps
from mtp_kernels.trees import Tree
from mtp_runtime.read.opening import open_checkpoint
from mtp_runtime.state import Batch

SETUPS = [
    ("cpu", "bfloat16", None),
    ("cpu", "bfloat16", 4),
    pytest.param(("numpy", "bfloat16", None), marks=pytest.mark.thorough),
    pytest.param(("mlx", "float32", None), marks=needs_mlx),
]


@pytest.fixture(scope="module", params=SETUPS, ids=str)
def target(request, tiny_model):
    backend, dtype, bits = request.param
    ops = ReferenceOps(dtype) if backend == "numpy" else make_ops(backend, dtype)
    return Model(open_checkpoint(tiny_model("moe", bits)), ops).target


@given(seed=st.integers(0, 2**32), sizes=st.lists(st.integers(1, 12), min_size=1, max_size=3))
@example(seed=0, sizes=[20, 1, 9])
@settings(max_examples=8)
def test_random_trees_and_accepted_paths(target, seed, sizes):
    ops, rng, state = target.ops, np.random.default_rng(seed), target.new_state()
    target.forward(ops.tokens([11, 700][: 1 + seed % 2]), state)

    def assert_same(found, wanted):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4 if ops.lazy else 0)

    for size in sizes:
        tree = Tree([int(rng.integers(max(-1, row - 4), row)) for row in range(size)])
        tokens, before, alone = rng.integers(tiny.VOCABULARY, size=size), state.copy(), []
        logits = target.logits(target.forward(ops.tokens(tokens.tolist()), state, True, tree=tree))
        for row, parent in enumerate(tree.parents):
            alone.append((alone[parent] if parent >= 0 else before).copy())
            assert_same(logits[row], target.logits(target.forward(ops.tokens([int(tokens[row])]), alone[row]))[0])
        last = rng.integers(size)
        state.commit(tree.paths[last])
        assert state.length == alone[last].length
        for found, wanted in zip(state.layers, alone[last].layers, strict=True):
            for pair in zip(ops.read_state(found), ops.read_state(wanted), strict=True):
                assert_same(*pair)


class Unrecorded(NativeOps):
    def record(self, forward):
        return None


@pytest.mark.parametrize("kind", ["moe", "qwen2", "granite"])
def test_a_recorded_pass_gives_the_bits_and_the_bytes_of_one_that_python_runs(tiny_model, kind):
    def run(ops):
        target, tokens = Model(open_checkpoint(tiny_model(kind)), ops).target, ops.tokens(range(7))
        states = [target.new_state(), target.new_state()]
        first = target.forward(tokens, states[0])
        batch = Batch(states, [slice(0, 4), slice(4, 7)], [Tree([-1, 0, 0, 1]), None])
        second = target.forward(tokens, batch, True, tapped={0, 1})
        costs = [cost.bytes for cost in ops.costs().values()]
        return [first.normed, second.normed, second.residual, *second.taps[0], *second.taps[1], costs]

    for pair in zip(run(NativeOps("bfloat16", 2, True)), run(Unrecorded("bfloat16", 2, True)), strict=True):
        np.testing.assert_array_equal(*pair)
