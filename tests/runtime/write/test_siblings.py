import hashlib
import json
import tracemalloc

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tiny
from mtp import MtpError
from mtp_runtime.read.opening import open_checkpoint
from mtp_runtime.write.siblings import MANIFEST, check_siblings, write_sibling


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    (folder / "mtp").mkdir(parents=True)
    tensors = {
        "cast": torch.tensor([[1.5, -65280, 1e-9], [-1e-12, 0, 1.0078125 * 2**-20]]).bfloat16(),
        "empty": torch.zeros(0, 3).bfloat16(),
        "scalar": torch.tensor(2.0).bfloat16(),
        "float": torch.tensor([1e30, 1e-30]),
        "codes": torch.arange(5).to(torch.uint32),
    }
    save_file(tensors, folder / "model.safetensors", {"format": "mlx", "note": "kept"})
    save_file({"sidecar": torch.ones(3).bfloat16()}, folder / "mtp/weights.safetensors")
    (folder / "config.json").write_bytes(b'\xef\xbb\xbf{ "dtype" :"bfloat16" }\r\n')
    return folder


def test_bf16_is_cast_as_torch_casts_it_and_all_else_is_kept(source, command, tmp_path):
    summary = command("mtp", "convert", source, "fp16", "--dtype", "float16", "--json").json
    assert (summary["cast_tensors"], summary["underflowed"], summary["rounded"]) == (4, 2, 1)
    target = tmp_path / "fp16"
    manifest = json.loads((target / MANIFEST).read_text())
    assert manifest["format_version"] == 1
    for name in ("model.safetensors", "mtp/weights.safetensors"):
        before, after, record = load_file(source / name), load_file(target / name), manifest["shards"][name]
        assert before.keys() == after.keys() == record["tensors"].keys()
        for key, tensor in before.items():
            expected = tensor.half() if tensor.dtype == torch.bfloat16 else tensor
            assert (after[key].dtype, after[key].tolist()) == (expected.dtype, expected.tolist())
            assert record["tensors"][key]["shape"] == list(tensor.shape)
        assert safe_open(target / name, "pt").metadata() == safe_open(source / name, "pt").metadata()
        assert record["sha256"] == hashlib.sha256((target / name).read_bytes()).hexdigest()
        assert record["source_sha256"] == hashlib.sha256((source / name).read_bytes()).hexdigest()
    assert (target / "config.json").read_bytes() == (source / "config.json").read_bytes()


def test_overflow_names_the_tensor_and_leaves_nothing(source, tmp_path):
    save_file({"outlier": torch.tensor([1, 65536]).bfloat16()}, source / "z.safetensors")
    with pytest.raises(MtpError, match=r"z\.safetensors: outlier holds 6\.55e\+04, which overflows FP16"):
        write_sibling(source, tmp_path / "fp16")
    assert list(tmp_path.iterdir()) == [source]


def test_an_interrupted_conversion_leaves_nothing(source, tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_sibling(source, tmp_path / "fp16", interrupt)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("flags", [("--dtype", "float16"), ("--bits", "4"), ("--format", "gguf")])
def test_nothing_is_overwritten(command, tmp_path, flags):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    assert "already exists" in command("mtp", "convert", "demo", "mine", *flags).error
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["notes.txt"]


def test_memory_does_not_grow_with_a_tensor(source, tmp_path):
    save_file({"large": torch.ones(2**26).bfloat16()}, source / "large.safetensors")
    tracemalloc.start()
    write_sibling(source, tmp_path / "fp16")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (source / "large.safetensors").stat().st_size / 2


def test_the_check_finds_one_changed_value(tiny_model, tmp_path):
    original, sibling = open_checkpoint(tiny_model()), tiny_model(dtype="float16")
    check_siblings(original, open_checkpoint(sibling))

    def nudge(tensors):
        tensors["mtp.fc.weight"][-1, -1] *= 1.002
        return tensors

    with pytest.raises(MtpError, match=r"not the FP16 cast.*mtp\.fc\.weight differs"):
        check_siblings(original, open_checkpoint(tiny.rewritten(sibling, tmp_path / "m", nudge)))
    with pytest.raises(MtpError, match="the float16 sibling holds bfloat16"):
        check_siblings(original, original)


def test_an_incomplete_download_is_refused(tiny_model, tmp_path):
    folder = tiny.sharded(tiny_model(), tmp_path / "m")
    (folder / "._model.safetensors").write_text("what macOS leaves on other file systems")
    assert write_sibling(folder, tmp_path / "whole")["cast_tensors"]
    next(folder.glob("*00002-of*")).unlink()
    with pytest.raises(MtpError, match="00002-of-00004"):
        write_sibling(folder, tmp_path / "fp16")
