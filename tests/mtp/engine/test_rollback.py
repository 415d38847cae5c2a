"""After any sequence of rounds, the state is the one that plain decoding reaches."""

import functools
from collections import deque

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import mtp
import tiny
from decoding import prefilled, rounds
from environment import needs_mlx
from mtp.engine.acceptors import ArgmaxAcceptor
from mtp.engine.decoding import Decoding
from mtp.model import Model
from mtp.speculation.drafters.head import HeadDrafter
from mtp.speculation.sampling import Sampler, Sampling, Stream
from mtp_kernels.backends import make_ops
from mtp_kernels.backends.reference import ReferenceOps
from mtp_runtime.read.opening import open_checkpoint

PROMPT = [11, 700, 3]
LONGEST = 40
SETUPS = [
    ("cpu", "bfloat16", None),
    pytest.param(("cpu", "float16", None), marks=pytest.mark.thorough),
    ("cpu", "bfloat16", 4),
    pytest.param(("numpy", "bfloat16", None), marks=pytest.mark.thorough),
    pytest.param(("mlx", "float32", None), marks=needs_mlx),
]


class Plan(mtp.DepthPolicy):
    """Each round has a depth, and a number of drafts that are right."""

    def __init__(self, rounds):
        super().__init__(5)
        self.rounds = deque(rounds)

    def depth(self, confidences):
        return self.rounds[0][0]

    def observe(self, finished):
        self.rounds.rotate(-1)


class Script(HeadDrafter):
    """The head follows along, so that its cache is tested too."""

    def __init__(self, model, truth, plan):
        super().__init__(model)
        self.truth, self.plan = truth, plan

    def propose(self, context, count):
        list(super().propose(context, count))
        coming = self.truth[len(context.tokens) - len(PROMPT) :][:count]
        return [(token + (i == self.plan.rounds[0][1])) % tiny.VOCABULARY for i, token in enumerate(coming)]


def greedy_decoding(model, drafter, policy):
    sampler = Sampler(Sampling(), Stream(0), tiny.VOCABULARY)
    return Decoding(model.target, drafter, policy, sampler, ArgmaxAcceptor(model.target))


def snapshot(model, layers):
    return [array for layer in layers for array in model.ops.read_state(layer)]


def assert_same(model, found, wanted):
    for one, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=1e-4 if model.backend == "mlx" else 0)


@pytest.fixture(scope="module", params=SETUPS, ids=str)
def subject(request, tiny_model):
    """A model, its plain output, and its state after each number of tokens, none of it speculative."""
    backend, dtype, bits = request.param
    model = Model(
        open_checkpoint(tiny_model("moe", bits)),
        ReferenceOps(dtype) if backend == "numpy" else make_ops(backend, dtype),
    )
    target, head_state = model.target, model.head.new_state()
    state, tokens, states = target.new_state(), list(PROMPT), []
    while len(tokens) < len(PROMPT) + LONGEST:
        hidden = target.forward(target.ops.tokens([tokens[state.length]]), state)
        if state.length == len(tokens):
            tokens += target.ops.read_tokens(target.greedy(hidden))
        model.head.forward(hidden, target.ops.tokens([tokens[state.length]]), head_state)
        states.append(snapshot(model, [*state.layers, *head_state.layers]))
    return model, tokens[len(PROMPT) :], states[len(PROMPT) - 1 :]


@given(
    plan=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=8),
    limit=st.integers(1, LONGEST),
    stop_at=st.none() | st.integers(0, LONGEST - 1),
    chunk=st.integers(1, 3),
)
@example(plan=[(5, 0), (5, 1), (5, 2), (0, 0), (5, 3), (5, 4), (5, 5)], limit=LONGEST, stop_at=None, chunk=3)
@example(plan=[(5, 5)], limit=LONGEST, stop_at=9, chunk=2)
@example(plan=[(5, 5)], limit=10, stop_at=None, chunk=1)
@settings(max_examples=20)
def test_any_rounds_leave_the_state_of_plain_decoding(subject, plan, limit, stop_at, chunk):
    model, truth, states = subject
    stops = [] if stop_at is None else [truth[stop_at]]
    expected = truth[: min(limit, truth.index(stops[0]) + 1 if stops else limit)]
    script = Script(model, truth, Plan(plan))
    decoding = greedy_decoding(model, script, script.plan)
    tokens = [prefilled(decoding, PROMPT, chunk)]
    for number, finished in enumerate(rounds(decoding, limit - 1, stops)):
        assert finished.accepted == min(*plan[number % len(plan)], len(expected) - len(tokens) - 1)
        tokens += finished.tokens
        assert_same(model, snapshot(model, decoding.state.layers), states[len(tokens) - 1][:-2])
    assert tokens == expected
    script.catch_up(decoding.context)
    assert_same(model, snapshot(model, script.predictor.state.layers), states[len(tokens) - 1][-2:])


