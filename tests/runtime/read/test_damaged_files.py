"""Whatever is wrong with a checkpoint, the user gets one line that names the file."""

import json
import re
import shutil
import struct

import numpy as np
import pytest
import torch

import mtp
import tiny

NORM = "model.language_model.norm.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 5368709120\n"


@pytest.fixture
def refusal(command):
    return lambda model, *flags: command("mtp", "generate", "--model", model, "--prompt", "Hi", *flags).error


def packed(bits, scales):
    return {"lm_head.weight": torch.ones(2048, 2 * bits).to(torch.uint32), "lm_head.scales": scales}


def with_header(content, change):
    length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + length])
    change(header)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[8 + length :]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda b: b[:-1], "truncated"),
        (lambda b: b[:100], "truncated"),
        (lambda b: b"", "truncated"),
        (lambda b: LFS_POINTER, "Git LFS pointer"),
        (lambda b: (2**62).to_bytes(8, "little") + b[8:], "header claims"),
        (lambda b: b[:8] + b"[" + b[9:], "header cannot be read"),
        (lambda b: with_header(b, lambda h: h[NORM].update(shape=[2**40, 2**40])), "does not match"),
        (lambda b: with_header(b, lambda h: h[NORM].update(shape=[-8, -8])), "impossible shape"),
        (lambda b: with_header(b, lambda h: h[NORM].update(data_offsets=[0, 128])), "does not match"),
    ],
)
def test_damaged_safetensors(tiny_model, tmp_path, refusal, damage, words):
    path = shutil.copytree(tiny_model(), tmp_path / "m") / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    message = refusal(path.parent)
    assert str(path) in message and words in message


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda b: b[:-100], "truncated"),
        (lambda b: b[:3000], "truncated"),
        (lambda b: b"", "truncated"),
        (lambda b: LFS_POINTER, "Git LFS pointer"),
        (lambda b: b"GGML" + b[4:], "not a little-endian GGUF"),
        (lambda b: b[:8] + struct.pack("<Q", 2**60) + b[16:], "claims more"),
        (lambda b: b.replace(struct.pack("<IIQ", 9, 8, 2048), struct.pack("<IIQ", 9, 8, 2**60)), "claims more"),
        (lambda b: b.replace(b"qwen35moe", b"deepseek2"), "unknown architecture 'deepseek2'"),
        (lambda b: b.replace(b"blk.1.ssm_out", b"blk.1.ssm_off"), "blk.1.ssm_out.weight is missing"),
    ],
)
def test_damaged_gguf(tiny_model, tmp_path, refusal, damage, words):
    path = tmp_path / "m.gguf"
    path.write_bytes(damage(tiny_model("moe", 4, "gguf").read_bytes()))
    message = refusal(path)
    assert str(path) in message and words in message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: {n: w for n, w in t.items() if n != NORM}, "norm.weight is missing"),
        (lambda t: {n: w for n, w in t.items() if n != "mtp.fc.weight"}, "mtp.fc.weight is missing"),
        (lambda t: t | {NORM: torch.ones(65)}, f"model.safetensors: {NORM} has shape [65], but this model needs [64]"),
        (lambda t: t | {"lm_head.weight": t["lm_head.weight"].to(torch.float8_e4m3fn)}, "FP8"),
        (lambda t: t | {"lm_head.qweight": torch.ones(1)}, "GPTQ or AWQ"),
        (lambda t: t | packed(4, torch.ones(2048, 1).byte()), "4-bit floats in groups of 64"),
        (lambda t: t | packed(1, torch.ones(2048, 1)), "1-bit affine quantization in groups of 64, which is not supp"),
        (lambda t: t | packed(4, torch.ones(2048, 3)), "lm_head.scales has shape [2048, 3]"),
        (lambda t: {n.replace("lm_head.weight", "lm_head.trellis"): w for n, w in t.items()}, "unknown encoding"),
        (lambda t: t | {"lm_head.weight": t["lm_head.weight"].to(torch.int8)}, "int8 values"),
        (lambda t: t | {NORM: t[NORM] * torch.nan}, "tensor norm of"),
    ],
)
def test_wrong_tensors(tiny_model, tmp_path, refusal, change, words):
    assert words in refusal(tiny.rewritten(tiny_model(), tmp_path / "m", change))


@pytest.mark.parametrize(
    ("top", "text", "words"),
    [
        ({"model_type": "gpt2"}, {}, "unknown architecture 'gpt2'"),
        (
            {"quantization_config": {"quant_method": "modelopt"}},
            {},
            "MODELOPT quantization is not supported; use the BF16",
        ),
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "GPTQ"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "AWQ"),
        ({"quantization": {"bits": 4, "mode": "nf4"}}, {}, "NF4"),
        ({}, {"num_hidden_layers": 10**12}, "num_hidden_layers is 1000000000000"),
        ({}, {"hidden_size": None}, "hidden_size is missing"),
        ({}, {"num_experts_per_tok": 13}, "more experts are chosen"),
        ({}, {"rope_scaling": {"rope_type": "yarn"}}, "factor is missing"),
    ],
)
def test_wrong_configs(tiny_model, tmp_path, refusal, top, text, words):
    folder = tiny.rewritten(
        tiny_model(), tmp_path / "m", config=lambda c: c | top | {"text_config": c["text_config"] | text}
    )
    message = refusal(folder)
    assert "config.json" in message and words in message


