"""A tree's pass gives what each of its paths gives alone, on a hybrid MoE."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tiny
from environment import needs_mlx
from mtp.model import Model
from mtp_kernels.backends import make_ops
from mtp_kernels.backends.reference import ReferenceOps
from mtp_kernels.trees import Tree
from mtp_runtime.read.opening import open_checkpoint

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
