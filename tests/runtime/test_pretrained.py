"""A real pretrained model against transformers. It is skipped where the Hub cannot be reached."""

import numpy as np
import pytest
import torch

import mtp
import tiny
from environment import ROOT
from mtp_runtime.read.opening import locate, open_checkpoint
from mtp_runtime.write.mlx_folder import write_mlx

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def folder():
    try:
        return locate(SMOLLM)
    except mtp.MtpError as error:
        pytest.skip(str(error))


def perplexity(logits, ids):
    return torch.nn.functional.cross_entropy(torch.as_tensor(logits)[:-1].float(), torch.tensor(ids[1:])).exp().item()


def test_greedy_text_equals_transformers(folder):
    from transformers import AutoTokenizer

    tokenizer, question = AutoTokenizer.from_pretrained(folder), "Why is the sky blue?"
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    expected = tiny.oracle(folder).generate(**inputs, do_sample=False, max_new_tokens=40)[0].tolist()
    result = mtp.generate(mtp.load(SMOLLM, backend="cpu", dtype="float32"), question, max_tokens=40)
    assert result.prompt_ids + result.token_ids == expected
    assert result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)


@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", 0), ("float16", 0), ("bfloat16", 4)])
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
