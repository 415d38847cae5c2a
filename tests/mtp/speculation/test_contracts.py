"""Drafters and depth policies."""

import functools
import json
import re
import shutil

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import mtp
from environment import BACKENDS, ROOT
from mtp.speculation.drafters.lookup import LookupDrafter


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(1, 5), st.integers(1, 4))
@example([0, 1, 0, 1], 3, 1)
def test_lookup_copies_after_the_longest_latest_match(tokens, count, step):
    drafter, context = LookupDrafter(None), type("Context", (), {"tree_nodes": None})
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


def test_a_verifier_that_wraps_coupled_declares_the_shared_noise_or_is_told_to():
    def wrapper(drafts, target, random):
        return mtp.verifiers.coupled(drafts, target, random)

    generate = functools.partial(mtp.generate, mtp.load(backend="cpu"), "Hi", temperature=1, seed=3, max_tokens=24)
    with pytest.warns(mtp.MtpWarning, match="shares_noise=True"):
        assert generate(verifier=wrapper).token_ids != generate().token_ids
    declared = generate(verifier=mtp.verifiers.declare(shares_noise=True)(wrapper))
    assert (declared.token_ids, declared.round_drafts) == (generate().token_ids, generate().round_drafts)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_researcher_can_write_the_head_drafter(tiny_model, backend, temperature):
    """The example in docs/extending.md."""
    (code,) = re.findall(r"(?s)```python\n(class OwnHead.*?)```", (ROOT / "docs/extending.md").read_text())
    exec(code, found := {"mtp": mtp})
    model, options = mtp.load(tiny_model(), backend=backend), {"temperature": temperature, "seed": 1, "max_tokens": 6}
    own, built_in = (mtp.generate(model, [5, 6, 7], drafter=d, **options) for d in (found["OwnHead"], "head"))
    assert own.round_drafts == built_in.round_drafts and own.drafted


def test_a_greedy_policy_that_reads_no_confidence_has_its_dropped_drafts_counted():
    seen = []

    class Regretful(mtp.DepthPolicy):
        observe = seen.append

        def depth(self, confidences):
            return 1 if len(confidences) == 2 else 2

    mtp.generate(mtp.load(backend="cpu"), "Hi", policy=Regretful, max_tokens=12)
    assert (len(seen[0].drafts), len(seen[0].dropped)) == (1, 1)
