"""Towers in GGUF and MLX files, ours and others', beside llama.cpp and mlx-vlm."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from scipy.special import log_softmax

import mtp
import seeing
import tiny
from environment import needs_mlx
from mtp.engine.prompts import prompt_ids
from mtp.model import Model, open_with
from mtp_kernels.backends.cpu import NativeOps
from seeing import asking, picture

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore:.*accept")]


def fit_for_fp16(image):
    """In the 32 levels of each channel that FP16 holds best once normalized, as llama.cpp rounds pixels to that."""
    values = ((np.arange(256)[:, None] / 255 - seeing.PROCESSOR["image_mean"]) / seeing.PROCESSOR["image_std"]).T
    levels = np.sort(np.abs(values - values.astype(np.float16)).argsort()[:, :32])
    return image.point(levels.repeat(8).tolist())


# Whole cells, as llama.cpp scales by rules of its own.
PICTURES = [fit_for_fp16(picture(160, 96)), fit_for_fp16(picture(96, 128, 1))]
ASKED = asking("Compare ", PICTURES[0], " with ", PICTURES[1], " and say how they differ.")


class WithItsGelu(NativeOps):
    """llama.cpp's is a table of FP16 values, and has the tanh form in the merger too."""

    def gelu(self, x, exact=False):
        return super().gelu(x.astype(np.float16).astype(np.float32)).astype(np.float16).astype(np.float32)


