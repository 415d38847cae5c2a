"""Recorded routing, and the expert budget."""

import numpy as np
import pytest

import mtp
import tiny
from environment import BACKENDS
from mtp.engine.batches import run_together
from mtp.engine.generation import Generation
from mtp.engine.prefixes import Prefixes

pytestmark = pytest.mark.filterwarnings("ignore:.*implausibly low")
PROMPT = [5, 900, 17, 33, 1200, 8, 64]
RUN = {"max_tokens": 12, "ignore_eos": True, "record_routing": True}


class Guesses(mtp.Drafter):
    """Proposes a known text, with every fourth token wrong."""

    text = ()
    reuses_prefixes = True

    def propose(self, context, count):
        places = range(len(context.tokens), min(len(context.tokens) + count, len(self.text)))
        return [self.text[at] + (at % 4 == 0) for at in places]


def guessing(model, prompt=PROMPT):
    text = prompt + mtp.generate(model, prompt, block_size=1, max_tokens=12, ignore_eos=True).token_ids
    return type("Known", (Guesses,), {"text": text})


@pytest.mark.parametrize("streamed", [None, 4])
@pytest.mark.parametrize("kind", ["granite", "moe", "qwen3_moe_mixed"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_recorded_routing_is_that_of_transformers(tiny_model, backend, kind, streamed):
    model = mtp.load(tiny_model(kind), backend=backend, dtype="float32", expert_cache=streamed, threads=1)
    result = mtp.generate(model, PROMPT, drafter=guessing(model), block_size=3, prefill_chunk=4, **RUN)
    assert 0 < result.accepted < result.drafted
    assert [len(routing) for routing in result.round_routing] == [len(drafts) + 1 for drafts in result.round_drafts]
    kept = [routing[: n + 1] for routing, n in zip(result.round_routing, result.round_accepted, strict=True)]
    ours = mtp.Routing.joined([result.prompt_routing, *kept])
    _, experts, weights = tiny.oracle_routing(tiny_model(kind), PROMPT + result.token_ids[:-1])
    assert np.array_equal(ours.experts, experts)
    np.testing.assert_allclose(ours.weights, weights, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_batch_gives_each_sequence_its_own_routing_and_budget(tiny_model, backend):
    model = mtp.load(tiny_model("moe"), backend=backend, dtype="float32", threads=1)
    asked = [(PROMPT, {"expert_budget": 4, "block_size": 4}), (PROMPT[2:], {"block_size": 1}), (PROMPT[1:], {})]
    together = [Generation(model, prompt, **RUN, **options) for prompt, options in asked]
    run_together(together)
    for generation, (prompt, options) in zip(together, asked, strict=True):
        ours, alone = generation.result(), mtp.generate(model, prompt, **RUN, **options)
        assert ours.token_ids == alone.token_ids
        assert np.array_equal(*(mtp.Routing.joined(each.round_routing).experts for each in (ours, alone)))


@pytest.mark.parametrize("streamed", [None, 4])
@pytest.mark.parametrize("budget", [3, 5])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_budget_bounds_a_block_and_leaves_its_first_row(tiny_model, backend, budget, streamed):
    model = mtp.load(tiny_model("moe"), backend=backend, dtype="float32", expert_cache=streamed, threads=1)
    free, bound = (mtp.generate(model, PROMPT, block_size=4, expert_budget=n, **RUN) for n in (None, budget))

    def widest(result):
        return max(len(np.unique(layer)) for rows in result.round_routing for layer in rows.experts.swapaxes(0, 1))

    assert widest(bound) == budget < widest(free)
    assert bound.lossy and not free.lossy
    assert np.array_equal(bound.prompt_routing.experts, free.prompt_routing.experts)
    assert np.array_equal(bound.round_routing[0].experts[0], free.round_routing[0].experts[0])


def test_a_budget_that_never_binds_changes_nothing(tiny_model):
    model = mtp.load(tiny_model("moe"), backend="cpu", threads=1)
    free, bound = (mtp.generate(model, PROMPT, block_size=3, expert_budget=n, **RUN) for n in (None, 9))
    assert (bound.token_ids, bound.round_routing) == (free.token_ids, free.round_routing)


def test_an_answer_under_a_budget_is_not_kept_as_a_prefix(tiny_model):
    model = mtp.load(tiny_model("moe"), backend="cpu", threads=1)
    for budget in (None, 3):
        generation, prefixes = Generation(model, PROMPT, expert_budget=budget, max_tokens=6), Prefixes(10**8)
        text = PROMPT + generation.run().token_ids
        generation.keep(prefixes)
        assert (prefixes.longest([*text, 1]) is None) == bool(budget)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("dense", {"expert_budget": 4}, "dense model.*drop --expert-budget"),
        ("dense", {"record_routing": True}, "dense model.*drop --record-routing"),
        ("dense", {"drafter": "self"}, "dense model.*drop this --drafter"),
        ("dense", {"policy": "priced"}, "dense model.*drop this --policy"),
        ("moe", {"drafter": "self:experts=4"}, "experts=3 or fewer"),
        ("moe", {"drafter": "self:cached=true"}, "give --expert-cache"),
        ("moe", {"expert_budget": 2}, "give at least 3"),
        ("moe", {"expert_budget": 4, "block_size": 1}, "limits drafts"),
    ],
)
def test_what_cannot_be_done_is_refused(tiny_model, kind, options, message):
    with pytest.raises(mtp.MtpError, match=message):
        mtp.generate(mtp.load(tiny_model(kind), backend="cpu", threads=1), PROMPT, **options)


def test_the_command_prints_routing(tiny_model, command):
    flags = ("--model", tiny_model("moe"), "--prompt-ids", "5,6", "--max-tokens", 4, "--expert-budget", 3)
    found = command("mtp", "generate", *flags, "--record-routing", "--json").json
    assert found["lossy"] and np.shape(found["prompt_routing"]["weights"]) == (2, 4, 3)
    assert len(found["round_routing"]) == found["rounds"]
