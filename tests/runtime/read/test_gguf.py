"""GGUF files as we write them, as other converters arrange them, and as llama.cpp reads them."""

import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

import mtp
import tiny
from environment import BACKENDS
from mtp_runtime.read.gguf_names import head_file_for
from mtp_runtime.read.opening import open_checkpoint
from weights import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:only . of")
IDS = list(range(40, 70))


def behaviour(model, **options):
    result = mtp.generate(mtp.load(model, backend="cpu", dtype="float32", **options), IDS, block_size=3, max_tokens=12)
    return result.token_ids, result.round_drafts


def rewrite(source, target, change=dict, architecture=None, **options):
    """A copy by the gguf package alone, whose float32 tensors have been through `change`."""
    reader = gguf.GGUFReader(source)
    old = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(target, architecture or old, **options)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key.replace(f"{old}.", f"{writer.arch}."), field.contents(), field.types[0])
    for name, value in change({tensor.name: tensor.data for tensor in reader.tensors}).items():
        data, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.fixture
def moe(tiny_model):
    return tiny_model("moe", layout="gguf", dtype="float32")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", tiny.GGUF_KINDS)
def test_a_written_file_gives_transformers_logits(tiny_model, kind, backend):
    logits = mtp.load(tiny_model(kind, layout="gguf"), backend=backend, dtype="float32").logits(IDS)
    np.testing.assert_allclose(logits, tiny.oracle_logits(tiny_model(kind), IDS), atol=2e-4)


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
def test_a_type_without_a_kernel_runs_with_a_notice(moe, tmp_path, backend):
    kind = gguf.GGMLQuantizationType.Q5_1

    def pack(tensors):
        return tensors | {n: (gguf.quantize(w, kind), kind) for n, w in tensors.items() if "_exps" in n}

    decoded = rewrite(
        moe,
        tmp_path / "d.gguf",
        lambda t: {n: gguf.dequantize(*w) if isinstance(w, tuple) else w for n, w in pack(t).items()},
    )
    with pytest.warns(mtp.MtpWarning, match=rf"{backend} has no kernel for Q5_1.*need \d+\.\d MB of memory"):
        model = mtp.load(rewrite(moe, tmp_path / "p.gguf", pack), backend=backend, dtype="float32")
    np.testing.assert_allclose(model.logits(IDS), mtp.load(decoded, backend="cpu").logits(IDS), atol=2e-4)


@pytest.mark.parametrize("kind", [kind for kind in tiny.GGUF_KINDS if kind != "oblong"])
def test_llama_cpp_continues_a_written_file_as_we_do(tiny_model, request, kind):
    programs = request.config.getoption("--llama-cpp")
    if programs is None:
        pytest.skip("needs --llama-cpp DIR")
    path, prompt = tiny_model(kind, layout="gguf", dtype="float32"), "It is a truth, 123"
    flags = [
        "-n",
        "16",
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
    assert theirs.stdout.decode(errors="replace").strip().startswith(ours.text.strip())  # it can drop its last piece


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
