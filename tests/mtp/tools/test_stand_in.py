"""Synthetic stand-ins, and what needs their large vocabulary: cheap drafts and the phase counters."""

import json

import numpy as np
import pytest

import mtp
import tiny
from environment import first_only, needs_mlx
from mtp.tools.synth.writing import write_stand_in
from mtp_experiments.running.trial import repeated_fourgrams
from mtp_runtime.footprint import bytes_per_token

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:this model is a synthetic")]
VOCABULARY = 248320  # the real one: greedy text finds short cycles in a small vocabulary


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 256, "moe_intermediate_size": 256, "linear_value_head_dim": 128}
    text = {"model_type": "qwen3_5_moe_text"} | tiny.COMMON | tiny.HYBRID | tiny.MOE | sizes | {"rms_norm_eps": 1e-6}
    path = tmp_path_factory.mktemp("config") / "config.json"
    path.write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": text | {"linear_conv_kernel_dim": 4}}))
    return path


@pytest.fixture(scope="module")
def stand_in(config):
    flags = {"layers": 8, "experts": 4, "scheme": "q4_0", "layout": None, "acceptance": 0.74, "seed": 0}
    write_stand_in(config.with_name("m.gguf"), config_path=config, **flags, progress=lambda *_: None)
    return config.with_name("m.gguf")


def answers(model, count=4):
    return mtp.generate(model, [f"Prompt {n}" for n in range(count)], block_size=3, max_tokens=128)


def rate(results):
    return sum(result.accepted for result in results) / sum(result.drafted for result in results)


@pytest.mark.parametrize(
    ("name", "quant", "encodings", "acceptance"),
    first_only(
        ("m", "bf16", {"bfloat16"}, 0.5),
        ("m.gguf", "fp16", {"float16"}, 0.9),
        ("m.gguf", "Q4_K_M", {"Q4_K", "Q6_K"}, 0.74),
        ("m", "affine4", {"4-bit affine/64"}, 0.74),
        ("m", "mixed2", {"2-bit affine/64"}, 0.74),
    ),
)
def test_each_scheme_accepts_about_as_asked(command, config, name, quant, encodings, acceptance):
    assert command("mtp", "synth", name, "--config", config, "--quant", quant, "--acceptance", acceptance).status == 0
    report = command("mtp", "inspect", name, "--json").json
    assert set(report["precision"]["routed experts"]) == encodings
    assert report["synthetic"] and len(report["warnings"]) >= 1 and "synthetic" in report["warnings"][0]
    assert rate(answers(mtp.load(name, backend="cpu"))) == pytest.approx(acceptance, abs=0.1)


@pytest.mark.parametrize("quant", ["q4_0", "q4_k_m", "affine4"])
def test_planted_routing_has_a_real_models_distinct_experts(command, config, tmp_path, quant):
    content = json.loads(config.read_text())
    content["text_config"] |= {"vocab_size": 8192, "hidden_size": 512, "num_experts": 128, "num_experts_per_tok": 8}
    (tmp_path / "config.json").write_text(json.dumps(content))
    name = "m" if quant == "affine4" else "m.gguf"
    assert (
        command("mtp", "synth", name, "--config", "config.json", "--quant", quant, "--expert-overlap", 0.4).status == 0
    )
    model = mtp.load(name, backend="cpu")
    for rows, wanted in ((2, 12.7), (4, 19.9), (8, 31.6)):
        before = model.ops.experts_read
        for start in range(0, 8000, 200):
            model.logits(range(start, start + rows))
        assert (model.ops.experts_read - before) / 40 / 4 == pytest.approx(wanted, rel=0.08)


