"""Drafters and depth policies."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mtp
from environment import BACKENDS
from mtp.drafters import LookupDrafter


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
