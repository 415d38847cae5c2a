"""Checkpoints, configs and vectors that other tools wrote. They are not part of the repository."""

import json
import math
import re

import numpy as np
import pytest

import mtp
from environment import MOSTLY_CPU, SHARED, needs_shared
from mtp_runtime.read.config_json import parse_config
from mtp_runtime.read.gguf_config import gguf_config
from mtp_runtime.read.gguf_file import GgufFile, read_gguf
from mtp_runtime.read.gguf_names import tensor_name
from mtp_runtime.read.gguf_tokenizer import gguf_tokenizer
from mtp_runtime.read.safetensors_names import bare_name, is_vision
from mtp_runtime.schema import head_schema, trunk_schema, with_suffix

pytestmark = needs_shared
REFERENCE, SAMPLES = SHARED / "reference", SHARED / "checkpoints"
CASES = json.loads((REFERENCE / "expected.json").read_text()) if SHARED.is_dir() else []
every_case = pytest.mark.parametrize("case", CASES, ids=lambda c: f"{c['model']}-{c['head']}-{len(c['prompt_ids'])}")


def load(case, **options):
    return mtp.load(REFERENCE / case["model"], head=case["head"] and REFERENCE / case["head"], **options)


def sample_config(name):
    return parse_config(json.loads((SAMPLES / f"{name}.config.json").read_text()), SAMPLES)


@every_case
@pytest.mark.parametrize("backend", MOSTLY_CPU)
@pytest.mark.filterwarnings("ignore:mlx has no kernel")
@pytest.mark.slow
def test_tokens_drafts_and_logits_in_float32(case, backend):
    model = load(case, backend=backend, dtype="float32")
    assert model.has_head == ("round_drafts" in case)
    # MLX's CPU device is slow, so there each prompt takes one of the three block sizes.
    sizes = [1, 2, 3, 4] if backend == "cpu" else [{1: 2, 9: 3, 70: 4}[len(case["prompt_ids"])]]
    for size in sizes if model.has_head else [1]:
        result = mtp.generate(model, case["prompt_ids"], block_size=size, max_tokens=48)
        assert result.token_ids == case["token_ids"]
        if size > 1:
            allowed = 47 - np.cumsum([0, *(accepted + 1 for accepted in result.round_accepted[:-1])])
            expected = case["round_drafts"][str(size)]
            assert result.round_drafts == [drafts[: left - 1] for drafts, left in zip(expected, allowed, strict=True)]
    if "logits" in case:
        np.testing.assert_allclose(model.logits(case["prompt_ids"]), np.load(REFERENCE / case["logits"]), atol=1e-4)


@pytest.mark.parametrize("case", [c for c in CASES if "round_drafts" in c and "logits" in c], ids=lambda c: c["model"])
@pytest.mark.thorough
def test_native_precision_is_identical_at_every_block_size(case):
    model = load(case, backend="cpu")
    outputs = {
        tuple(mtp.generate(model, case["prompt_ids"], block_size=size, max_tokens=40).token_ids)
        for size in range(1, 17)
    }
    assert len(outputs) == 1


def test_every_published_config_parses():
    configs = {
        path.name: sample_config(path.name.removesuffix(".config.json")) for path in SAMPLES.glob("*.config.json")
    }
    assert len(configs) >= 6
    for name, config in configs.items():
        assert (config.vocabulary, config.head_size, config.rotated, config.rope_theta) == (248320, 256, 64, 1e7)
        assert config.recurrent == (True, True, True, False) * (len(config.recurrent) // 4)
        assert config.tied == ("-2B" in name or "-4B" in name)
        assert len(head_schema(config)) == (20 if config.moe else 15)


def test_the_schema_names_the_tensors_of_a_published_mlx_conversion():
    listing = json.loads((SAMPLES / "Qwen3.5-4B-MLX-4bit.tensor-dtypes.json").read_text())
    names = listing["shards"]["model.safetensors"]
    schema = trunk_schema(sample_config("Qwen3.5-4B-MLX-4bit"))
    packed = {
        f"{name}.{part}" for name, spec in schema.items() if spec.kind == "matrix" for part in ("scales", "biases")
    }
    assert {bare_name(name) for name in names if not is_vision(name)} == set(map(with_suffix, schema)) | packed


def test_the_schemas_shapes_add_up_to_a_published_index():
    index = json.loads((SAMPLES / "Qwen3.5-2B-finetune-MLX-bf16.model.safetensors.index.json").read_text())
    schema = trunk_schema(sample_config("Qwen3.5-2B-finetune-textonly"))
    assert set(map(bare_name, index["weight_map"])) == set(map(with_suffix, schema))
    sizes = (math.prod(spec.shape) * (4 if name.endswith("A_log") else 2) for name, spec in schema.items())
    assert sum(sizes) == index["metadata"]["total_size"]


def test_a_published_gguf_has_the_official_config_and_the_schemas_tensors():
    text = (SAMPLES / "Qwen3.6-35B-A3B-MTP-UD-Q4_K_S.gguf-metadata.txt").read_text()
    kinds = {"u32": int, "f32": float, "str": str}
    values = {key: kinds[kind](value) for key, kind, value in re.findall(r"(?m)^(\S+) (u32|f32|str) = (.*)$", text)}
    config = gguf_config(
        GgufFile(SAMPLES, values | {"tokenizer.ggml.tokens": [""] * 248320}, {"output.weight": None}, {})
    )
    assert vars(config) == vars(sample_config("Qwen3.6-35B-A3B")) | {"gguf_order": True}

    listed = {name: int(size) for name, size in re.findall(r"(?m)^(blk\S+) (\d+)$", text)}
    expected = {tensor_name(config, name, True): math.prod(spec.shape) for name, spec in head_schema(config).items()}
    assert listed.keys() == expected.keys()
    assert {listed[name] / count for name, count in expected.items()} == {4, 2, 34 / 32, 144 / 256}
    assert len(trunk_schema(config)) + len(expected) == 753


def test_the_gguf_tokenizer_passes_llama_cpps_vectors():
    path = SHARED / "tokenizer/ggml-vocab-qwen35.gguf"
    tokenizer = gguf_tokenizer(read_gguf(path).values, path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [tokenizer.encode(text) for text in texts] == expected


@pytest.mark.parametrize("layout", ["hf-bf16", "mixed.gguf"])
@pytest.mark.parametrize("thinking", [None, True, False])
def test_qwens_chat_template_gives_transformers_ids(layout, thinking):
    from transformers import AutoTokenizer

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo, 世界 <think> 123"}]
    switch = {} if thinking is None else {"enable_thinking": thinking}
    expected = AutoTokenizer.from_pretrained(REFERENCE / "hf-bf16").apply_chat_template(
        messages, add_generation_prompt=True, **switch
    )
    model = mtp.load(REFERENCE / layout, backend="cpu")
    assert mtp.generate(model, messages, thinking=thinking, max_tokens=1).prompt_ids == expected["input_ids"]
    assert model.checkpoint.stop_ids == {744, 746}
