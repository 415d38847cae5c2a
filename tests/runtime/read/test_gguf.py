"""GGUF files as we write them, as other converters arrange them, and as llama.cpp reads them."""

import subprocess
import warnings
from pathlib import Path

import gguf
import numpy as np
import pytest

import mtp
import tiny
from environment import BACKENDS
from gguf_files import IDS, behaviour, contents, logits, rewrite
from mtp_runtime.read.gguf_names import head_file_for
from mtp_runtime.read.opening import open_checkpoint
from weights import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:only . of")


@pytest.fixture
def moe(tiny_model):
    return tiny_model("moe", layout="gguf", dtype="float32")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", tiny.GGUF_KINDS)
def test_a_written_file_gives_transformers_logits(tiny_model, kind, backend):
    ours = logits(tiny_model(kind, layout="gguf"), backend)
    np.testing.assert_allclose(ours, tiny.oracle_logits(tiny_model(kind), IDS), atol=2e-4)


def test_a_written_file_keeps_the_head_the_tokenizer_and_the_template(tiny_model, moe):
    assert behaviour(moe) == behaviour(tiny_model())
    ours, theirs = (open_checkpoint(path).tokenizer for path in (moe, tiny_model()))
    messages = [{"role": "user", "content": "Café q\u0301 12345 <think> it's\n\n 日本語"}]
    assert (ours.chat(messages), ours.stop_ids) == (theirs.chat(messages), theirs.stop_ids)


def test_quantized_files_stay_packed_and_near_the_original(tiny_model):
    path = tiny_model("dense", 8, "gguf")
    assert open_checkpoint(path).tensors["embed_tokens"].encoding == "Q8_0"
    assert (
        relative_error(mtp.load(path, backend="cpu").logits(IDS), tiny.oracle_logits(tiny_model("dense"), IDS)) < 0.08
    )


def test_split_files_open_from_any_part(moe, tmp_path):
    rewrite(moe, tmp_path / "m.gguf", split_max_tensors=40)
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert len(parts) == 3
    assert behaviour(parts[0]) == behaviour(parts[1]) == behaviour(tmp_path) == behaviour(moe)
    parts[2].unlink()
    with pytest.raises(mtp.MtpError, match=parts[2].name):
        mtp.load(parts[0])


def test_qwen36_is_another_name(moe, tmp_path):
    assert behaviour(rewrite(moe, tmp_path / "m.gguf", architecture="qwen36moe")) == behaviour(moe)


def test_joined_projections(moe, tmp_path):
    def join(tensors):
        pairs = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
        for joined, (first, second) in (pairs | {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}).items():
            for name in [name for name in tensors if f".{first}." in name]:
                halves = [tensors.pop(name), tensors.pop(name.replace(first, second))]
                tensors[name.replace(first, joined)] = np.concatenate(halves, -2)
        return tensors

    assert behaviour(rewrite(moe, tmp_path / "m.gguf", join)) == behaviour(moe)


@pytest.mark.parametrize("kind", ["moe", "qwen2"])
def test_joined_queries_keys_and_values(tiny_model, tmp_path, kind):
    def join(tensors):
        for name in [name for name in tensors if ".attn_q." in name]:
            thirds = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
            tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(thirds)
        return tensors

    source = tiny_model(kind, layout="gguf", dtype="float32")
    assert np.array_equal(logits(rewrite(source, tmp_path / "m.gguf", join)), logits(source))


OLLAMA_KEYS = {
    ".block_count": 4,
    ".nextn_predict_layers": None,
    ".attention.recurrent_layers": None,
    ".full_attention_interval": None,
    ".attention.head_count_kv": [0, 0, 0, 2],
    ".feed_forward_length": 0,
    ".norm_top_k_prob": True,
    ".ssm.v_head_reordered": True,
    ".rope.mrope_interleaved": True,
    **{key: [3, 3, 2] for key in (".rope.dimension_sections", ".rope.mrope_section", ".mrope_sections")},
    **dict.fromkeys([".image_token_id", ".vision_start_token_id", ".vision.attention.head_count"], 5),
    "tokenizer.ggml.eos_token_ids": [2045, 7],
    "tokenizer.ggml.scores": [0.0] * tiny.VOCABULARY,
    "tokenizer.ggml.add_eos_token": False,
    "tokenizer.ggml.add_padding_token": False,
}