@pytest.mark.thorough
def test_its_text_has_a_long_tail_and_few_repeats(stand_in):
    model = mtp.load(stand_in, backend="cpu")
    results = mtp.generate(model, [[1000 * n] for n in range(32)], max_tokens=128, block_size=1)
    quarters = np.bincount(np.concatenate([result.token_ids for result in results]) * 4 // VOCABULARY) / (32 * 128)
    assert quarters[0] > quarters[1] > quarters[3] and quarters[1:].sum() >= 0.05
    repeated, fourgrams = np.sum([repeated_fourgrams(result.token_ids) for result in results], axis=0)
    assert repeated / fourgrams < 0.05


def test_every_report_says_synthetic(command, stand_in):
    generate = command(
        "mtp", "generate", "--model", stand_in, "--prompt", "a", "--max-tokens", 2, "--backend", "cpu", "--json"
    )
    assert generate.json["synthetic"] and "synthetic" in generate.err
    assert (
        "synthetic"
        in command("mtp-bench", "--model", stand_in, "--max-tokens", 2, "--backend", "cpu", "--sample", 2).out
    )


@needs_mlx
@pytest.mark.thorough
def test_mlx_lm_runs_it_and_a_conversion_keeps_the_label(command, config):
    import mlx.core as mx
    import mlx_lm

    assert command("mtp", "synth", "m", "--config", config, "--quant", "mixed2").status == 0
    theirs, tokenizer = mlx_lm.load("m")
    theirs.set_dtype(mx.float32)
    ids = tokenizer.encode("Hi")
    np.testing.assert_allclose(
        mtp.load("m", backend="cpu", dtype="float32").logits(ids), theirs(mx.array([ids]))[0], atol=1e-3
    )
    assert command("mtp", "convert", "m", "m.gguf").status == 0
    assert command("mtp", "inspect", "m.gguf", "--json").json["synthetic"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--quant", "q3"), "unknown --quant"),
        (("--quant", "q4_0", "--format", "mlx"), "cannot be written as mlx"),
        (("--acceptance", 1.5), "--acceptance must be"),
        (("--experts", 4), "at least 8"),
        (("--expert-overlap", 0.01), "which chance alone gives"),
        (("--layers", 2), "no attention layer"),
        (("--layers", 1024, "--experts", 4096, "--quant", "bf16"), "is free"),
    ],
)
def test_bad_requests(command, tmp_path, flags, words):
    assert words in command("mtp", "synth", "m", *flags).error
    assert not list(tmp_path.iterdir())


def test_cheap_drafts_read_less_and_change_no_token(command, stand_in):
    def run(*flags):
        common = ("--model", stand_in, "--prompt", "a", "--max-tokens", 200, "--backend", "cpu", "--profile", "--json")
        result = command("mtp", "generate", *common, *flags).json
        return result, {row["phase"]: row["mb"] for row in result["profile"]}

    (cheap, cheap_mb), (full, full_mb) = run(), run("--no-cheap-drafts")
    assert cheap["token_ids"] == full["token_ids"] and cheap["accepted"] >= 0.95 * full["accepted"]
    assert cheap_mb["drafting"] < 0.65 * full_mb["drafting"]
    mtp.generate(reference := mtp.load(stand_in, backend="cpu", dtype="float32"), "a", max_tokens=4)
    assert not reference.head.is_cheap


def test_the_counters_agree_with_the_headers_and_the_clock(command, stand_in):
    flags = ("--model", stand_in, "--block-size", 1, "--max-tokens", 3, "--backend", "cpu", "--profile", "--json")
    (arm,) = command("mtp-bench", *flags, "--sample", 4).json["arms"]
    rows = {row["phase"]: row for row in arm["profile"]}
    assert list(rows) == ["gdn", "attention", "experts", "lm_head", "drafting", "rollback", "python", "total"]
    state_bytes = 2 * 4 * 6 * 6 * 32 * 128  # read and written, float32, layers, heads, key size, value size
    assert rows["total"]["mb"] * 1e6 == pytest.approx(
        bytes_per_token(mtp.load(stand_in).checkpoint) + state_bytes, rel=0.01
    )
    natively = sum(rows[phase]["ms"] for phase in ("gdn", "attention", "experts", "lm_head"))
    assert 0 < natively < 1e3 / arm["decode_tok_s"]  # the kernels' own clocks, within the loop's
    assert all(rows[phase]["ms"] > 0 for phase in ("gdn", "attention", "experts", "lm_head", "python"))