@pytest.mark.parametrize("name", ["config.json", "model.safetensors-00002-of-00004.safetensors", "tokenizer.json"])
def test_missing_and_cut_files(tiny_model, tmp_path, refusal, name):
    folder = tiny.sharded(tiny_model(), tmp_path / "m")
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    assert name in refusal(folder)
    (folder / name).unlink()
    assert name in refusal(folder)


def test_an_index_cannot_point_outside_its_folder(tiny_model, tmp_path, refusal):
    folder = tiny.rewritten(tiny_model(), tmp_path / "m")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: "../other.safetensors"}}))
    assert "outside its folder" in refusal(folder)


def test_a_head_from_another_model(tiny_model, tmp_path, refusal):
    assert "head of another model" in refusal(tiny_model("dense"), "--head", tiny_model("oblong"))
    sidecar = tiny.save(tmp_path / "other.safetensors", tiny.head_of(tiny_model("oblong")))
    message = refusal(tiny_model("dense"), "--head", sidecar)
    assert str(sidecar) in message and "use the head that belongs to this model" in message


def test_a_template_cannot_reach_python(tiny_model, tmp_path, refusal):
    folder = tiny.rewritten(tiny_model(), tmp_path / "m")
    (folder / "chat_template.jinja").write_text("{{ raise_exception.__globals__['Path']('touched').touch() }}")
    assert "chat template" in refusal(folder)
    assert not (tmp_path / "touched").exists()


def test_a_model_beyond_memory_is_refused_with_both_figures(tiny_model, tmp_path, refusal):
    """The file is sparse: its 2 TB table takes no disk."""
    vocabulary, width = 2**24, 2**16
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "tie_word_embeddings": True}
    folder = tiny.rewritten(tiny_model("qwen3"), tmp_path / "m", config=lambda config: config | sizes)
    header, end = {}, 0
    for name, weight in tiny.tensors_of(folder).items():
        if name == "lm_head.weight":
            continue
        shape = [{tiny.VOCABULARY: vocabulary, 64: width}.get(size, size) for size in weight.shape]
        shape[0] = 64 if "k_proj" in name or "v_proj" in name else shape[0]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * int(np.prod(shape))]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    assert re.search(
        r"needs \d+\.\d+ GB of memory on cpu, but there is \d+\.\d+ GB", refusal(folder, "--backend", "cpu")
    )


def survives(model):
    """Whether the model runs. Anything but a one-line MtpError fails the test."""
    try:
        mtp.generate(mtp.load(model, backend="cpu"), [1, 2, 3], max_tokens=4)
    except mtp.MtpError:
        return False
    return True


@pytest.mark.filterwarnings("ignore")
def test_fuzzed_gguf_headers(tiny_model, tmp_path, fuzz_cases):
    original, path = tiny_model("moe", 4, "gguf").read_bytes(), tmp_path / "m.gguf"
    shape, tensors = original.index(b"tokenizer.ggml.tokens") + 40, original.index(b"token_embd.weight")
    places = [*range(shape), *range(tensors - 600, tensors + 6000)]
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(fuzz_cases):
        content = bytearray(original)
        for at in rng.choice(places, rng.integers(1, 3)):
            content[at] = rng.choice([0, 1, 255, content[at] ^ 1, rng.integers(42), rng.integers(256)])
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        outcomes.add(survives(path))
    assert outcomes == {True, False}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "part", ["config.json", "model.safetensors", "model.safetensors.index.json", "tokenizer_config.json"]
)
def test_fuzzed_json(tiny_model, tmp_path, fuzz_cases, part):
    path = shutil.copytree(tiny_model("moe", 4), tmp_path / "m") / part
    original, rng, outcomes = path.read_bytes(), np.random.default_rng(0), set()
    odd = [
        None,
        True,
        0,
        -1,
        1,
        3,
        64,
        2**31,
        10**30,
        0.5,
        float("nan"),
        "",
        "F16",
        "U32",
        "x",
        [],
        [0],
        [64, 1],
        {},
        {"a": {}},
    ]

    def mutate(node):
        key = rng.choice(list(node) if isinstance(node, dict) else len(node))
        if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.85:
            return mutate(node[key])
        node[key] = odd[rng.integers(len(odd))]

    def mutate_text(content):
        mutate(content["text_config"] if "text_config" in content and rng.random() < 0.7 else content)
        return json.dumps(content).encode()

    for _ in range(fuzz_cases):
        path.unlink()
        path.write_bytes(
            with_header(original, mutate) if part == "model.safetensors" else mutate_text(json.loads(original))
        )
        outcomes.add(survives(path.parent))
    assert outcomes == {True, False}
