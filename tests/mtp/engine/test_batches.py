"""Sequences that share a pass, or start from a snapshot, give what they give alone and cold."""

from collections import deque

import pytest

import mtp
from environment import needs_mlx
from mtp.engine.generation import Generation
from mtp.engine.prefixes import Prefixes
from mtp.speculation.policies import AutoByBatch
from mtp.speculation.round_costs import TimedPolicy

PROMPTS = ["Explain: sockets", "Continue the story: It was late.", "Explain: lists and the things that they hold", "Hi"]


@pytest.fixture(scope="module")
def model():
    return mtp.load(backend="cpu")


def trace(result):
    return result.token_ids, result.round_drafts, result.round_accepted


@pytest.mark.parametrize(
    "options",
    [{"block_size": 1}, {"block_size": 4}, {"temperature": 0.9, "seed": 3}, {"drafter": "head+lookup"}],
    ids=str,
)
def test_each_of_a_batch_equals_its_solo_run(model, options):
    together = mtp.generate(model, PROMPTS, batch_size=3, max_tokens=30, **options)
    assert list(map(trace, together)) == [trace(mtp.generate(model, p, max_tokens=30, **options)) for p in PROMPTS]


@pytest.mark.parametrize("min_confidence", [0, 1e-9])
def test_auto_starts_a_batch_with_the_learner_of_its_size(model, min_confidence):
    class DeepWhenAlone(TimedPolicy):
        def __init__(self, most, sequences):
            super().__init__(most if sequences == 1 else 1)

        def learn(self, rounds):
            pass

    def policy(most):
        return AutoByBatch(most, DeepWhenAlone)

    options = {"policy": policy, "block_size": 4, "max_tokens": 12, "min_confidence": min_confidence}
    for prompts, drafts in ((PROMPTS[:1], 3), (PROMPTS[:2], 1), (PROMPTS[:1], 3)):
        assert {len(result.round_drafts[0]) for result in mtp.generate(model, prompts, **options)} == {drafts}


@needs_mlx
@pytest.mark.parametrize("block_size", [1, 3])
def test_a_batch_on_mlx(tiny_model, block_size):
    rows, options = [[1, 2, 3], [9], [4, 5]], {"block_size": block_size, "max_tokens": 5}
    ours, theirs = (mtp.load(tiny_model(), backend=name, dtype="float32") for name in ("cpu", "mlx"))
    together = mtp.generate(theirs, rows, batch_size=2, **options)
    assert list(map(trace, together)) == [trace(mtp.generate(ours, row, **options)) for row in rows]


def test_one_pass_over_the_weights_serves_a_batch(model):
    def lm_head_bytes(prompts):
        before = model.ops.costs()["lm_head"].bytes
        mtp.generate(model, prompts, block_size=1, max_tokens=41, ignore_eos=True)
        return model.ops.costs()["lm_head"].bytes - before

    assert lm_head_bytes(PROMPTS) < 1.2 * lm_head_bytes(PROMPTS[:1])


def test_prompt_ids_take_rows(command, model):
    found = command("mtp", "generate", "--prompt-ids", "5,6,7; 8", "--max-tokens", 6, "--backend", "cpu", "--json").json
    wanted = [mtp.generate(model, row, max_tokens=6).token_ids for row in ([5, 6, 7], [8])]
    assert [result["token_ids"] for result in found["results"]] == wanted
    assert "row 2" in command("mtp", "generate", "--prompt-ids", "5;;8").error


def continued(model, prompt, prefixes, borders=(), **options):
    generation = Generation(model, prompt, **{"block_size": 5, "max_tokens": 24, "ignore_eos": True} | options)
    deque(generation.prefill(prefixes, borders), 0)
    generation.run()
    generation.keep(prefixes)
    return generation


@pytest.mark.parametrize("drafter", ["head", "lookup", "head+lookup"])
@pytest.mark.parametrize("length", [1, 2, 9, 10, 11, 12])
def test_a_continued_answer_equals_a_cold_start(model, drafter, length):
    prefixes = Prefixes(10**8)
    first = continued(model, PROMPTS[0], prefixes, max_tokens=length, drafter=drafter)
    history = first.request.prompt_ids + first.token_ids
    for more in ([40, 41, 42], [50]):  # the second shows that the first left the snapshot as it was
        warm, cold = (continued(model, history + more, held, drafter=drafter) for held in (prefixes, Prefixes(0)))
        assert (warm.cached, cold.cached) == (len(history) - 1, 0)
        assert trace(warm.result()) == trace(cold.result())


def test_an_answer_that_ends_inside_an_accepted_block_is_reused(model):
    whole = continued(model, PROMPTS[0], Prefixes(0), max_tokens=60)
    seen = whole.token_ids[:1]
    for finished in whole.rounds:
        if finished.accepted >= 2 and finished.tokens[0] not in seen:
            break
        seen += finished.tokens
    stopping = mtp.load(backend="cpu")
    stopping.checkpoint.stop_ids = frozenset(finished.tokens[:1])
    first = continued(stopping, PROMPTS[0], prefixes := Prefixes(10**8), max_tokens=60, ignore_eos=False)
    assert first.rounds[-1].drafts[:2] == finished.tokens[:2] and first.rounds[-1].tokens == finished.tokens[:1]
    history = first.request.prompt_ids + first.token_ids
    warm, cold = (continued(stopping, [*history, 40, 41], held) for held in (prefixes, Prefixes(0)))
    assert warm.cached == len(history) - 1 and trace(warm.result()) == trace(cold.result())


@needs_mlx
def test_reuse_on_mlx(tiny_model):
    model, prefixes, prompt = mtp.load(tiny_model(), backend="mlx", dtype="float32"), Prefixes(10**8), list(range(12))
    continued(model, prompt, prefixes, borders=[8], max_tokens=3)
    warm, cold = (continued(model, [*prompt[:8], 99], held, max_tokens=4) for held in (prefixes, Prefixes(0)))
    assert warm.cached == 7 and trace(warm.result()) == trace(cold.result())


def test_snapshots_keep_to_their_bound_and_the_oldest_go(model):
    continued(model, [1, 0], probe := Prefixes(10**8), max_tokens=2)
    prefixes = Prefixes(int(3.5 * probe.bytes))
    kept = [continued(model, [1, token], prefixes, max_tokens=2) for token in range(6)]
    assert prefixes.bytes == 3 * probe.bytes
    assert [bool(prefixes.longest(g.request.prompt_ids + g.token_ids)) for g in kept] == [False] * 3 + [True] * 3
