"""Sampling against transformers, and every verifier against the target's own distribution of sequences."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from transformers import generation as theirs

import mtp
from decoding import prefilled, rounds
from environment import BACKENDS, first_only
from mtp.engine.acceptors import SamplingAcceptor
from mtp.engine.decoding import Decoding
from mtp.speculation import verifiers
from mtp.speculation.contracts import parents_of
from mtp.speculation.policies import Cutoff
from mtp.speculation.sampling import Distribution, Sampler, Sampling, SharedNoise, Stream, all_ids
from mtp_kernels import draws
from mtp_kernels.backends.reference import ReferenceOps
from mtp_runtime.layers import Hidden
from mtp_runtime.state import Batch, State

PROMPT = "Continue the story: It rained all week."
TOKENS, LENGTH, RUNS = 4, 4, 2500
TARGET = np.random.default_rng(0).normal(0, 1, (TOKENS, TOKENS)).astype(np.float32)  # logits by the last token
DRAFT = TARGET + np.random.default_rng(1).normal(0, 1, TARGET.shape).astype(np.float32)


def reference(settings, logits, prompt, answer):
    """transformers has no presence or frequency penalty, which are subtractions."""
    steps = [
        theirs.TemperatureLogitsWarper(float(settings.temperature)),
        theirs.TopKLogitsWarper(settings.top_k or 10**6),
    ]
    steps += [theirs.TopPLogitsWarper(settings.top_p), theirs.MinPLogitsWarper(settings.min_p)]
    ids, scores = torch.tensor([[*prompt, *answer]]), torch.tensor(logits[None], dtype=torch.float64)
    scores = theirs.RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty))(ids, scores)
    scores[0, sorted(set(answer))] -= settings.presence_penalty
    for token in answer:
        scores[0, token] -= settings.frequency_penalty
    return theirs.LogitsProcessorList(steps)(ids, scores).softmax(-1)[0].numpy()


@given(
    st.builds(
        Sampling,
        temperature=st.sampled_from([0.1, 0.8, 3]),
        top_k=st.sampled_from([0, 1, 20, 900]),
        top_p=st.sampled_from([0, 0.5, 0.95, 1]),
        min_p=st.sampled_from([0, 0.05, 1]),
        repetition_penalty=st.sampled_from([0.8, 1, 1.5]),
        presence_penalty=st.sampled_from([-1, 0, 1.5]),
        frequency_penalty=st.sampled_from([-0.5, 0, 0.7]),
    ),
    st.integers(0, 99),
)
def test_the_distribution_is_transformers(settings, seed):
    rng = np.random.default_rng(seed)
    logits, (prompt, emitted, drafts) = rng.normal(0, 3, 300).astype(np.float32), rng.integers(0, 300, (3, 40)).tolist()
    sampler = Sampler(settings, Stream(0), 300)
    sampler.advance(prompt, answer=False)
    sampler.advance(emitted)
    found = sampler.distribution(logits, drafts).at(all_ids(300))
    np.testing.assert_allclose(found, reference(settings, logits, prompt, emitted + drafts), atol=1e-5)


@given(st.integers(0, 2**32 - 1), st.sampled_from([2, 300, 20_000]), st.sampled_from([0, 0.3, 0.95]))
def test_the_shortcuts_of_a_large_vocabulary_change_nothing(seed, count, top_p):
    logits = np.random.default_rng(seed).normal(0, 1, count).astype(np.float32)
    ids, weights, noise = all_ids(count), draws.softmax_weights(logits, 2), SharedNoise(seed)
    np.testing.assert_allclose(weights, draws.reference_softmax_weights(logits, 2), rtol=1e-6)
    assert np.array_equal(draws.hashed_uniforms(ids, seed, 7), draws.reference_hashed_uniforms(ids, seed, 7))
    assert draws.nucleus_floor(weights, top_p) == draws.reference_nucleus_floor(weights, top_p)
    found = (settings := Sampling(1, top_p=top_p)).distribution(ids, logits)
    np.testing.assert_allclose(found.at(ids), reference(settings, logits, [0], []), atol=2e-5)
    assert noise.draw(found, 0) == (found.at(ids) / -np.log1p(-noise._uniforms(ids, 0))).argmax()


@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 0.01, 2, 30]), st.sampled_from([0, 1, 6]), st.floats(0, 0.99))
def test_the_nucleus_of_flat_peaked_and_tied_weights(seed, spread, decimals, top_p):
    logits = np.random.default_rng(seed).normal(0, spread, 50_001).round(decimals).astype(np.float32)
    weights = draws.softmax_weights(logits, 1)
    least, most = (draws.reference_nucleus_floor(weights, top_p * rounding) for rounding in (1 + 1e-6, 1 - 1e-6))
    found = draws.nucleus_floor(weights, top_p)
    assert least <= found <= most and found in weights


class Chain:
    """A target whose hidden state is its last token."""

    ops = ReferenceOps()
    config = type("Config", (), {"vocabulary": TOKENS, "recurrent": ()})

    def new_state(self):
        return State([], ())

    def forward(self, tokens, state, speculative=False, tapped=(), tree=None):
        state = state.states[0] if isinstance(state, Batch) else state
        state.pending = len(tokens) * speculative
        return Hidden(tokens, tokens)

    def prefill(self, tokens, state, images, tapped):
        return self.forward(tokens, state)

    def traffic(self):
        return None

    def logits(self, hidden):
        return TARGET[hidden.normed]


class Guesser(mtp.Drafter):
    def __init__(self, ids):
        self.ids = ids

    def propose(self, context, count):
        if context.tree_nodes:

            def after(path):
                return context.alternatives(DRAFT[(*context.tokens, *path)[-1], self.ids], path, self.ids)

            yield from mtp.drafters.grow_tree(context, count, lambda paths: map(after, paths))
            return
        drafts = []
        for _ in range(count):
            draft = context.sample(DRAFT[(context.tokens + drafts)[-1], self.ids], drafts, self.ids)
            drafts.append(draft.token)
            yield draft if len(self.ids) > 1 else draft.token


def lenient(drafts, target, random):
    """Rejection sampling, but it draws again from the target instead of from the residual."""
    for row, draft in enumerate(drafts):
        if random.uniform() * draft.distribution.probability(draft.token) >= target(row).probability(draft.token):
            return [d.token for d in drafts[:row]] + [random.draw(target(row), row)]
    return [d.token for d in drafts] + [random.draw(target(len(drafts)), len(drafts))]


def chance_of_fit(verifier, settings, ids, cutoff, nodes=None):
    """The p-value of whole answers from the real loop. The first token comes from the prefill, and is not scored."""
    counts, target = Counter(), Chain()
    for seed in range(RUNS):
        sampler = Sampler(settings, (SharedNoise if verifier is verifiers.coupled else Stream)(seed), TOKENS)
        policy = Cutoff(mtp.DepthPolicy(nodes or 2), cutoff)
        acceptor = SamplingAcceptor(target, sampler, verifier)
        decoding = Decoding(target, Guesser(ids), policy, sampler, acceptor, tree_nodes=nodes, deepest=2)
        first = prefilled(decoding, [0])
        counts[first, *(token for finished in rounds(decoding, LENGTH - 1) for token in finished.tokens)] += 1
    steps = {
        start: reference(settings, TARGET[(0, *start)[-1]], [0], start)
        for length in range(LENGTH)
        for start in itertools.product(range(TOKENS), repeat=length)
    }
    answers = list(itertools.product(range(TOKENS), repeat=LENGTH))
    expected = RUNS * np.array([np.prod([steps[answer[:i]][answer[i]] for i in range(LENGTH)]) for answer in answers])
    observed, common = np.array([counts[answer] for answer in answers]), expected >= 5
    if observed[expected == 0].any():
        return 0
    pooled = ([*values[common], values[~common].sum() + 1] for values in (observed, expected))
    return stats.chisquare(*pooled).pvalue


CASES = {
    "plain": (Sampling(1), [0, 1, 2, 3], 0),
    "top-k, top-p and a cut-off": (Sampling(0.7, top_k=3, top_p=0.75), [0, 1, 2, 3], 0.55),
    "penalties and a trimmed vocabulary": (
        Sampling(1, min_p=0.05, repetition_penalty=1.5, presence_penalty=0.5),
        [1, 3],
        0,
    ),
    "drafts that are certain": (Sampling(1), [2], 0),
}


@pytest.mark.parametrize("case", first_only(*CASES, count=2))
@pytest.mark.parametrize("verifier", [verifiers.coupled, verifiers.rejection, verifiers.block])
@pytest.mark.slow
def test_every_verifier_keeps_the_targets_distribution(verifier, case):
    """With fresh seeds, one of the twelve would fail by chance about once in a hundred."""
    assert chance_of_fit(verifier, *CASES[case]) > 0.001


@pytest.mark.parametrize("case", first_only(*CASES, count=2))
@pytest.mark.slow
def test_a_biased_verifier_fails_that_test(case):
    assert chance_of_fit(lenient, *CASES[case]) < 1e-6


@pytest.mark.parametrize(
    ("verifier", "case"),
    first_only(*itertools.product([verifiers.rejection, verifiers.coupled], CASES)),
)
@pytest.mark.slow
def test_a_tree_of_sampled_candidates_keeps_the_targets_distribution(verifier, case):
    settings, ids, cutoff = CASES[case]
    assert chance_of_fit(verifier, settings, ids, cutoff / 4, nodes=5) > 0.001


@pytest.mark.thorough
def test_siblings_that_each_meet_the_whole_target_fail_that_test():
    @verifiers.declare(takes_trees=True)
    def forgetful(drafts, target, random):
        for draft, parent in zip(drafts, parents_of(drafts), strict=True):
            ratio = target(0).probability(draft.token) / draft.distribution.probability(draft.token)
            if parent < 0 and random.uniform() < ratio:
                return [draft.token, random.draw(target(drafts.index(draft) + 1), 1)]
        return [random.draw(target(0), 0)]

    assert chance_of_fit(forgetful, *CASES["plain"], nodes=5) < 1e-6


def test_block_verification_accepts_more_than_rejection():
    """The example of Sun et al. (2024): 10/9 drafts of two against 11/9."""
    target, draft = (Distribution(all_ids(2), np.array(shares) / 3) for shares in ([1, 2], [2, 1]))
    for verifier, expected in ((verifiers.rejection, 10 / 9), (verifiers.block, 11 / 9)):
        random = Stream(0)
        blocks = ([mtp.Draft(random.draw(draft, row), 1, draft) for row in range(2)] for _ in range(6000))
        assert np.mean([len(verifier(drafts, lambda _: target, random)) - 1 for drafts in blocks]) == pytest.approx(
            expected, abs=0.04
        )


def test_shared_noise_is_exponential_and_depends_only_on_seed_position_and_id():
    ids = all_ids(248320)
    noise = np.array([-np.log1p(-SharedNoise(seed)._uniforms(ids, position)) for seed in (0, 1) for position in (5, 6)])
    assert all(stats.kstest(row, "expon").pvalue > 0.001 for row in noise)
    assert abs(np.corrcoef([*noise[:, 1:], noise[0, :-1]]) - np.eye(5)).max() < 0.01
    assert np.array_equal(-np.log1p(-SharedNoise(1)._uniforms(ids[3::1000], 6)), noise[3, 3::1000])


@pytest.mark.parametrize(
    "flags", [(), ("--top-k", 20, "--top-p", 0.95, "--presence-penalty", 1, "--drafter", "head+lookup")]
)
def test_a_seed_gives_the_same_text_at_every_block_size(command, flags):
    def run(size, seed=1):
        common = ("--prompt", PROMPT, "--temperature", 0.8, "--max-tokens", 48, "--backend", "cpu", "--json")
        return command("mtp", "generate", *common, *flags, "--seed", seed, "--block-size", size).json

    results = [run(size) for size in (1, 2, 3, 4, 5, 6, "auto")]
    assert all(result["token_ids"] == results[0]["token_ids"] != run(1, 2)["token_ids"] for result in results)
    assert all(0 < result["accepted"] < result["drafted"] for result in results[1:6])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("verifier", ["coupled", "rejection", "block"])
def test_a_reported_seed_repeats_a_run_and_one_token_left_is_greedy(tiny_model, backend, verifier):
    model = mtp.load(tiny_model(), backend=backend, dtype="float32")
    options = {"max_tokens": 8, "verifier": verifier, "ignore_eos": True}
    first = mtp.generate(model, [1, 2], temperature=1, **options)
    assert mtp.generate(model, [1, 2], temperature=1, seed=first.seed, **options).token_ids == first.token_ids
    assert (
        mtp.generate(model, [1, 2], temperature=1, top_k=1, **options).token_ids
        == mtp.generate(model, [1, 2], **options).token_ids
    )


def test_penalties_apply_to_greedy_decoding_row_by_row():
    model = mtp.load(backend="cpu")
    plain, fast = (mtp.generate(model, PROMPT, presence_penalty=100, max_tokens=40, block_size=size) for size in (1, 5))
    assert plain.token_ids == fast.token_ids and len(set(plain.token_ids)) == len(plain.token_ids) and fast.accepted


def test_a_drafters_own_distribution_may_come_in_any_order_but_must_hold_its_draft():
    distribution = mtp.Distribution([300, 200, 100], [0.5, 0.3, 0.2])
    assert [distribution.probability(token) for token in (100, 300, 7)] == [0.2, 0.5, 0]
    drafter = type("Wrong", (mtp.Drafter,), {"propose": lambda *_: [mtp.Draft(7, 1, distribution)]})
    with pytest.raises(mtp.MtpError, match="its distribution lacks"):
        mtp.generate(mtp.load(backend="cpu"), "a", drafter=drafter, temperature=1, verifier="rejection")


def test_a_policy_can_drop_only_its_last_draft():
    class Fickle(mtp.DepthPolicy):
        def depth(self, confidences):
            return 0 if len(confidences) == 3 else 3

    result = mtp.generate(mtp.load(backend="cpu"), PROMPT, policy=Fickle, block_size=4, max_tokens=8)
    assert len(result.round_drafts[0]) == 2
