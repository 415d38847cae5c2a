"""What a conversion keeps, from GGUF and to it."""

import json

import numpy as np
import pytest
import torch
import transformers

import mtp
import tiny
from environment import needs_mlx
from gguf_files import IDS, behaviour, contents, logits, rewrite
from mtp.tools.convert import convert
from mtp_runtime.read.opening import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:only . of")
MESSAGES = [{"role": "user", "content": "Cafe\u0301 12345 <think> it's\n\n 日本語"}]


def converted(source, target, bits=None):
    layout = "gguf" if target.suffix == ".gguf" else "mlx"
    options = {"dtype": "float32", "bits": bits, "group": None, "layout": layout, "head": None, "head_norms": "auto"}
    convert(str(source), target, **options, progress=lambda *_: None)
    return target


def mlx_lm_logits(folder):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    return np.array(load_model(folder)[0](mx.array([IDS]))[0])


@pytest.fixture
def moe(tiny_model):
    return tiny_model("moe", layout="gguf", dtype="float32")


@pytest.mark.parametrize("kind", [kind for kind in tiny.GGUF_KINDS if kind not in ("llama", "qwen3", "dense")])
def test_a_gguf_converts_to_what_its_source_does(tiny_model, tmp_path, kind):
    source = tiny_model(kind, layout="gguf")
    expected = open_checkpoint(tiny_model(kind))
    for name in ("mlx", "again.gguf"):
        result = open_checkpoint(converted(source, tmp_path / name))
        np.testing.assert_allclose(result.config.frequencies, expected.config.frequencies, rtol=1e-5)
        like = dict((open_checkpoint(source) if result.format == "gguf" else expected).weights())
        assert dict(result.weights()).keys() == like.keys()
        for tensor, weight in result.weights():
            np.testing.assert_allclose(weight.decode(), like[tensor].decode(), atol=1e-6, err_msg=tensor)
    np.testing.assert_allclose(logits(tmp_path / "mlx"), logits(tiny_model(kind)), atol=2e-4)


@needs_mlx
@pytest.mark.parametrize("kind", ["dense", "llama3", "qwen2", "granite", "qwen3_moe", "qwen3_next"])
def test_mlx_lm_runs_a_converted_gguf(tiny_model, tmp_path, kind):
    folder = converted(tiny_model(kind, layout="gguf"), tmp_path / "mlx")
    np.testing.assert_allclose(mlx_lm_logits(folder), logits(tiny_model(kind)), atol=3e-4)


def test_the_command_quantizes_a_quantized_gguf(command, tiny_model, tmp_path):
    source = tiny_model("moe", 8, "gguf")
    assert command("mtp", "convert", source, "out", "--bits", 8, "--group-size", 32, "--json").json["has_head"]
    assert np.abs(logits(tmp_path / "out") - logits(source)).mean() < 0.05 * logits(source).std()
    assert "add --format" in command("mtp", "convert", source, "sibling", "--dtype", "float16").error


def test_the_tokenizer_template_stops_and_sampling_go_both_ways(tiny_model, tmp_path):
    asked = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05, "presence_penalty": 1.5}
    folder = tiny.rewritten(tiny_model("qwen3"), tmp_path / "source")
    (folder / "generation_config.json").write_text(json.dumps(asked | {"do_sample": True, "eos_token_id": [5, 6, 7]}))
    source, file = open_checkpoint(folder), converted(folder, tmp_path / "m.gguf")
    keys = contents(file)[0]
    assert (keys["general.sampling.top_k"], keys["general.sampling.temp"]) == (20, pytest.approx(0.6))
    for result in map(open_checkpoint, (file, back := converted(file, tmp_path / "back"))):
        assert (result.sampling, result.stop_ids, result.warnings) == (asked, source.stop_ids, [])
        assert result.tokenizer.chat(MESSAGES) == source.tokenizer.chat(MESSAGES)
    theirs = transformers.AutoTokenizer.from_pretrained(back).apply_chat_template(MESSAGES, add_generation_prompt=True)
    assert theirs["input_ids"] == source.tokenizer.chat(MESSAGES)
    generation = transformers.GenerationConfig.from_pretrained(back)
    assert (generation.do_sample, generation.top_p) == (True, 0.95)


def test_tokens_added_to_a_text_are_kept(moe, tmp_path):
    added = {"add_bos_token": True, "bos_token_id": 2044, "add_eos_token": True}
    source = rewrite(moe, tmp_path / "m.gguf", keys={f"tokenizer.ggml.{key}": value for key, value in added.items()})
    result = converted(converted(source, tmp_path / "mlx"), tmp_path / "again.gguf")
    assert open_checkpoint(result).tokenizer.encode("") == [2044, 2045]


