"""What a researcher's own idea can reach, and the methods that are built on that."""

import functools

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import mtp
from environment import BACKENDS
from mtp.speculation import registry
from mtp.speculation.contracts import Targets
from mtp.speculation.sampling import Sampler, Sampling, Stream

PROMPT = "Continue the story: It rained all week."


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_embedding_layers_lm_head_and_raw_logits_are_transformers(tiny_model, backend):
    model, seen = mtp.load(tiny_model("llama"), backend=backend, dtype="float32"), {}
    theirs = AutoModelForCausalLM.from_pretrained(tiny_model("llama"), dtype=torch.float32)

    class Peeking(mtp.Drafter):
        layers = (-2,)

        def observe(self, context):
            seen.setdefault("rows", (context.hidden(-2), model.lm_head(context.hidden())))

        def propose(self, context, count):
            return []

    def peeking(drafts, target, random):
        seen.setdefault("raw", target.logits(0))
        return [random.draw(target(0), 0)]

    mtp.generate(model, [5, 6, 7], drafter=Peeking, verifier=peeking, max_tokens=2, repetition_penalty=3)
    with torch.no_grad():
        wanted = theirs(torch.tensor([[5, 6, 7]]), output_hidden_states=True)
    found = (model.embed([5, 6, 7]), *seen["rows"], seen["raw"])
    expected = (wanted.hidden_states[0][0], wanted.hidden_states[-2][0], wanted.logits[0], wanted.logits[0, -1])
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other.numpy(), atol=1e-4)
    assert model.shape[:3] == (theirs.config.num_hidden_layers, theirs.config.hidden_size, theirs.config.vocab_size)
    assert model.tokenizer.decode(model.tokenizer.encode("rain")) == "rain"


@pytest.mark.parametrize(
    ("name", "accepted"),
    [
        ("top_k:k=1", [0]),
        ("top_k", [0, 1, 2]),
        ("ratio:threshold=0.45", [0, 1]),
        ("typical", [0, 1, 2]),  # the perplexity is 3.3, so the bar is 0.09
        ("typical:epsilon=1:delta=0.7", [0, 1]),
    ],
)
def test_each_relaxed_rule_accepts_what_it_says_even_when_greedy(name, accepted):
    logits, random = np.log(np.float32([[0.5, 0.25, 0.17, 0.08]] * 2)), Stream(0)
    for token in range(4):
        target = Targets(Sampler(Sampling(), random, 4), logits, drafts := [mtp.Draft(token)])
        assert registry.find("verifier", name)(drafts, target, random) == [token] * (token in accepted) + [0]


def test_a_relaxed_verifier_is_marked_lossy_and_accepts_more(command):
    flags = ("mtp", "generate", "--prompt", PROMPT, "--max-tokens", 40, "--block-size", 6, "--json", "--verifier")
    exact, strict, loose = (command(*flags, name).json for name in ("coupled", "top_k:k=1", "TOP_K: k=50"))
    assert (exact["lossy"], loose["lossy"]) == (False, True) and strict["token_ids"] == exact["token_ids"]
    assert loose["accepted"] / loose["drafted"] > exact["accepted"] / exact["drafted"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"verifier": "top_k:k=0"}, "top_k's k must be a whole number of 1 or more"),
        ({"verifier": "top_k:n=2"}, "has no parameter 'n'; use k"),
        ({"verifier": "top_k:2"}, "name:key=value"),
        ({"verifier": "top_k:k=2:k=3"}, "twice"),
        ({"drafter": "lookup:shortest=0"}, "from 1 to 32"),
        ({"policy": "fixed:most=2"}, "takes none"),
    ],
)
def test_bad_parameters(options, words):
    with pytest.raises(mtp.MtpError, match=words):
        mtp.generate(mtp.load(backend="cpu"), "a", **options)


def test_the_suffix_drafter_learns_from_earlier_answers():
    generate = functools.partial(mtp.generate, mtp.load(backend="cpu"), PROMPT, max_tokens=41, ignore_eos=True)
    first, second = (generate(drafter="suffix", block_size=8) for _ in range(2))
    assert first.token_ids == second.token_ids and second.rounds <= 7 < 20 < first.rounds


def test_a_draft_model_s_own_head_saves_passes_and_changes_no_draft():
    model, small = mtp.load(backend="cpu"), mtp.load(backend="cpu")

    def run(**options):
        before = small.ops.costs()["gdn"].bytes
        result = mtp.generate(model, PROMPT, draft_model=small, block_size=6, max_tokens=48, **options)
        return result.round_drafts, small.ops.costs()["gdn"].bytes - before

    (drafts, cost), (staged_drafts, staged_cost) = run(), run(draft_drafter="head")
    assert staged_drafts == drafts and staged_cost < 0.8 * cost