def as_ollama_has_them(tensors, official_head):
    """Its converter renames only what is inside the head's layer, and leaves the head's experts apart."""
    head = {name: weight.float().numpy() for name, weight in official_head.items() if ".layers." not in name}
    for name, weight in tensors.items():
        if name.startswith("blk.4.") and "_exps" in name:
            head |= {f"mtp.layers.0.mlp.experts.{n}.{name.split('_')[1]}_proj.weight": w for n, w in enumerate(weight)}
        elif name.startswith("blk.4.") and "nextn" not in name:
            head[name.replace("blk.4", "mtp.layers.0")] = weight
    trunk = {name.replace("ssm_dt.bias", "ssm_dt"): w for name, w in tensors.items() if not name.startswith("blk.4.")}
    return trunk | head | {"v.blk.0.attn_q.weight": np.ones((4, 4), np.float32)}


def test_an_ollama_blob_opens_with_its_head(tiny_model, moe, tmp_path):
    head = tiny.head_of(tiny_model())
    blob = rewrite(moe, tmp_path / "sha256-81fb", lambda t: as_ollama_has_them(t, head), keys=OLLAMA_KEYS)
    with pytest.warns(mtp.MtpWarning, match="mixed"):
        assert behaviour(blob) == behaviour(moe)
    checkpoint = open_checkpoint(blob, head_norms="pre_fc_norm_embedding,pre_fc_norm_hidden,norm")
    assert checkpoint.warnings == [] and 7 in checkpoint.stop_ids

    partial = {name: weight for name, weight in head.items() if name != "mtp.norm.weight"}
    broken = rewrite(moe, tmp_path / "sha256-0000", lambda t: as_ollama_has_them(t, partial), keys=OLLAMA_KEYS)
    with pytest.warns(mtp.MtpWarning, match=r"mtp\.\* tensors are not used.*shared_head_norm"):
        assert np.array_equal(logits(broken), logits(moe))


def test_a_head_needs_no_suffix(tiny_model, moe, tmp_path):
    assert behaviour(tiny_model(), head=rewrite(moe, tmp_path / "sha256-81fb")) == behaviour(moe)


def test_value_heads_that_were_not_reordered(tiny_model, moe, tmp_path):
    official = {n.removeprefix("model.language_model."): w.float() for n, w in tiny.tensors_of(tiny_model()).items()}
    names = {"in_proj_qkv": "attn_qkv", "in_proj_z": "attn_gate", "in_proj_a": "ssm_alpha", "in_proj_b": "ssm_beta"}
    grouped = {}
    for layer in range(3):
        inside = f"layers.{layer}.linear_attn"
        for theirs, ours in (names | {"conv1d": "ssm_conv1d", "out_proj": "ssm_out"}).items():
            grouped[f"blk.{layer}.{ours}.weight"] = official[f"{inside}.{theirs}.weight"].squeeze().numpy()
        grouped[f"blk.{layer}.ssm_dt.bias"] = official[f"{inside}.dt_bias"].numpy()
        grouped[f"blk.{layer}.ssm_a"] = -official[f"{inside}.A_log"].exp().numpy()
    path = rewrite(moe, tmp_path / "m.gguf", lambda t: t | grouped, keys={".ssm.v_head_reordered": False})
    np.testing.assert_allclose(logits(path), logits(moe), atol=2e-4)


def test_a_pruned_trunk_drafts_with_an_unpruned_head(moe, tmp_path):
    def prune(tensors):
        routed = (name for name in tensors if name < "blk.4" and ("_exps" in name or "gate_inp." in name))
        return tensors | {name: tensors[name][:8] for name in routed}

    pruned = rewrite(moe, tmp_path / "m.gguf", prune, keys={".expert_count": 8})
    assert open_checkpoint(pruned).head.experts == 12 == len(contents(moe)[1]["blk.4.ffn_up_exps.weight"])
    plain = mtp.generate(mtp.load(pruned, backend="cpu", dtype="float32"), IDS, block_size=1, max_tokens=12)
    assert behaviour(pruned) == behaviour(pruned, head=moe) and behaviour(pruned)[0] == plain.token_ids


