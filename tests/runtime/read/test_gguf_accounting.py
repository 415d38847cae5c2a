"""Each tensor and key of a GGUF file is used, is known to be irrelevant, or is named in a refusal or a warning."""

import re
import struct

import gguf
import numpy as np
import pytest
import torch

import mtp
import tiny
from environment import BACKENDS
from gguf_files import IDS, contents, logits, rewrite
from mtp_runtime.read.opening import open_checkpoint

Q = gguf.GGMLQuantizationType
ONES = np.ones(64, np.float32)


@pytest.fixture
def variant(tiny_model, tmp_path):
    """variant(kind, tensors, keys) is a tiny file with those added."""

    def make(kind="moe", tensors=(), keys=(), name="m.gguf"):
        source = tiny_model(kind, layout="gguf", dtype="float32")
        return rewrite(source, tmp_path / name, lambda old: old | dict(tensors), keys=keys)

    return make


@pytest.mark.filterwarnings("ignore:.*no kernel for scaled")
@pytest.mark.parametrize("backend", BACKENDS)
def test_scale_tensors_multiply_their_weights(tiny_model, variant, backend):
    rng, scaled, plain = np.random.default_rng(0), {}, {}
    tensors = contents(tiny_model("moe", layout="gguf", dtype="float32"))[1]
    kinds = {"blk.0.ffn_up_exps": Q.NVFP4, "blk.1.attn_qkv": Q.NVFP4, "blk.2.ffn_down_exps": Q.Q8_0, "output": Q.F32}
    for name, kind in kinds.items():
        values = tensors[f"{name}.weight"]
        if kind == Q.NVFP4:  # 64 weights are four E4M3 scales and 32 bytes of codes
            packed = rng.integers(0, 256, (*values.shape[:-1], 36), np.uint8)
            packed[..., :4] = rng.integers(0x20, 0x30, packed[..., :4].shape)
        else:
            packed = gguf.quantize(values, kind)
        scale = rng.uniform(0.1, 0.5, len(values) if values.ndim == 3 else 1).astype(np.float32)
        scaled |= {f"{name}.weight": (packed, kind), f"{name}.scale": scale, f"{name}.input_scale": 9 * scale}
        plain[f"{name}.weight"] = gguf.dequantize(packed, kind) * scale.reshape(-1, *[1] * (values.ndim - 1))
    path = variant(tensors=scaled)
    whole = logits(path, backend)
    np.testing.assert_allclose(whole, logits(variant(tensors=plain, name="plain.gguf")), atol=2e-4)
    np.testing.assert_allclose(logits(path, backend, expert_cache=4), whole, atol=1e-5)


def test_a_bias_in_one_layer_is_used(tiny_model, variant):
    bias = np.linspace(-1, 1, 64, dtype=np.float32)
    model = tiny.oracle(tiny_model())
    model.model.layers[3].self_attn.o_proj.bias = torch.nn.Parameter(torch.tensor(bias), False)
    expected = model(torch.tensor([IDS])).logits[0].numpy()
    np.testing.assert_allclose(logits(variant(tensors={"blk.3.attn_output.bias": bias})), expected, atol=2e-4)


@pytest.mark.parametrize(
    "name",
    [
        *("blk.0.ffn_down_shexp.bias", "output.bias", "blk.3.attn_sinks.weight", "blk.0.exp_probs_b.bias"),
        *("blk.4.ffn_gate_inp.bias", "blk.9.attn_norm.weight", "blk.0.ssm_out.scale", "blk.0.absent.scale"),
    ],
)
def test_a_tensor_that_is_not_applied_is_refused_by_name(variant, name):
    with pytest.raises(mtp.MtpError, match=rf"{re.escape(name)}'? is unsupported"):
        open_checkpoint(variant(tensors={name: ONES}))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (".attention.sliding_window", 16),
        (".attention.causal", False),
        (".attention.scale", 0.5),
        (".attention.value_length", 16),
        (".attention.head_count_kv", [1, 0, 0, 2, 2]),
        (".attention.rope_pattern", [True, False]),
        (".final_logit_softcapping", 30.0),
        (".logit_scale", 4.0),
        (".expert_weights_scale", 2.5),
        (".expert_weights_norm", False),
        (".expert_gating_func", 2),
        (".swin_norm", True),
        (".rope.scaling.type", "longrope"),
        (".rope.dimension_sections", [2, 2, 2, 2]),
        ("prism.hadamard.version", 1),
        ("general.type", "adapter"),
        ("tokenizer.ggml.add_space_prefix", True),
        ("tokenizer.ggml.normalizer.lowercase", True),
    ],
)
def test_a_key_that_is_not_applied_is_refused_by_name(variant, key, value):
    with pytest.raises(mtp.MtpError, match=re.escape(key.lstrip("."))):
        open_checkpoint(variant(keys={key: value})).tokenizer  # noqa: B018