def test_rounds_with_and_without_drafts_can_alternate(subject):
    model, truth, states = subject
    resting = property(lambda plan: not plan.rounds[1][0])  # so mlx queues rows behind rounds without drafts
    script = Script(
        model, truth, type("Foreseen", (Plan,), {"rests_next_round": resting})([(0, 0), (0, 0), (3, 1), (2, 2)])
    )
    decoding = greedy_decoding(model, script, script.plan)
    tokens = [prefilled(decoding, PROMPT)]
    done = list(rounds(decoding, 20))
    assert tokens + [token for finished in done for token in finished.tokens] == truth[:21]
    assert any(finished.accepted for finished in done)
    script.catch_up(decoding.context)
    assert_same(model, snapshot(model, [*decoding.state.layers, *script.predictor.state.layers]), states[20])


@pytest.mark.parametrize("stop_at", [None, 4])
def test_plain_decoding_leaves_no_queued_row_behind(subject, stop_at):
    model, truth, states = subject
    decoding = greedy_decoding(model, None, mtp.DepthPolicy(0))
    tokens = [prefilled(decoding, PROMPT)]
    tokens += [finished.tokens[0] for finished in rounds(decoding, 8, [truth[stop_at]] if stop_at else [])]
    assert tokens == truth[: (stop_at or 8) + 1]
    assert_same(model, snapshot(model, decoding.snapshot().state.layers), states[len(tokens) - 1][:-2])


def test_a_generation_leaves_nothing_for_the_next(subject):
    generate = functools.partial(mtp.generate, subject[0], block_size=4, max_tokens=8)
    first, other, again = generate(PROMPT), generate([5, 6, 7, 8]), generate(PROMPT)
    assert (
        (first.token_ids, first.round_drafts)
        == (again.token_ids, again.round_drafts)
        != (other.token_ids, other.round_drafts)
    )


class Counting:
    def __init__(self, ops):
        self.ops, self.calls = ops, []

    def record(self, forward):
        return None  # so that every operation is seen

    def __getattr__(self, name):
        found = getattr(self.ops, name)
        return (lambda *a, **k: self.calls.append((name, a)) or found(*a, **k)) if callable(found) else found

    def of(self, *names):
        return [arguments for name, arguments in self.calls if name in names]


@needs_mlx
@pytest.mark.parametrize("block_size", [1, 4])
def test_on_mlx_a_round_has_one_host_read_and_the_prompt_gets_no_logits(tiny_model, block_size):
    ops = Counting(make_ops("mlx", "float32"))
    model = Model(open_checkpoint(tiny_model()), ops)
    result = mtp.generate(model, list(range(30)), block_size=block_size, max_tokens=7, prefill_chunk=16)
    assert len(ops.of("read_tokens", "read_floats", "read_state")) == 1 + result.rounds
    assert len(ops.of("settle")) == 2 * (1 + (block_size > 1))  # each chunk, for the trunk and for the head
    assert sum(len(x) for x, _ in ops.of("argmax", "logits")) == 1 + result.rounds + 2 * result.drafted


def test_rollback_needs_no_second_forward_pass(tiny_model):
    ops = Counting(make_ops("cpu", "bfloat16"))
    result = mtp.generate(Model(open_checkpoint(tiny_model()), ops), PROMPT, block_size=4, max_tokens=8)
    assert result.accepted < result.drafted
    assert len(ops.of("gated_delta")) == 3 * (1 + result.rounds)
