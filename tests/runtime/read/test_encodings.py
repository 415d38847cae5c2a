"""Each safetensors encoding against its own library's dequantized weights, in every form that experts take."""

import numpy as np
import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import mtp
import tiny
from environment import needs_mlx
from mtp_kernels.weights import MINIFLOATS, MinifloatWeight
from mtp_runtime.footprint import expansion_notice
from mtp_runtime.read.opening import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:... has no kernel", "ignore:only . of", "ignore:the config declares")
IDS = [5, 900, 31, 7, 1200, 64]
BLOCK = (32, 16)
BACKENDS = ["cpu"] if needs_mlx.args[0] else ["cpu", "mlx"]


def fp8(weight):
    """The stored tensors by their suffixes, and the values that they stand for."""
    *experts, rows, columns = weight.shape
    height = BLOCK[0] if rows % BLOCK[0] == 0 else 1
    peaks = weight.float().reshape(*experts, -1, height, columns // BLOCK[1], BLOCK[1]).abs().amax((-3, -1))
    scales = peaks / 448
    codes = (weight / scales.repeat_interleave(height, -2).repeat_interleave(BLOCK[1], -1)).to(torch.float8_e4m3fn)
    values = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales})["weight"]
    return {"": codes, "_scale_inv": scales}, values


def by_mlx(mode, with_global_scale=False, **layout):
    def quantize(weight):
        import mlx.core as mx

        if with_global_scale and weight.ndim == 3:
            each, values = zip(*map(quantize, weight), strict=True)
            return {key: torch.stack([one[key] for one in each]) for key in each[0]}, torch.stack(values)
        floats = mx.array(weight.float().numpy())
        how = {"mode": mode, **layout} | ({"global_scale": mx.abs(floats).max()} if with_global_scale else {})
        arrays = mx.quantize(floats, **how)
        stored = dict(zip(["", ".scales", ".biases"], arrays, strict=False))
        stored |= {".global_scale": how["global_scale"]} if with_global_scale else {}
        values = mx.dequantize(*arrays, **how, dtype=mx.float32)
        return {key: torch.from_numpy(np.array(a)) for key, a in stored.items()}, torch.from_numpy(np.array(values))

    return quantize


ENCODINGS = {
    "float": lambda weight: ({"": weight}, weight),
    "fp8": fp8,
    "affine": by_mlx("affine", bits=4, group_size=32),
    "nvfp4, scaled": by_mlx("nvfp4", with_global_scale=True),
    **{mode: by_mlx(mode) for mode in MINIFLOATS},
}


def in_form(name, weight, form):
    """A fused stack of experts as the matrices of another form."""
    if ".experts." not in name or form == "fused":
        return {name: weight}
    if form == "transposed":
        return {name: weight.mT.contiguous()}
    block, _, kind = name.rpartition(".experts.")
    halves = dict(zip(("gate_proj", "up_proj"), weight.chunk(2, 1), strict=True))
    stacks = halves if kind == "gate_up_proj" and "fused" not in form else {kind: weight}
    if "switch" in form:
        return {f"{block}.switch_mlp.{part}.weight": stack for part, stack in stacks.items()}
    return {f"{block}.experts.{e}.{part}.weight": one for part, stack in stacks.items() for e, one in enumerate(stack)}


def encoded_pair(source, folder, encodings, form):
    """A checkpoint whose matrices take those encodings in turn, and one with the same values as floats."""
    stored, floats = {}, {}
    for whole, tensor in tiny.tensors_of(source).items():
        for name, weight in in_form(whole, tensor, form).items():
            is_matrix = weight.ndim > 1 and "conv1d" not in name
            parts, floats[name] = ENCODINGS[encodings[len(floats) % len(encodings)] if is_matrix else "float"](weight)
            stored |= {(name.removesuffix(".weight") if "." in end else name) + end: a for end, a in parts.items()}
    declared = (
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": BLOCK}} if "fp8" in encodings else {}
    )
    return (
        tiny.rewritten(source, folder / "encoded", lambda _: stored, lambda config: config | declared),
        tiny.rewritten(source, folder / "floats", lambda _: floats),
    )


def results(folder, backend="cpu", **options):
    model = mtp.load(folder, backend=backend, dtype="float32", threads=1, **options)
    return model.logits(IDS), mtp.generate(model, IDS, max_tokens=3).round_drafts


def assert_alike(encoded, floats, **options):
    logits, drafts = results(floats)
    for backend in BACKENDS:
        found = results(encoded, backend, **options)
        np.testing.assert_allclose(found[0], logits, atol=2e-4)
        assert found[1] == drafts


