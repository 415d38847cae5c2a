"""Every tensor and setting of a safetensors checkpoint is used, irrelevant, warned of or refused."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import mtp
import tiny
from environment import BACKENDS
from mtp.model import DEMO
from mtp.settings import SAMPLING
from mtp_runtime.footprint import weight_bytes
from mtp_runtime.read.generation_config import _APPLIED
from mtp_runtime.read.head_fit import NORMS, judge_norms, with_raw_norms
from mtp_runtime.read.opening import open_checkpoint

pytestmark = [pytest.mark.filterwarnings("error::mtp.MtpWarning"), pytest.mark.filterwarnings("ignore:only . of")]
IDS = [5, 900, 31, 7, 1200]
LAYER = "model.language_model.layers.3"


def adding(tensors):
    return lambda stored: stored | tensors


def in_text(settings):
    return lambda config: config | {"text_config": config["text_config"] | settings}


@pytest.mark.parametrize(
    "name",
    [
        f"{LAYER}.self_attn.q_proj.bias",
        f"{LAYER}.self_attn.sinks",
        f"{LAYER}.self_attn.o_proj.weight_scale_inv",
        f"{LAYER}.self_attn.o_proj.lora_A.weight",
        f"{LAYER}.mlp.gate.e_score_correction_bias",
        f"{LAYER}.mlp.experts.down_proj_bias",
        "model.language_model.layers.4.input_layernorm.weight",
        "lm_head.bias",
        "score.weight",
        "mtp.fc.bias",
        "mtp.layers.1.input_layernorm.weight",
    ],
)
def test_a_tensor_that_nothing_reads_is_refused_by_name(tiny_model, tmp_path, name):
    with pytest.raises(mtp.MtpError, match=f"model.safetensors: tensor {name} is not supported"):
        open_checkpoint(tiny.rewritten(tiny_model(), tmp_path / "m", adding({name: torch.ones(64)})))


@pytest.mark.parametrize("prefix", ["mtp.", ""])
def test_so_is_one_in_a_separate_head(tiny_model, tmp_path, prefix):
    head = {prefix + name.removeprefix("mtp."): weight for name, weight in tiny.head_of(tiny_model()).items()}
    with pytest.raises(mtp.MtpError, match=r"h.safetensors: tensor d2t is not supported in the \w+ head"):
        open_checkpoint(tiny_model(), tiny.save(tmp_path / "h.safetensors", head | {"d2t": torch.ones(4)}))


def test_two_tensors_of_one_name_must_agree(tiny_model, tmp_path):
    folder, name = tiny.rewritten(tiny_model("qwen3"), tmp_path / "m"), "model.norm.weight"
    tiny.save(folder / "model-old.safetensors", {name: tiny.tensors_of(folder)[name]})
    assert open_checkpoint(folder).digest == open_checkpoint(tiny_model("qwen3")).digest
    tiny.save(folder / "model-older.safetensors", {name: torch.ones(64)})
    with pytest.raises(mtp.MtpError, match=rf"{name} differs from {name} in model-old"):
        open_checkpoint(folder)


def test_irrelevant_tensors_change_nothing(tiny_model, tmp_path):
    def with_leftovers(tensors):
        copy = {"lm_head.weight": tensors["model.embed_tokens.weight"]}
        return tensors | copy | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}

    checkpoint = open_checkpoint(tiny.rewritten(tiny_model("llama"), tmp_path / "m", with_leftovers))
    assert (checkpoint.digest, checkpoint.warnings) == (open_checkpoint(tiny_model("llama")).digest, [])


def test_an_output_that_differs_from_a_tied_embedding_is_used_as_in_transformers(tiny_model, tmp_path):
    folder = tiny.rewritten(tiny_model("qwen3"), tmp_path / "m", config=lambda c: c | {"tie_word_embeddings": True})
    with pytest.warns(mtp.MtpWarning, match="lm_head differs from the embedding"):
        model = mtp.load(folder, backend="cpu", dtype="float32")
    np.testing.assert_allclose(model.logits(IDS), tiny.oracle_logits(folder, IDS), atol=2e-4)


def test_a_head_uses_its_own_output(tiny_model, tmp_path):
    def reversed_output(tensors):
        return tensors | {"mtp.lm_head.weight": tensors["lm_head.weight"].flip(0)}

    folders = (tiny_model(), tiny.rewritten(tiny_model(), tmp_path / "m", reversed_output))
    usual, own = (mtp.generate(mtp.load(f, dtype="float32"), IDS, max_tokens=4).round_drafts[0][0] for f in folders)
    assert own == tiny.VOCABULARY - 1 - usual


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"attn_output_gate": False}, "attn_output_gate is False"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ({"is_causal": False}, "is_causal is False"),
        ({"rope_traditional": True}, "rope_traditional is True"),
        ({"model_file": "mine.py"}, "model_file is 'mine.py'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "GPTQ quantization is not supported"),
        ({"rope_scaling": {"type": "longrope"}}, "type is 'longrope'"),
        ({"rope_scaling": {"type": "yarn", "rope_type": "default"}}, "type is 'yarn'"),
        ({"rope_scaling": {"full_attention": {"rope_type": "yarn"}}}, "the same for every layer"),
        ({"mtp_use_dedicated_embeddings": True}, "mtp.embed_tokens.weight is missing"),
    ],
)
def test_settings_that_we_cannot_follow_are_refused_by_name(tiny_model, tmp_path, settings, words):
    with pytest.raises(mtp.MtpError, match=words):
        open_checkpoint(tiny.rewritten(tiny_model(), tmp_path / "m", config=in_text(settings)))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.9}}, "RoPE's attn_factor"),
        ({"rope_scaling": {"factor": 4.0}}, "RoPE's factor"),
        ({"quantize_activations": True}, "quantize_activations"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"mtplx_mtp_contract": {"hidden_variant": "fc"}}, "hidden_variant = 'fc'"),
    ],
)
def test_settings_that_only_other_engines_follow_draw_a_warning(tiny_model, tmp_path, settings, words):
    (warning,) = open_checkpoint(tiny.rewritten(tiny_model(), tmp_path / "m", config=lambda c: c | settings)).warnings
    assert words in warning


def test_a_head_made_for_another_rope_base_draws_a_warning(tiny_model, tmp_path):
    other = tiny.rewritten(tiny_model(), tmp_path / "m", config=in_text({"rope_scaling": {"rope_theta": 900.0}}))
    assert "RoPE base is 900, but it runs with this model's, 500" in open_checkpoint(tiny_model(), other).warnings[0]


@pytest.mark.parametrize(
    ("asked", "sampling", "words"),
    [
        ({"eos_token_id": 3, "num_beams": 1, "suppress_tokens": [], "min_p": None}, {}, ""),
        ({"do_sample": True, "top_k": 20, "top_p": 0.95}, {"temperature": 1, "top_k": 20, "top_p": 0.95}, ""),
        ({"do_sample": False, "temperature": 0.7, "top_k": -1}, {"temperature": 0, "top_k": 0}, ""),
        ({"temperature": 0.7, "repetition_penalty": 1.1}, {"temperature": 0.7, "repetition_penalty": 1.1}, ""),
        ({"top_k": 20.0, "typical_p": 0.9, "suppress_tokens": [1]}, {"top_k": 20}, "typical_p = 0.9, suppress_tokens"),
        ({"temperature": "hot", "top_p": 95}, {}, "temperature = 'hot', top_p = 95"),
    ],
)
def test_sampling_defaults(tiny_model, tmp_path, asked, sampling, words):
    folder = tiny.rewritten(tiny_model("qwen3"), tmp_path / "m")
    (folder / "generation_config.json").write_text(json.dumps(asked))
    checkpoint = open_checkpoint(folder)
    assert {name: SAMPLING[name].checked(value) for name, value in checkpoint.sampling.items()} == sampling
    assert [words in warning for warning in checkpoint.warnings] == [True] * bool(words)


def test_each_sampling_setting_is_read_within_its_own_bounds(tiny_model, tmp_path):
    folder = tiny.rewritten(tiny_model("qwen3"), tmp_path / "m")
    for bound, beyond in (("least", -2), ("most", 2)):
        asked = {name: getattr(setting, bound) for name, setting in SAMPLING.items() if name in _APPLIED}
        assert len(asked) == len(_APPLIED)
        (folder / "generation_config.json").write_text(json.dumps(asked))
        assert open_checkpoint(folder).sampling == asked
        (folder / "generation_config.json").write_text(json.dumps({k: v + beyond for k, v in asked.items()}))
        assert open_checkpoint(folder).sampling == {}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_pruned_trunk_drafts_with_a_whole_head(tiny_model, tmp_path, backend):
    def pruned(tensors):
        routed = (
            name for name in tiny.without_head(tensors) if ".experts." in name or name.endswith("mlp.gate.weight")
        )
        return tensors | {name: tensors[name][:5] for name in routed}

    def run(block_size=3, **options):
        model = mtp.load(folder, backend=backend, dtype="float32", **options)
        result = mtp.generate(model, IDS, block_size=block_size, max_tokens=6)
        return result.token_ids, result.round_drafts

    folder = tiny.rewritten(tiny_model(), tmp_path / "m", pruned, in_text({"num_experts": 5}))
    assert run() == run(head=tiny_model()) == run(expert_cache=3)
    assert run()[0] == run(block_size=1)[0]
    checkpoint, whole = open_checkpoint(folder), open_checkpoint(tiny_model())
    assert checkpoint.head.experts == 12
    routers = 4 * (12 - 5) * 64 * 2
    assert weight_bytes(checkpoint, "cpu", "bfloat16", 3) == weight_bytes(whole, "cpu", "bfloat16", 3) - routers


@pytest.mark.parametrize("declared", [None, "raw", "shifted"])
@pytest.mark.parametrize("kind", ["moe", "demo"])
def test_every_mix_of_norm_conventions_draws_a_warning(tiny_model, kind, declared):
    checkpoint = open_checkpoint(DEMO if kind == "demo" else tiny_model(kind))
    gammas = replace(checkpoint.head, declared_norms=declared)
    for size in range(len(NORMS) + 1):
        for raw in map(frozenset, itertools.combinations(NORMS, size)):
            stored = replace(with_raw_norms(gammas, frozenset(NORMS) - raw), raw_norms=frozenset())
            verdict, warning = judge_norms(checkpoint, stored)
            is_plain = size in {None: (0, len(NORMS)), "raw": [len(NORMS)], "shifted": [0]}[declared]
            assert (warning is None and verdict == raw) if is_plain else "--head-norms" in warning, raw
