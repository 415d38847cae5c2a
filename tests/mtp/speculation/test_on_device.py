"""Sampling on MLX against the host's, which `test_sampling.py` holds to transformers."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import mtp
from decoding import prefilled, rounds
from environment import first_only, needs_mlx
from mtp.engine.acceptors import SamplingAcceptor
from mtp.engine.decoding import Decoding
from mtp.engine.device_acceptor import DeviceAcceptor
from mtp.engine.generation import Generation
from mtp.predictors import Prediction, as_tokens
from mtp.speculation import verifiers
from mtp.speculation.auto_tree import AutoTree
from mtp.speculation.contracts import NonFiniteLogits
from mtp.speculation.on_device import DeviceSampling
from mtp.speculation.policies import Auto
from mtp.speculation.sampling import Sampler, Sampling, SharedNoise, Stream, all_ids
from mtp_kernels.backends import make_ops
from mtp_kernels.backends.reference import ReferenceOps
from mtp_runtime.layers import Hidden
from mtp_runtime.state import Batch, State

pytestmark = needs_mlx
TOKENS = 4
TARGET = np.random.default_rng(0).normal(0, 1, (TOKENS, TOKENS)).astype(np.float32)  # logits by the last token
DRAFT = TARGET + np.random.default_rng(1).normal(0, 1, TARGET.shape).astype(np.float32)
VERIFIERS = [verifiers.coupled, verifiers.rejection, verifiers.block]


@given(
    st.builds(
        Sampling,
        temperature=st.sampled_from([1e-9, 0.8, 3]),
        top_k=st.sampled_from([0, 1, 20, 900]),
        top_p=st.sampled_from([0, 0.5, 0.95, 1]),
        min_p=st.sampled_from([0, 0.05, 1]),
        repetition_penalty=st.sampled_from([0.8, 1, 1.5]),
        presence_penalty=st.sampled_from([-1, 0, 1.5]),
        frequency_penalty=st.sampled_from([-0.5, 0, 0.7]),
    ),
    st.integers(0, 99),
    st.sampled_from([0, 6]),
)
def test_each_rows_distribution_is_the_hosts_even_with_ties(settings, seed, decimals):
    rng, ops = np.random.default_rng(seed), make_ops("mlx", "float32")
    logits = rng.normal(0, 3, (3, 300)).round(decimals).astype(np.float32)
    (prompt, emitted, drafts), sampler = rng.integers(0, 300, (3, 40)).tolist(), Sampler(settings, Stream(0), 300)
    sampler.advance(prompt, answer=False)
    sampler.advance(emitted)
    weights = ops.read_floats(DeviceSampling(ops, sampler).weights(ops.activations(logits), drafts))
    for row, found in enumerate(weights):
        wanted = sampler.distribution(logits[row], drafts[: 38 + row]).at(all_ids(300))
        np.testing.assert_allclose(found / found.sum(), wanted, atol=1e-5)


class Chain:
    """A target whose hidden state is its last token."""

    config = type("Config", (), {"vocabulary": TOKENS, "recurrent": ()})

    def __init__(self, ops, table=TARGET):
        self.ops, self.table = ops, ops.activations(table)

    def new_state(self):
        return State([], ())

    def forward(self, tokens, state, speculative=False, tapped=(), tree=None):
        (state.states[0] if isinstance(state, Batch) else state).pending = len(tokens) * speculative
        return Hidden(tokens, tokens)

    def prefill(self, tokens, state, images, tapped):
        return self.forward(tokens, state)

    def traffic(self):
        return None

    def device_logits(self, hidden):
        return self.table[hidden.normed]

    def logits(self, hidden):
        return self.ops.read_floats(self.device_logits(hidden))


class Guesser(mtp.Drafter):
    """Drafts from its own table, for the tokens `ids`: on the device, on the host, or with no chance at all."""

    def __init__(self, ops, ids, where, table=DRAFT):
        self.ops, self.ids, self.where, self.table = ops, ids, where, ops.activations(table[:, ids])

    def prediction(self, last):
        row = self.table[as_tokens(self.ops, [last])[0]]
        there = (lambda: (self.ops.tokens(self.ids), row)) if self.where == "device" else None
        return Prediction(None, lambda: (np.array(self.ids), self.ops.read_floats(row)[0]), there)

    def propose(self, context, count):
        drafts = []
        for _ in range(count):
            draft = context.choose(self.prediction([*context.tokens, *drafts][-1]), drafts)
            drafts.append(draft.token)
            yield self.ids[0] if self.where == "nowhere" else draft


CASES = {
    "top-k and top-p": (Sampling(0.7, top_k=3, top_p=0.75), [0, 1, 2, 3], "device"),
    "penalties and a trimmed vocabulary": (
        Sampling(1, min_p=0.05, repetition_penalty=1.5, presence_penalty=0.5, frequency_penalty=0.1),
        [1, 3],
        "device",
    ),
    "drafts from the host": (Sampling(1), [0, 1, 3], "host"),
    "drafts that are certain": (Sampling(1), [2], "nowhere"),
    "greedy with a penalty": (Sampling(frequency_penalty=0.4), [0, 1, 2, 3], "device"),
}


def answer(target, drafter, settings, verifier, seed, depth, length, acceptor=None):
    sampler = Sampler(settings, (SharedNoise if verifier is verifiers.coupled else Stream)(seed), TOKENS)
    acceptor = (acceptor or (DeviceAcceptor if target.ops.sampler else SamplingAcceptor))(target, sampler, verifier)
    decoding = Decoding(target, drafter, mtp.DepthPolicy(depth), sampler, acceptor)
    return (prefilled(decoding, [0]), *(t for finished in rounds(decoding, length - 1) for t in finished.tokens))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("verifier", VERIFIERS)
def test_a_seed_gives_the_hosts_text(verifier, case):
    settings, *drafting = CASES[case]
    host, device = ((Chain(ops), Guesser(ops, *drafting)) for ops in (ReferenceOps(), make_ops("mlx", "float32")))
    for depth in (0, 1, 4):  # with none, each pass is queued before the last one's token is known
        wanted = answer(*host, settings, verifier, depth, depth, 30)
        assert answer(*device, settings, verifier, depth, depth, 30) == wanted
    assert answer(*device, settings, verifier, 4, 4, 30, SamplingAcceptor) == wanted  # as a researcher's own reads


@pytest.mark.parametrize("case", list(CASES)[:2])
@pytest.mark.parametrize("verifier", VERIFIERS)
@pytest.mark.thorough
def test_every_verifier_keeps_the_targets_distribution(verifier, case):
    """A chi-square test of whole answers from the real loop. One of the six would fail by chance once in 170."""
    (settings, *drafting), ops, runs, length = CASES[case], make_ops("mlx", "float32"), 2500, 4
    roles = Chain(ops), Guesser(ops, *drafting)
    counts = Counter(answer(*roles, settings, verifier, seed, 2, length) for seed in range(runs))
    (sampler := Sampler(settings, Stream(0), TOKENS)).advance([0], answer=False)

    def chance(tokens):
        steps = (sampler.distribution(TARGET[(0, *tokens)[at]], tokens[:at]) for at in range(length))
        return np.prod([step.probability(token) for step, token in zip(steps, tokens, strict=True)])

    answers = list(itertools.product(range(TOKENS), repeat=length))
    observed, expected = np.array([counts[each] for each in answers]), runs * np.array(list(map(chance, answers)))
    pooled = ([*values[expected >= 5], values[expected < 5].sum() + 1] for values in (observed, expected))
    assert not observed[expected == 0].any() and stats.chisquare(*pooled, sum_check=False).pvalue > 0.001


@pytest.mark.parametrize("verifier", VERIFIERS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_broken_logits_are_blamed_on_their_owner(verifier, value):
    ops, sure = make_ops("mlx", "float32"), 50 * np.roll(np.eye(TOKENS, dtype=np.float32), 1, 1)  # 0, 1, 2, 3, 0...
    broken = sure.copy()
    broken[2, 0] = value
    for whose, (target, draft) in {"model": (broken, sure), "head": (sure, broken)}.items():
        roles = Chain(ops, target), Guesser(ops, [0, 1, 2, 3], "device", draft)
        with pytest.raises(NonFiniteLogits, match=whose):
            answer(*roles, Sampling(1, top_p=0.9), verifier, 0, 3, 5)


@pytest.mark.parametrize(
    "options",
    first_only(
        {"block_size": 3, "verifier": "block", "presence_penalty": 0.5},
        {"block_size": 3, "tree_nodes": 4, "verifier": "rejection"},
        {"block_size": 1, "repetition_penalty": 1.3},
        {"block_size": 3, "drafter": "head+lookup"},
        {"block_size": 4, "min_confidence": 0.02, "verifier": "rejection"},
        count=2,
    ),
)
def test_a_model_gives_the_cpu_back_ends_text_and_logprobs(tiny_model, options):
    def run(backend):
        model = mtp.load(tiny_model(), backend=backend, dtype="float32")
        generation = Generation(model, [1, 2, 3], temperature=0.8, top_k=20, seed=5, max_tokens=10, **options)
        plain = mtp.generate(model, [1, 2, 3], temperature=0.8, top_k=20, seed=5, max_tokens=10, **options)
        generation.record_logprobs(1)
        assert generation.run().token_ids == plain.token_ids
        return plain.token_ids, plain.round_drafts, [each.logprob for each in generation.logprobs]

    *tokens, logprobs = run("mlx")
    *wanted, wanted_logprobs = run("cpu")
    assert tokens == wanted and logprobs == pytest.approx(wanted_logprobs, abs=1e-3)


@pytest.mark.parametrize("policy", [Auto, AutoTree])
def test_auto_times_a_plain_step_while_passes_overlap(monkeypatch, policy):
    """On a made-up clock, the host takes 1 to build a pass, and the device 1 to run one, whatever its rows."""
    ops, clock, ready = make_ops("mlx", "float32"), [0.0], {}
    target, read_tokens = Chain(ops), ops.read_tokens

    def start(array):
        clock[0] += 1
        ready[id(array)] = max(clock[0], *ready.values(), 0) + 1

    def read(array):
        clock[0] = max(clock[0], ready[id(array)])
        return read_tokens(array)

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    ops.start, ops.read_tokens = start, read
    sampler, auto = Sampler(Sampling(1, top_k=1), SharedNoise(0), TOKENS), policy(1)
    drafter = Guesser(ops, [0, 1, 2, 3], "host", TARGET)
    decoding = Decoding(target, drafter, auto, sampler, DeviceAcceptor(target, sampler, verifiers.coupled))
    prefilled(decoding, [0])
    played = list(rounds(decoding, 150))
    assert {finished.seconds for finished in played if finished.steady and not finished.drafts} == {1}
    assert 1.3 < auto.costs.verify[1] <= 2  # it learns slowly towards 2; from lone plain steps, it would find 1