@contextmanager
def llama_server(programs, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, body=None):
        with opener.open(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode(), 60) as response:
            return json.load(response)

    line = [Path(programs, "llama-server"), "--host", "127.0.0.1", "--port", port, "-t", 1, "-c", 512, *flags]
    with subprocess.Popen(list(map(str, line)), stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    ask("/health")
                    break
                time.sleep(0.1)
            yield ask
        finally:
            process.kill()


def in_q8_0(tensors, module):
    kind = gguf.GGMLQuantizationType.Q8_0
    chosen = {name: weight.float().numpy() for name, weight in tensors.items() if module in name and weight.ndim == 2}
    return {name: torch.tensor(gguf.dequantize(gguf.quantize(w, kind), kind)) for name, w in chosen.items()}


@pytest.fixture
def programs(request):
    return request.config.getoption("--llama-cpp") or pytest.skip("needs --llama-cpp DIR")


@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_llama_cpp_sees_through_a_written_mmproj_as_we_do(command, seeing_model, programs, tmp_path, kind):
    assert command("mtp", "convert", seeing_model(kind), "a.gguf", "--dtype", "float32").status == 0
    model = Model(open_with(tmp_path / "a.gguf", {}), WithItsGelu("float32", 1, False))
    exact = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")
    with llama_server(programs, "-m", "a.gguf", "--mmproj", "mmproj-a.gguf", *exact) as ask:
        body = {"messages": ASKED, "temperature": 0, "max_tokens": 8, "logprobs": True, "top_logprobs": 10}
        body |= {"verbose": True, "return_tokens": True}
        reply = ask("/v1/chat/completions", body | {"chat_template_kwargs": {"enable_thinking": False}})
    ours, theirs = mtp.generate(model, ASKED, max_tokens=8), reply["choices"][0]["logprobs"]["content"]
    assert reply["usage"]["prompt_tokens"] == len(ours.prompt_ids)
    assert reply["__verbose"]["tokens"] == ours.token_ids and len(theirs) > 3
    found = log_softmax(
        model.logits(ours.prompt_ids + ours.token_ids[:-1], images=PICTURES)[-len(ours.token_ids) :], -1
    )
    rows = zip(found, ours.token_ids, strict=True)  # it lists no token that leaves a character unfinished
    listed = [(next(row for row, token in rows if token == each["id"]), each["top_logprobs"]) for each in theirs]
    errors = [row[top["id"]] - top["logprob"] for row, tops in listed for top in tops]
    assert np.abs(errors).max() < 1e-3


@pytest.mark.parametrize("kind", ["f32", "bf16", "q8_0"])
def test_an_mmproj_from_llama_cpps_converter_is_read(command, seeing_model, programs, tmp_path, kind):
    if not (converter := Path(programs).parents[1] / "convert_hf_to_gguf.py").exists():
        pytest.skip("needs llama.cpp's programs in its source tree")

    def for_converter(config):
        return config | {"architectures": ["Qwen3_5MoeForConditionalGeneration"]}

    source = tiny.rewritten(seeing_model(), tmp_path / "source", config=for_converter)
    line = [sys.executable, converter, source, "--mmproj", "--outtype", kind, "--outfile", "mmproj-theirs.gguf"]
    subprocess.run(line, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert command("mtp", "convert", source, "a.gguf", "--dtype", "float32").status == 0
    model = mtp.load(tmp_path / "a.gguf", backend="cpu", mmproj="mmproj-theirs.gguf")
    pictures = [picture(320, 224), picture(192, 352, 1)]  # which neither file's limits scale
    ids = list(prompt_ids(model.checkpoint, asking(*pictures, "What?")))
    (source / "preprocessor_config.json").write_text(json.dumps(seeing.PROCESSOR | {"max_pixels": 2**24}))
    if kind == "q8_0":  # only the merger's rows are whole blocks
        source = tiny.rewritten(
            source, tmp_path / "rounded", lambda tensors: tensors | in_q8_0(tensors, "merger.linear")
        )
    assert np.abs(model.logits(ids, images=pictures) - seeing.oracle_logits(source, ids, pictures)).max() < 1e-4


@needs_mlx
@pytest.mark.parametrize("writer", ["ours", "ours from GGUF", "theirs"])
def test_mlx_vlm_agrees_on_a_quantized_folder(command, seeing_model, tmp_path, writer):
    utils, mx = pytest.importorskip("mlx_vlm.utils"), pytest.importorskip("mlx.core")
    source, folder = seeing_model("dense"), tmp_path / "mlx"
    if writer == "ours from GGUF":
        assert command("mtp", "convert", source, "a.gguf").status == 0
        source = "a.gguf"
    if writer == "theirs":
        import mlx.nn

        saved = utils.load_model(tiny.rewritten(source, folder, tiny.without_head))
        saved.set_dtype(mx.float32)
        mx.eval(saved.parameters())
        mlx.nn.quantize(
            saved, 32, 8, class_predicate=lambda _, m: hasattr(m, "to_quantized") and not m.weight.shape[-1] % 32
        )
        (folder / "model.safetensors").unlink()
        utils.save_weights(folder, saved)
        config = json.loads((folder / "config.json").read_text()) | {"quantization": {"group_size": 32, "bits": 8}}
        (folder / "config.json").write_text(json.dumps(config))
    else:
        assert command("mtp", "convert", source, folder, "--bits", 4, "--group-size", 32, "--dtype", "f32").status == 0
    theirs = utils.load_model(folder)
    for backend in ("cpu", "mlx"):
        model = mtp.load(folder, backend=backend, dtype="float32")
        ids = list(prompt_ids(model.checkpoint, ASKED))
        inputs = {name: mx.array(x.numpy()) for name, x in seeing.oracle_inputs(folder, ids, PICTURES).items()}
        wanted = theirs(inputs["input_ids"], inputs["pixel_values"], image_grid_thw=inputs["image_grid_thw"]).logits
        assert np.abs(model.logits(ids, images=PICTURES) - np.array(wanted[0])).max() < 1e-4


@needs_mlx
def test_mlx_lm_still_loads_a_folder_that_has_a_tower(command, seeing_model, tmp_path):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    assert command("mtp", "convert", seeing_model(), "mlx", "--format", "mlx", "--dtype", "f32").status == 0
    found = np.array(load_model(tmp_path / "mlx")[0](mx.array([[1, 2, 3]]))[0])
    assert np.abs(found - mtp.load(tmp_path / "mlx", backend="cpu").logits([1, 2, 3])).max() < 1e-4