def test_what_changes_nothing_opens_in_silence(variant):
    tensors = {"output.bias": np.zeros(tiny.VOCABULARY, np.float32), "blk.1.attn_k.k_scale": ONES[:1]}
    tensors |= {"blk.0.ffn_up.scale": ONES[:1], "cls.output.weight": ONES, "mm.0.weight": ONES}
    keys = {".attention.sliding_window": 1024, ".attention.scale": 32**-0.5, ".expert_count": 0, ".pooling_type": 3}
    keys |= {".rope.scaling.type": "none", ".rope.scaling.factor": 4.0, ".feed_forward_length": [96, 96]}
    keys |= {"general.sampling.mirostat": 0, "general.sampling.penalty_last_n": 64, "quantize.imatrix.file": "x"}
    ours, plain = open_checkpoint(variant("qwen3", tensors, keys)), open_checkpoint(variant("qwen3", name="p.gguf"))
    assert (ours.digest, ours.warnings, ours.sampling) == (plain.digest, [], {})


def test_sampling_defaults_are_read_and_the_rest_named(variant):
    asked = {"top_k": 20, "top_p": 0.95, "temp": 0.6, "min_p": 7.0, "penalty_repeat": 1.05, "mirostat": 2}
    keys = {f"general.sampling.{key}": value for key, value in asked.items()}
    checkpoint = open_checkpoint(variant(keys=keys | {".novelty": 1, "tokenizer.ggml.suppress_tokens": [3]}))
    assert checkpoint.sampling == {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
    unknown, passed_over = checkpoint.warnings
    assert "qwen35moe.novelty" in unknown
    assert re.findall(r"(?:sampling|ggml)\.(\w+)", passed_over) == ["min_p", "mirostat", "suppress_tokens"]


def test_tokenizer_keys_are_used(variant):
    off = {"tokenizer.ggml.normalizer.nfc": None}
    on = {"normalizer.nfc": True, "add_eos_token": True, "add_bos_token": True, "bos_token_id": 2044}
    plain = open_checkpoint(variant(keys=off, name="plain.gguf")).tokenizer
    ours = open_checkpoint(variant(keys={f"tokenizer.ggml.{key}": value for key, value in on.items()})).tokenizer
    assert ours.encode("e\u0301") == [2044, *plain.encode("\xe9"), 2045] != [2044, *plain.encode("e\u0301"), 2045]


YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 256}
THEIR_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("keys", "rope"),
    [
        ({"factor": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        (YARN, THEIR_YARN),
        (YARN | {"attn_factor": 1.5}, THEIR_YARN | {"attention_factor": 1.5 * (1 + 0.1 * np.log(4))}),
        (
            YARN | {"yarn_attn_factor": 1.3, "yarn_beta_fast": 8.0, "yarn_beta_slow": 2.0, "yarn_truncate": False},
            THEIR_YARN | {"attention_factor": 1.3, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
        ),
    ],
)
def test_rope_scaling_gives_transformers_logits(tiny_model, variant, tmp_path, keys, rope):
    folder = tiny.rewritten(
        tiny_model("qwen3"), tmp_path / "m", config=lambda c: c | {"rope_parameters": c["rope_parameters"] | rope}
    )
    path = variant("qwen3", keys={f".rope.scaling.{key}": value for key, value in keys.items()})
    np.testing.assert_allclose(logits(path), tiny.oracle_logits(folder, IDS), atol=2e-4)


@pytest.mark.parametrize(("kind", "words"), [(144, "ik_llama"), (202, "ik_llama"), (31, "lacks"), (Q.I32, "I32")])
def test_a_foreign_type_is_unsupported_and_not_damage(variant, kind, words):
    path, name = variant(), b"blk.0.ffn_up_exps.weight"
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.index(name) + len(name) + 4 + 3 * 8, kind)  # past the rank and the shape
    path.write_bytes(content)
    with pytest.raises(mtp.MtpError, match=f"ffn_up_exps.weight' has the unsupported type .*{words}") as caught:
        open_checkpoint(path)
    assert not re.search("damaged|download", str(caught.value).removeprefix(str(path)))
