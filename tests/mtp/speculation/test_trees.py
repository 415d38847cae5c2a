"""Trees of drafts, from the drafters to the text."""

import functools
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mtp
from environment import BACKENDS
from mtp.engine.generation import Generation
from mtp.speculation.constraints import Constraints
from mtp_kernels.trees import lineages

PROMPT = "Continue the story: It rained all week. It rained all night."


@pytest.fixture(scope="module")
def demo():
    return mtp.load(backend="cpu")


@given(seed=st.integers(0, 2**32), count=st.integers(1, 20), depth=st.integers(1, 4))
def test_the_tree_is_the_best_paths_in_order(seed, count, depth):
    def shares(path):
        return np.random.default_rng([seed, *path, len(path)]).dirichlet([0.4] * 3)

    def branch(paths):
        calls.append(paths)
        return [[mtp.Draft(int(t), shares(path)[t]) for t in np.argsort(-shares(path))] for path in paths]

    calls = []
    drafts = list(mtp.drafters.grow_tree(SimpleNamespace(depth=depth, least_extended=0), count, branch))
    every = [path for length in range(depth) for path in itertools.product(range(3), repeat=length + 1)]
    every.sort(key=lambda path: -math.prod(shares(path[:at])[token] for at, token in enumerate(path)))
    assert [tuple(drafts[at].token for at in path) for path in lineages([d.parent for d in drafts])] == every[:count]
    assert len(calls) <= depth


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize(
    "options",
    [
        {"drafter": "head"},
        {"drafter": "head+lookup", "policy": "auto"},
        {"drafter": "lookup"},
        {"drafter": "suffix", "min_confidence": 0.1},
        {"draft_model": "demo", "draft_bits": 4, "draft_drafter": "head+lookup"},
    ],
    ids=lambda options: options.get("drafter", "model"),
)
def test_a_tree_gives_the_plain_text(demo, options, temperature):
    generate = functools.partial(mtp.generate, demo, PROMPT, max_tokens=48, temperature=temperature, seed=1)
    tree = generate(block_size=5, tree_nodes=9, ignore_eos=True, **options)
    assert tree.token_ids == generate(block_size=1, ignore_eos=True).token_ids and tree.drafted
    assert max(map(len, tree.round_drafts)) <= 9
    assert max(len(path) for parents in tree.round_parents for path in lineages(parents)) <= 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_predictor_s_branches_are_its_chains(tiny_model, backend):
    class Comparing(mtp.drafters.HeadDrafter):
        def propose(self, context, count):
            self.catch_up(context)
            models = [small.predictor(), small.predictor(with_head=True), dense.predictor()]
            for predictor in models:
                predictor.read(context.tokens)
            for predictor in (self.predictor, *models):
                alone = predictor.copy()
                for paths in ([(), (4,), (9,)], [(9, 2, 3), (4, 4)], [(4,), (9, 2, 7)]):
                    for path, prediction in zip(paths, predictor.branch(paths), strict=True):
                        found.append(abs(prediction.logits()[1] - alone.predict(list(path)).logits()[1]).max())
            return []

    small, dense = (mtp.load(tiny_model(kind), backend=backend, dtype="float32") for kind in ("moe", "llama"))
    found = []
    mtp.generate(small, [5, 6, 7], drafter=Comparing, max_tokens=3, ignore_eos=True)
    assert len(found) == 28 and max(found) <= (1e-4 if backend == "mlx" else 0)


def test_a_tree_accepts_more_than_a_chain_and_a_batch_changes_nothing(demo):
    prompts, options = [PROMPT, "Explain: sockets"], {"max_tokens": 64, "block_size": 4, "ignore_eos": True}
    chains, trees = (mtp.generate(demo, prompts, tree_nodes=nodes, **options) for nodes in (None, 12))
    assert [r.token_ids for r in trees] == [r.token_ids for r in chains]
    assert sum(r.rounds for r in trees) < sum(r.rounds for r in chains)
    assert trees[1].round_drafts == mtp.generate(demo, prompts[1], tree_nodes=12, **options).round_drafts


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_researcher_s_tree_is_cut_to_the_block_and_its_right_branch_is_kept(tiny_model, backend):
    model = mtp.load(tiny_model(), backend=backend, dtype="float32")
    generate = functools.partial(mtp.generate, model, [5, 6], max_tokens=7, ignore_eos=True)
    truth, rows = generate(block_size=1).token_ids, []

    class Forked(mtp.Drafter):
        layers = (-1,)

        def observe(self, context):
            rows.append(context.hidden(-1))

        def propose(self, context, count):
            a, b, c = truth[len(context.tokens) - 2 :][:3]
            tokens, parents = [a ^ 1, b, c, a, b ^ 1, b], [-1, None, None, -1, None, 3]
            return [mtp.Draft(token, parent=parent) for token, parent in zip(tokens, parents, strict=True)]

    result = generate(drafter=Forked, block_size=3, tree_nodes=6)
    assert (result.token_ids, result.round_accepted) == (truth, [2, 2])
    assert result.round_parents[0] == [-1, 0, -1, 2, 2]
    in_tree, Forked.propose = np.concatenate(rows), lambda *_: []
    rows.clear()
    generate(drafter=Forked)
    np.testing.assert_allclose(in_tree, np.concatenate(rows), atol=1e-4)


def test_a_tree_keeps_to_constraints_and_reports_its_own_path_s_logprobs(demo):
    def run(**options):
        generation = Generation(demo, PROMPT, max_tokens=24, **options)
        generation.constrain(Constraints(demo.shape.vocabulary, range(0, 2000, 3), least=24))
        generation.record_logprobs(2)
        return generation.run().token_ids, generation.logprobs

    assert run(block_size=1) == run(block_size=4, tree_nodes=8) == run(block_size=4, tree_nodes=8, drafter="lookup")


def test_a_draft_still_unpacks_as_three_fields():
    token, confidence, distribution = draft = mtp.Draft(3, 0.5, parent=-1)._replace(token=4)
    assert (token, confidence, distribution, draft.parent) == (4, 0.5, None, -1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tree_nodes": 4, "block_size": 1}, "needs drafts"),
        ({"tree_nodes": 128}, "from 1 to 127"),
        ({"tree_nodes": 4, "temperature": 1, "verifier": "block"}, "only chains"),
        ({"drafter": type("Bad", (mtp.Drafter,), {"propose": lambda *_: [mtp.Draft(1, parent=0)]})}, "earlier draft"),
        ({"draft_bits": 4}, "name one with --draft-model"),
        ({"draft_drafter": "lookup"}, "helps a draft model"),
        ({"draft_model": "demo", "draft_drafter": "suffix"}, "must be lookup"),
        ({"draft_model": "demo", "draft_bits": 7}, "use 2, 3"),
    ],
)
def test_what_cannot_go_together_is_refused(demo, options, words):
    with pytest.raises(mtp.MtpError, match=words):
        mtp.generate(demo, "a", **options)
