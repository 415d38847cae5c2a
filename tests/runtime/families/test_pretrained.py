"""Real pretrained models against transformers. They are skipped only where the Hub does not serve them."""

import huggingface_hub
import numpy as np
import pytest
import torch

import mtp
import tiny
from environment import ROOT, first_only
from mtp.model import resolve
from mtp_runtime.read.opening import locate, open_checkpoint
from mtp_runtime.write.mlx_folder import write_mlx
from reference_head import ReferenceHead

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
pytestmark = pytest.mark.slow


def downloaded(name):
    """The Hub's own client says whether it can be had, so that a fault in ours fails the test."""
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except (huggingface_hub.errors.LocalEntryNotFoundError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return locate(name)


@pytest.fixture(scope="module")
def folder():
    return downloaded(SMOLLM)


def perplexity(logits, ids):
    return torch.nn.functional.cross_entropy(torch.as_tensor(logits)[:-1].float(), torch.tensor(ids[1:])).exp().item()


def answered(name, messages, head=None, **options):
    """A greedy answer in float32, whose prompt and text are those of transformers' tokenizer."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(downloaded(name))
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    model = mtp.load(name, head=head, backend="cpu", dtype="float32")
    result = mtp.generate(model, messages, max_tokens=32, **options)
    assert result.prompt_ids == prompt["input_ids"] and len(result.token_ids) == 32
    assert result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)
    return result


def test_greedy_text_equals_transformers(folder):
    result = answered(SMOLLM, [{"role": "user", "content": "Why is the sky blue?"}], drafter="lookup")
    logits = tiny.oracle_logits(folder, result.prompt_ids + result.token_ids[:-1])
    assert result.token_ids == logits[-32:].argmax(-1).tolist()


@pytest.mark.thorough
def test_granites_text_and_routing_equal_transformers_and_its_shipped_head_drafts():
    system = {"role": "system", "content": "You are a tutor."}  # its own has today's date
    question = {"role": "user", "content": "Ann has 12 apples and buys 7 more. How many has she? Explain each step."}
    result = answered(GRANITE, [system, question], "granite-1b-a400m", block_size=2, record_routing=True)
    logits, experts, weights = tiny.oracle_routing(downloaded(GRANITE), result.prompt_ids + result.token_ids[:-1])
    assert result.token_ids == logits[-32:].argmax(-1).tolist()
    kept = [routing[: n + 1] for routing, n in zip(result.round_routing, result.round_accepted, strict=True)]
    ours = mtp.Routing.joined([result.prompt_routing, *kept])
    assert np.array_equal(np.sort(ours.experts), np.sort(experts))  # rounding can swap the ranks of equal weights
    np.testing.assert_allclose(ours.weights, weights, atol=1e-4)
    assert result.accepted > 0.3 * result.drafted


def test_the_shipped_head_drafts(folder):
    model = mtp.load(SMOLLM, head="smollm2-135m", backend="cpu", dtype="float32")
    result = mtp.generate(model, "Why is the sky blue?", max_tokens=48)
    reference = ReferenceHead(tiny.oracle(folder), tiny.tensors_of(resolve("smollm2-135m")))
    assert result.round_drafts == reference.round_drafts(result)
    assert np.mean(np.array(result.round_accepted) > 0) > 0.3  # it is 0.46 on Spec-Bench


@pytest.mark.parametrize(("dtype", "bits"), first_only(("bfloat16", 0), ("float16", 0), ("bfloat16", 4)))
def test_perplexity_is_within_one_percent_of_transformers(folder, tmp_path, dtype, bits):
    oracle = tiny.oracle(folder)
    if bits:  # transformers gets the same weights, as MLX decodes them
        mx = pytest.importorskip("mlx.core")
        write_mlx(open_checkpoint(folder), folder := tmp_path / "packed", dtype, bits, 64, lambda *_: None)
        stored = mx.load(str(folder / "model.safetensors"))
        for module in (name.removesuffix(".scales") for name in stored if name.endswith(".scales")):
            floats = (stored[f"{module}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
            decoded = mx.dequantize(stored[f"{module}.weight"], *floats, group_size=64, bits=bits)
            oracle.get_parameter(f"{module}.weight").copy_(torch.from_numpy(np.array(decoded)))
    ids = open_checkpoint(folder).tokenizer.encode(" ".join((ROOT / "LICENSE").read_text().split()))[-768:]
    ours = perplexity(mtp.load(folder, backend="cpu", dtype=dtype).logits(ids), ids)
    theirs = perplexity(oracle(torch.tensor([ids])).logits[0], ids)
    print(f"perplexity: {ours:.4f}, transformers {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.01)