@pytest.mark.parametrize(
    ("encoding", "form"),
    [
        ("fp8", "per expert"),
        *(pytest.param("fp8", form, marks=pytest.mark.slow) for form in ("fused", "transposed")),
        pytest.param("affine", "fused", marks=[needs_mlx, pytest.mark.slow]),
        pytest.param("mxfp4", "switch, fused", marks=needs_mlx),
        pytest.param("mxfp8", "per expert, fused", marks=[needs_mlx, pytest.mark.slow]),
        pytest.param("nvfp4", "per expert", marks=[needs_mlx, pytest.mark.slow]),
        pytest.param("nvfp4, scaled", "switch", marks=needs_mlx),
    ],
)
def test_logits_and_drafts_are_those_of_the_dequantized_weights(tiny_model, tmp_path, encoding, form):
    encoded, floats = encoded_pair(tiny_model(), tmp_path, [encoding], form)
    assert_alike(encoded, floats)
    assert np.array_equal(results(encoded, expert_cache=3)[0], results(encoded)[0])
    assert open_checkpoint(encoded).dtype == ("float32" if encoding == "affine" else "bfloat16")  # its scales' type


@needs_mlx
@pytest.mark.parametrize("form", [pytest.param("fused", marks=pytest.mark.slow), "per expert"])
def test_every_matrix_may_have_another_encoding(tiny_model, tmp_path, form):
    assert_alike(*encoded_pair(tiny_model(), tmp_path, list(ENCODINGS), form))


@pytest.mark.slow
def test_fp8_in_joined_projections_equals_transformers(tiny_model, tmp_path):
    encoded, floats = encoded_pair(tiny_model("qwen3_next"), tmp_path, ["fp8"], "per expert")
    np.testing.assert_allclose(results(encoded)[0], tiny.oracle_logits(floats, IDS), atol=2e-4)


def test_fp8_blocks_at_the_edges_are_cut_short(tiny_model, tmp_path):
    name = "model.layers.0.self_attn.o_proj.weight"  # [192, 192], which two blocks of 96 would also cover
    stored = {name: torch.ones(192, 192).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.tensor([[1.0, 2], [3, 4]])}
    folder = tiny.rewritten(tiny_model("llama"), tmp_path / "m", lambda tensors: tensors | stored)
    values = open_checkpoint(folder).tensors["layers.0.self_attn.o_proj"].decode()
    assert values[np.ix_([127, 128], [127, 128])].tolist() == [[1, 2], [3, 4]]


@needs_mlx
@pytest.mark.slow
@pytest.mark.parametrize("mode", MINIFLOATS)
def test_mlx_lm_s_conversions_give_its_logits_and_stay_packed(tiny_model, tmp_path, mode):
    import mlx.core as mx
    import mlx_lm

    mlx_lm.convert(str(tiny_model("dense")), str(tmp_path / "m"), quantize=True, q_mode=mode)
    theirs, _ = mlx_lm.load(str(tmp_path / "m"))
    theirs.set_dtype(mx.float32)
    x = mx.array([IDS])
    embedding = theirs.language_model.model.embed_tokens(x).astype(mx.float32)  # it would be BF16
    expected = np.array(theirs(x, input_embeddings=embedding)[0])
    for backend in BACKENDS:
        np.testing.assert_allclose(results(tmp_path / "m", backend)[0], expected, atol=2e-4)
    checkpoint = open_checkpoint(tmp_path / "m")
    assert expansion_notice(checkpoint, "mlx", "bfloat16") is None
    assert (expansion_notice(checkpoint, "cpu", "bfloat16") is None) == (mode == "mxfp4")


@needs_mlx
@pytest.mark.slow
def test_a_global_scale_does_not_overflow_fp16(tiny_model, tmp_path):
    encoded, floats = encoded_pair(tiny_model("qwen3_moe"), tmp_path, ["nvfp4, scaled"], "switch")
    model = mtp.load(encoded, backend="mlx", dtype="float16")
    np.testing.assert_allclose(model.logits(IDS), results(floats)[0], atol=0.05)


def test_mxfp4_as_affine_keeps_every_value():
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(2**32, size=(3, 250, 8), dtype=np.uint32), np.arange(1500) % 250
    weight = MinifloatWeight("mxfp4", 64, codes, scales.astype(np.uint8).reshape(3, 250, 2))[:, 5:]
    assert np.array_equal(weight.as_affine().decode(), weight.decode())