@pytest.mark.parametrize(("kind", "place"), [("dense", "rope_scaling"), ("qwen3", "rope_parameters")])
def test_yarn_survives_every_conversion(tiny_model, tmp_path, kind, place):
    def with_yarn(config):
        text = config.get("text_config", config)
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "attention_factor": 1.4}
        text[place] = text["rope_parameters"] | yarn
        return config

    folder = tiny.rewritten(tiny_model(kind), tmp_path / "source", config=with_yarn)
    expected, file = tiny.oracle_logits(folder, IDS), converted(folder, tmp_path / "m.gguf")
    folders = [converted(folder, tmp_path / "direct"), converted(file, tmp_path / "through")]
    for result in (file, *folders):
        np.testing.assert_allclose(logits(result), expected, atol=2e-4)
    for result in folders if not needs_mlx.args[0] else ():
        np.testing.assert_allclose(mlx_lm_logits(result), expected, atol=3e-4)


def test_linear_scaling_and_lone_biases_survive(tiny_model, tmp_path):
    bias = {"blk.1.attn_v.bias": np.ones(64, np.float32)}
    source = tiny_model("qwen3", layout="gguf", dtype="float32")
    source = rewrite(source, tmp_path / "m.gguf", lambda t: t | bias, keys={".rope.scale_linear": 4.0})
    folder, expected = converted(source, tmp_path / "mlx"), logits(source)
    np.testing.assert_allclose(tiny.oracle_logits(folder, IDS), expected, atol=2e-4)
    np.testing.assert_allclose(logits(converted(folder, tmp_path / "again.gguf")), expected, atol=2e-4)


def test_factors_that_no_config_describes_are_refused(tiny_model, tmp_path):
    factors = {"rope_freqs.weight": np.random.default_rng(0).uniform(1, 8, 16).astype(np.float32)}
    source = rewrite(tiny_model("llama", layout="gguf", dtype="float32"), tmp_path / "m.gguf", lambda t: t | factors)
    with pytest.raises(mtp.MtpError, match="cannot describe the RoPE"):
        converted(source, tmp_path / "mlx")


def test_a_heads_own_output_matrix_is_kept(moe, tmp_path):
    own = {"blk.4.nextn.shared_head_head.weight": contents(moe)[1]["output.weight"][::-1].copy()}
    source = rewrite(moe, tmp_path / "m.gguf", lambda t: t | own)
    results = [behaviour(converted(source, tmp_path / name)) for name in ("mlx", "again.gguf")]
    assert results == [behaviour(source)] * 2 != [behaviour(moe)] * 2


def test_a_pruned_trunk_keeps_its_whole_head_in_mlx(tiny_model, tmp_path):
    def prune(tensors):
        routed = (n for n in tiny.without_head(tensors) if ".experts." in n or n.endswith("mlp.gate.weight"))
        return tensors | {name: tensors[name][:8] for name in routed}

    folder = tiny.rewritten(
        tiny_model(), tmp_path / "m", prune, lambda c: c | {"text_config": c["text_config"] | {"num_experts": 8}}
    )
    assert behaviour(converted(folder, tmp_path / "mlx")) == behaviour(folder)
    with pytest.raises(mtp.MtpError, match="12 experts on a trunk with 8"):
        converted(folder, tmp_path / "m.gguf")


def test_fp8_is_written_as_its_values(tiny_model, tmp_path):
    def in_fp8(tensors):
        for name in [name for name in tensors if name.endswith(("q_proj.weight", "down_proj.weight"))]:
            blocks = [-(-size // 32) for size in tensors[name].shape]
            tensors[f"{name}_scale_inv"] = torch.linspace(0.01, 0.03, blocks[0] * blocks[1]).reshape(blocks)
            tensors[name] = (50 * tensors[name]).to(torch.float8_e4m3fn)
        return tensors

    scheme = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
    folder = tiny.rewritten(tiny_model("llama"), tmp_path / "m", in_fp8, lambda c: c | scheme)
    with pytest.warns(mtp.MtpWarning, match="no kernel"):
        expected = logits(folder)
    np.testing.assert_allclose(tiny.oracle_logits(converted(folder, tmp_path / "mlx"), IDS), expected, atol=2e-4)
    np.testing.assert_allclose(logits(converted(folder, tmp_path / "m.gguf")), expected, atol=2e-4)


@needs_mlx
@pytest.mark.parametrize("mode", ["mxfp8", "nvfp4"])
def test_mlxs_float_modes_are_written_as_their_values(tiny_model, tmp_path, mode):
    from mlx_lm.utils import load_model, quantize_model, save_config, save_model

    folder = converted(tiny_model("granite"), tmp_path / "m")
    model, config = quantize_model(*load_model(folder), None, None, mode)
    save_model(tmp_path / mode, model)
    save_config(config, tmp_path / mode / "config.json")
    expected = mlx_lm_logits(tmp_path / mode)
    for name in ("mlx", "m.gguf"):
        np.testing.assert_allclose(logits(converted(tmp_path / mode, tmp_path / name)), expected, atol=3e-4)
