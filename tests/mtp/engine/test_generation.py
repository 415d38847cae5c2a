import json

import numpy as np
import pytest
import torch

import mtp
import tiny
from environment import BACKENDS
from mtp.model import DEMO
from mtp.speculation.acceptance import Acceptance

PROMPT = "Continue the story: It rained all week, and nobody called."


@pytest.fixture(scope="module")
def demo():
    return mtp.load(backend="cpu")


@pytest.mark.parametrize(
    "flags",
    [(), ("--dtype", "float16"), ("--bits", 4), ("--bits", 3, "--dtype", "float16"), ("--bits", 4, "--format", "gguf")],
)
def test_cpu_tokens_are_identical_for_every_block_size_thread_count_and_chunk(command, flags):
    assert not flags or command("mtp", "convert", "demo", "m", *flags).status == 0
    models = [mtp.load("m" if flags else "demo", backend="cpu", threads=threads) for threads in (1, 2, 3)]
    long_prompt = PROMPT * 13  # decoding then crosses a page of the KV cache
    results = [
        mtp.generate(
            models[size % 3], long_prompt, block_size=size, max_tokens=48, ignore_eos=True, prefill_chunk=chunk
        )
        for size, chunk in zip(range(1, 17), [512, 1, 7, 64] * 4, strict=True)
    ]
    assert len({tuple(result.token_ids) for result in results}) == 1
    assert all(result.accepted for result in results[1:])
    assert sum(result.accepted < result.drafted for result in results) >= 8  # these rolled back
    assert np.array_equal(*(model.logits(results[0].prompt_ids) for model in models[1:]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_stream_adds_up_to_the_text(backend):
    model = mtp.load(backend=backend, dtype="float32")
    pieces = list(mtp.stream(model, PROMPT, max_tokens=10))
    assert len(pieces) > 5
    assert "".join(pieces) == mtp.generate(model, PROMPT, max_tokens=10, block_size=1).text


def test_counts_add_up(demo):
    result = mtp.generate(demo, PROMPT, max_tokens=30, ignore_eos=True)
    assert (result.block_size, result.stop_reason, len(result.token_ids)) == (3, "length", 30)
    assert 1 + result.rounds + result.accepted == 30
    assert result.drafted == sum(map(len, result.round_drafts))
    assert result.decode_tok_s == pytest.approx(29 / result.decode_s)
    assert mtp.generate(demo, PROMPT, max_tokens=1).decode_tok_s is None


def test_a_stop_token_ends_the_answer_and_stays_out_of_its_text(demo, tmp_path):
    tokens = mtp.generate(demo, PROMPT, max_tokens=20).token_ids
    count = tokens.index(tokens[6]) + 1
    folder = tiny.rewritten(DEMO, tmp_path / "m")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens[6]}))
    model = mtp.load(folder, backend="cpu")
    result = mtp.generate(model, PROMPT, block_size=8)
    assert (result.token_ids, result.stop_reason) == (tokens[:count], "stop")
    assert result.text == "".join(mtp.stream(model, PROMPT)) == model.checkpoint.tokenizer.decode(tokens[: count - 1])
    assert mtp.generate(model, PROMPT, max_tokens=20, ignore_eos=True).token_ids == tokens


def test_decoding_ends_at_the_context(tiny_model):
    result = mtp.generate(mtp.load(tiny_model(), backend="cpu"), [1] * 1020, block_size=8)
    assert (len(result.token_ids), result.stop_reason) == (5, "length")


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ([], {}),
        ([1.5], {}),
        (None, {}),
        ("\udcff", {}),
        ("a", {"block_size": 0}),
        ("a", {"block_size": 17}),
        ("a", {"block_size": 2.0}),
        ("a", {"max_tokens": 0}),
    ],
)
def test_bad_requests_raise_at_the_call(demo, prompt, options):
    for call in (mtp.generate, mtp.stream):
        with pytest.raises(mtp.MtpError):
            call(demo, prompt, **options)


def test_a_misspelt_option_is_not_ignored(demo):
    with pytest.raises(TypeError, match="blocksize"):
        mtp.generate(demo, "a", blocksize=2)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("prefix", "whose"), [("model.language_model.layers.1", "model"), ("mtp.layers.0", "head")])
def test_fp16_overflow_is_named_and_bf16_survives_it(tiny_model, tmp_path, backend, prefix, whose):
    def amplify(tensors):
        return {
            name: weight * 2000 if name.startswith(f"{prefix}.mlp.shared_expert.") else weight
            for name, weight in tensors.items()
        }

    folder = tiny.rewritten(tiny_model(), tmp_path / "m", amplify)
    assert len(mtp.generate(mtp.load(folder, backend=backend), [1, 2], max_tokens=4).token_ids) == 4
    with pytest.raises(mtp.MtpError, match=f"the {whose}'s logits are not finite: FP16 overflow"):
        mtp.generate(mtp.load(folder, backend=backend, dtype="float16"), [1, 2], max_tokens=4)


def test_a_nan_in_fp16_weights_is_not_called_overflow(tiny_model, tmp_path):
    folder = tiny.rewritten(
        tiny_model(dtype="float16"), tmp_path / "m", lambda t: t | {"lm_head.weight": t["lm_head.weight"] * torch.nan}
    )
    with pytest.raises(mtp.MtpError, match=r"tensor lm_head .* holds a NaN"):
        mtp.load(folder, backend="cpu").logits([1])


def test_acceptance_follows_its_definitions():
    acceptance = Acceptance.count([(2, 2), (2, 1), (2, 0), (1, 1), (0, 0)], depth=2)
    assert (acceptance.rate, acceptance.length, acceptance.survival) == (4 / 7, 1 + 4 / 5, [3 / 5, 1 / 5])


@pytest.mark.parametrize(
    ("accepted", "tried", "warns"), [(0, 5, False), (0, 20, True), (20, 100, True), (45, 100, False)]
)
def test_low_acceptance_needs_evidence(accepted, tried, warns):
    assert (Acceptance(tried, [tried], [accepted]).warning is not None) == warns
