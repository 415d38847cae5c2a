"""Drafters and policies that know of experts."""

import copy
import math
import random

import numpy as np
import pytest

import mtp
import tiny
from environment import BACKENDS
from mtp.speculation.forecast import Forecast
from mtp.speculation.policies import AutoByBatch
from mtp.speculation.pricing import Priced

pytestmark = pytest.mark.filterwarnings("ignore:.*implausibly low")
PROMPT = [5, 900, 17, 33, 1200, 8, 64]
RUN = {"max_tokens": 12, "ignore_eos": True}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["granite", "moe"])
def test_drafting_with_itself(tiny_model, kind, backend):
    model = mtp.load(tiny_model(kind), backend=backend, dtype="float32", threads=1)
    plain, own = mtp.generate(model, PROMPT, block_size=1, **RUN), model.shape.experts_per_token
    whole, few = (mtp.generate(model, PROMPT, drafter=f"self:experts={n}", block_size=4, **RUN) for n in (own, 1))
    tree = mtp.generate(model, PROMPT, drafter="self", tree_nodes=4, **RUN)
    assert plain.token_ids == whole.token_ids == few.token_ids == tree.token_ids
    assert whole.accepted == whole.drafted > 0


@pytest.mark.filterwarnings("ignore:.*past_key_values")
def test_its_draft_is_that_of_transformers_with_one_expert_on_the_same_cache(tiny_model):
    torch = pytest.importorskip("torch")
    model = mtp.load(tiny_model("qwen3_moe_mixed"), backend="cpu", dtype="float32", threads=1)
    result = mtp.generate(model, PROMPT, drafter="self:experts=1", block_size=2, max_tokens=24, ignore_eos=True)
    oracle, text, at = tiny.oracle(tiny_model("qwen3_moe_mixed")), PROMPT + result.token_ids, len(PROMPT)
    sparing = copy.deepcopy(oracle)
    sparing.model.layers[1].mlp.gate.top_k = 1
    assert result.accepted < result.drafted
    for drafts, accepted in zip(result.round_drafts, result.round_accepted, strict=True):
        with torch.no_grad():
            cache = oracle(torch.tensor([text[:at]]), use_cache=True).past_key_values
            wanted = int(sparing(torch.tensor([text[at : at + 1]]), past_key_values=cache).logits.argmax())
        assert drafts in ([wanted], [])
        at += accepted + 1


def test_drafting_with_cached_experts_reads_nothing(tiny_model):
    model, read = mtp.load(tiny_model("granite"), backend="cpu", expert_cache=5, expert_lookahead=False, threads=1), []

    class Watched(mtp.drafters.SelfDrafter):
        def propose(self, context, count):
            before = model.target.traffic()
            drafts = list(super().propose(context, count))
            read.append(model.target.traffic() - before)
            return drafts

    result = mtp.generate(model, PROMPT, drafter=lambda model: Watched(model, cached=True), **RUN)
    assert result.token_ids == mtp.generate(model, PROMPT, **RUN).token_ids
    assert read and all(each.hits and not each.bytes for each in read)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tree_nodes", [None, 3])
def test_a_policy_sees_the_routing_and_the_cache(tiny_model, backend, tree_nodes):
    model, views = mtp.load(tiny_model("moe"), backend=backend, dtype="float32", expert_cache=4, threads=1), []

    class Watching(mtp.DepthPolicy):
        reads_routing = True

        def see(self, experts):
            assert np.array_equal(experts.cached, model.target.savings.stream.held())
            views.append(experts)

    result = mtp.generate(model, PROMPT, policy=Watching, tree_nodes=tree_nodes, prefill_chunk=4, **RUN)
    text = PROMPT + result.token_ids
    seen = mtp.Routing.joined([view.committed for view in views])
    whole = mtp.generate(model, text, max_tokens=1, record_routing=True).prompt_routing
    assert len(seen) >= len(text) - 3 and np.array_equal(seen.experts, whole.experts[: len(seen)])
    assert [view.drafts for view in views] == [drafts for drafts in result.round_drafts if drafts]
    assert all([own.experts.shape for own in view.drafters_routing] == [(1, 1, 3)] * len(view.drafts) for view in views)
    first, *_, last = views[0].drafters_routing
    assert tree_nodes or first != last
    assert result.prompt_routing is None


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("streamed", "tree_nodes"), [(None, None), (4, None), (4, 4)])
def test_pricing_leaves_the_text_as_it_is(tiny_model, backend, streamed, tree_nodes):
    model = mtp.load(tiny_model("moe"), backend=backend, dtype="float32", expert_cache=streamed, threads=1)
    priced = mtp.generate(model, PROMPT, policy="priced", block_size=4, tree_nodes=tree_nodes, **RUN)
    assert priced.token_ids == mtp.generate(model, PROMPT, block_size=1, **RUN).token_ids
    assert priced.drafted and not priced.lossy


def routed(tokens):
    """In both of two layers, token t goes to experts 2t and 2t + 1."""
    experts = (2 * np.array(tokens)[:, None, None] + np.zeros((2, 1), int) + np.arange(2)).astype(np.int16)
    return mtp.Routing(experts, np.full(experts.shape, 0.5, np.float32))


def test_the_forecast_learns_that_a_token_repeats_its_experts():
    forecast, chance = Forecast(2, 12, 2), random.Random(0)
    for token in (chance.randrange(5) for _ in range(200)):
        forecast.learn([token], routed([token]))
    assert forecast.chances(3)[[6, 7, 18, 19]].min() > 0.95
    assert forecast.chances(3).sum() == pytest.approx(4) == forecast.chances(5).sum()


@pytest.mark.parametrize("seed", range(3))
def test_in_simulation_pricing_beats_auto_where_drafts_differ_in_their_reads(tiny_model, seed):
    """Half of the tokens need experts from a slow disk, and no confidence tells which. Nothing is really timed."""
    model, cached = mtp.load(tiny_model("moe"), backend="cpu", threads=1), np.tile(np.arange(12) < 6, (2, 1))

    def speed(policy):
        chance, text, new, steps = random.Random(seed), [0, 1], 1, 0.0
        for _ in range(1500):
            view = mtp.ExpertView(model, text, routed(text[-new - 1 : -1]), cached)
            policy.see(view)
            if policy.depth([]):
                view.drafts.append(chance.randrange(6))
            confidences = (0.5,) * len(view.drafts)
            kept = tuple(view.drafts[: policy.depth(confidences)]) if confidences else ()
            first = view.drafts[0] if view.drafts and chance.random() < 0.4 else 5 - (view.drafts or [0])[0]
            tokens = (first, chance.randrange(6)) if kept == (first,) else (first,)
            wait = 1.2 * sum(token >= 3 for token in kept) + 0.05
            seconds = 1 + 0.1 * len(kept) + wait
            times = {"draft_s": 0.0, "wait_s": wait, "routing": routed([0, *kept])}
            noisy = seconds * math.exp(chance.gauss(0, 0.03))
            policy.observe(mtp.Round(kept, tokens, noisy, tuple(view.drafts[len(kept) :]), confidences, **times))
            text, new, steps = [*text, *tokens], len(tokens), steps + seconds
        return len(text) / steps

    assert speed(Priced(1)) > 1.05 * speed(AutoByBatch(1))