def test_a_head_only_file(tiny_model, moe, tmp_path):
    trunk = rewrite(
        moe, tmp_path / "Tiny-Q4_0.gguf", lambda t: {n: w for n, w in t.items() if not n.startswith("blk.4.")}
    )
    assert not mtp.load(trunk).has_head
    head = rewrite(
        moe, tmp_path / "mtp-Tiny-F32.gguf", lambda t: {n: w for n, w in t.items() if not "blk.0" < n < "blk.4"}
    )
    assert (
        behaviour(trunk) == behaviour(tiny_model(), head=head) == behaviour(trunk, head=tiny_model()) == behaviour(moe)
    )
    with pytest.raises(mtp.MtpError, match="holds only an MTP head"):
        mtp.load(head)
    with pytest.raises(mtp.MtpError, match=r"mtp-Tiny-F32\.gguf is the head of another model"):
        mtp.load(tiny_model("dense"), head=head)


def test_a_heads_own_output_matrix_is_used(moe, tmp_path):
    own = rewrite(
        moe, tmp_path / "m.gguf", lambda t: t | {"blk.4.nextn.shared_head_head.weight": t["output.weight"][::-1].copy()}
    )
    assert behaviour(own)[1][0][0] == tiny.VOCABULARY - 1 - behaviour(moe)[1][0][0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_type_stays_packed(moe, tmp_path, backend):
    kind = gguf.GGMLQuantizationType.Q5_1

    def pack(tensors):
        return tensors | {n: (gguf.quantize(w, kind), kind) for n, w in tensors.items() if "_exps" in n}

    decoded = rewrite(
        moe,
        tmp_path / "d.gguf",
        lambda t: {n: gguf.dequantize(*w) if isinstance(w, tuple) else w for n, w in pack(t).items()},
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = mtp.load(rewrite(moe, tmp_path / "p.gguf", pack), backend=backend, dtype="float32")
    assert not [w for w in caught if "has no kernel" in str(w.message)]
    np.testing.assert_allclose(model.logits(IDS), mtp.load(decoded, backend="cpu").logits(IDS), atol=2e-4)


YARN = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 8.0, ".rope.scaling.original_context_length": 32}


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        *((kind, {}) for kind in tiny.GGUF_KINDS if kind != "oblong"),
        *((kind, YARN | {".rope.scaling.attn_factor": 2.0}) for kind in ("moe", "llama")),
        ("qwen3", {".rope.scaling.factor": 8.0, ".rope.scaling.attn_factor": 2.0}),
    ],
)
def test_llama_cpp_continues_a_written_file_as_we_do(tiny_model, request, tmp_path, kind, keys):
    programs = request.config.getoption("--llama-cpp")
    if programs is None:
        pytest.skip("needs --llama-cpp DIR")
    path, prompt = tiny_model(kind, layout="gguf", dtype="float32"), "It is a truth, 123"
    path = rewrite(path, tmp_path / "m.gguf", keys=keys) if keys else path
    flags = [
        "-n",
        "200",  # its logger can lose the last pieces when it exits
        "--temp",
        "0",
        "-no-cnv",
        "--no-display-prompt",
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "-fa",
        "off",
        "--special",
    ]
    theirs = subprocess.run(
        [Path(programs, "llama-completion"), "-m", path, "-p", prompt, *flags],
        capture_output=True,
        check=True,
        stdin=subprocess.DEVNULL,
    )
    ours = mtp.generate(mtp.load(path, backend="cpu"), prompt, raw=True, max_tokens=12, block_size=1)
    assert theirs.stdout.decode(errors="replace").strip().startswith(ours.text.strip())


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("Q-27B-UD-Q4_K_S.gguf", "mtp-Q-27B.gguf"),
        ("Q-35B-A3B-Q4_K_M.gguf", None),
        ("Q-9B-Q8_0.gguf", "mtp-Q-9B-Q8_0.gguf"),
        ("Q-9B-IQ4_XS-00001-of-00002.gguf", "mtp-Q-9B-BF16.gguf"),
    ],
)
def test_a_head_file_is_matched_by_name(model, expected):
    assert head_file_for(model, [model, "mtp-Q-27B.gguf", "mtp-Q-9B-BF16.gguf", "mtp-Q-9B-Q8_0.gguf"]) == expected
