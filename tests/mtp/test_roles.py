"""Drafters and depth policies."""

import json
import math
import random
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mtp
from environment import BACKENDS
from mtp.drafters import LookupDrafter
from mtp.policies import Auto
from mtp_experiments.traces import play


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(1, 5), st.integers(1, 4))
def test_lookup_copies_after_the_longest_latest_match(tokens, count, step):
    drafter, context = LookupDrafter(None), type("Context", (), {})
    for end in range(1, len(tokens) + 1, step):
        context.tokens = text = tokens[:end]
        matches = [(n, at) for at in range(end) for n in range(2, at + 1) if text[at - n : at] == text[-n:]]
        expected = (text[max(matches)[1] :] * count)[:count] if matches else []
        if sum(n == 2 for n, _ in matches) <= 16:
            assert [draft.token for draft in drafter.propose(context, count)] == expected


@pytest.mark.filterwarnings("ignore:only 0 of")
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_drafter_and_policy_gives_the_plain_text(tiny_model, backend):
    model, prompt = mtp.load(tiny_model(), backend=backend, dtype="float32"), [5, 6, 7, 8]
    plain = mtp.generate(model, prompt, block_size=1, max_tokens=12, ignore_eos=True).token_ids
    choices = [{"drafter": "head+lookup"}, {"block_size": "auto"}, {"min_confidence": 0.01, "block_size": 5}]
    for options in (*choices, {"draft_model": model, "block_size": 5}, {"draft_model": model, "min_confidence": 1e-9}):
        result = mtp.generate(model, prompt, max_tokens=12, ignore_eos=True, **options)
        assert result.token_ids == plain
        assert "draft_model" not in options or result.accepted == result.drafted > 0  # it drafts for itself


@pytest.mark.parametrize("backend", BACKENDS)
def test_lookup_needs_no_head(command, tiny_model, backend):
    flags = ("--model", tiny_model("llama"), "--prompt-ids", "1,2,3", "--max-tokens", 150, "--ignore-eos", "--json")
    flags += ("--backend", backend, "--dtype", "float32", "--presence-penalty", -5)  # so that it repeats itself
    plain, copied = (command("mtp", "generate", *flags, *more).json for more in ((), ("--drafter", "lookup")))
    assert plain["token_ids"] == copied["token_ids"] and copied["accepted"] > 10 and copied["block_size"] == 3


@pytest.mark.parametrize("proposal", [-1, 10**6, 1.5, "a"])
def test_a_bad_draft_is_refused_before_it_reaches_a_kernel(proposal):
    drafter = type("Bad", (mtp.Drafter,), {"propose": lambda *_: [proposal]})
    with pytest.raises(mtp.MtpError, match="must propose token ids"):
        mtp.generate(mtp.load(backend="cpu"), "a", drafter=drafter)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--top-p", 1.5), "top_p must be"),
        (("--temperature", "nan"), "temperature must be"),
        (("--temperature", 1, "--seed", -1), "seed must be"),
        (("--block-size", "many"), "or auto"),
        (("--verifier", "blok"), "did you mean block?"),
        (("--drafter", "model"), "--draft-model"),
        (("--min-confidence", 2), "from 0 to 1"),
    ],
)
def test_bad_flags(command, flags, words):
    assert words in command("mtp", "generate", "--prompt", "a", *flags).error


def test_a_draft_model_must_have_the_same_tokens(command, tiny_model, tmp_path):
    path = shutil.copytree(tiny_model(), tmp_path / "m") / "tokenizer.json"
    content = json.loads(path.read_text())
    content["model"]["vocab"] = {token: n ^ (50 < n // 2 < 400) for token, n in content["model"]["vocab"].items()}
    path.write_text(json.dumps(content))
    assert "has other tokens" in command("mtp", "generate", "--prompt", "a", "--draft-model", "m").error


class Simulated:
    """A made-up machine, whose speed wanders and whose timer is noisy. Nothing here is really timed."""

    def __init__(self, per_row, per_draft):
        self.per_row, self.per_draft = per_row, per_draft

    def speedup(self, policy, agreements):
        chance, observe, steps, level = random.Random(0), policy.observe, [], 0
        chains = [
            ([0 if chance.random() < p else 1 for _ in range(7)], [chance.random() for _ in range(7)])
            for p in agreements
        ]

        def timed(finished):
            nonlocal level
            level = 0.98 * level + chance.gauss(0, 0.04)
            drafting, verifying = self.per_draft * len(finished.confidences), 1 + self.per_row * len(finished.drafts)
            steps.append(drafting + verifying)
            speed = 0.02 * math.exp(level + chance.gauss(0, 0.08))
            observe(mtp.Round(**vars(finished) | {"seconds": steps[-1] * speed, "draft_s": drafting * speed}))

        policy.observe = timed
        return sum(len(finished.tokens) for finished in play(([0] * (len(chains) + 1), chains), policy)) / sum(steps)


@pytest.mark.parametrize(
    "machine", [Simulated(0.5, 0.07), Simulated(0.1, 0.05), Simulated(0.15, 0.25)], ids=["moe", "gpu", "small"]
)
@pytest.mark.parametrize("agreement", [0, 0.6, 0.82, 0.93])
def test_in_simulation_auto_is_near_the_best_fixed_depth(machine, agreement):
    text = [agreement] * 4000
    best = max(machine.speedup(mtp.DepthPolicy(depth), text) for depth in range(8))
    assert machine.speedup(Auto(7), text) >= 0.96 * best


def test_in_simulation_auto_starts_again_when_drafts_become_good():
    machine, text = Simulated(0.2, 0.05), [0] * 1000 + [0.9] * 2000
    ideal = 3000 / (1000 + 2000 / machine.speedup(mtp.DepthPolicy(4), text[1000:]))
    assert machine.speedup(Auto(7), text) >= 0.92 * ideal
