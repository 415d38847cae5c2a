"""One model among threads and processes, and files that change under it."""

import functools
import multiprocessing
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mtp
import tiny
from environment import BACKENDS, needs_mlx


def tokens(model, first=1):
    return mtp.generate(model, [first, 2, 3], max_tokens=10, ignore_eos=True).token_ids


@pytest.mark.parametrize("slots", [None, 3])
def test_threads_get_the_tokens_that_they_get_alone(tiny_model, slots):
    run = functools.partial(tokens, mtp.load(tiny_model(), backend="cpu", expert_cache=slots, threads=1))
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(run, range(9))) == list(map(run, range(9)))


@needs_mlx
@pytest.mark.parametrize("slots", [None, 3])
def test_mlx_gives_another_thread_the_same_tokens_or_an_error(tiny_model, slots):
    wanted = tokens(model := mtp.load(tiny_model(), backend="mlx", expert_cache=slots))
    with ThreadPoolExecutor(2) as threads:
        for job in [threads.submit(tokens, model) for _ in range(2)]:
            assert isinstance(job.exception(), mtp.MtpError) or job.result() == wanted
    assert tokens(model) == wanted


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("slots", [None, 3])
def test_a_forked_process_gets_the_same_tokens_or_an_error(tiny_model, backend, slots):
    wanted = tokens(model := mtp.load(tiny_model(), backend=backend, expert_cache=slots, threads=2))
    forking = multiprocessing.get_context("fork")
    results = forking.Queue()

    def child():
        try:
            results.put(tokens(model))
        except mtp.MtpError:
            results.put("refused")

    forking.Process(target=child, daemon=True).start()
    assert results.get(timeout=30) == (wanted if backend == "cpu" else "refused")


def overwrite(path, keep_time=False):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 4)
        file.write(bytes(before.st_size // 2))
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("which", ["model.gguf", "head/model.safetensors"])
@pytest.mark.parametrize("change", [lambda p: os.truncate(p, 1000), overwrite, lambda p: overwrite(p, True)])
def test_a_file_that_changes_gives_an_error(tiny_model, tmp_path, which, change):
    shutil.copy2(tiny_model("moe", 4, "gguf"), tmp_path / "model.gguf")
    shutil.copytree(tiny_model(), tmp_path / "head")
    model = mtp.load(tmp_path / "model.gguf", head=tmp_path / "head", backend="cpu")
    next(pieces := mtp.stream(model, [1, 2, 3], max_tokens=50))
    change(tmp_path / which)
    for attempt in (lambda: list(pieces), lambda: tokens(model), lambda: model.logits([1])):
        with pytest.raises(mtp.MtpError, match=f"{which} (shrank|changed) while"):
            attempt()


def test_a_file_that_is_replaced_whole_changes_nothing(tiny_model, tmp_path):
    path = shutil.copytree(tiny_model(), tmp_path / "model") / "model.safetensors"
    wanted = tokens(model := mtp.load(path.parent, backend="cpu"))
    path.chmod(0o400)
    os.replace(shutil.copy(tiny_model("dense") / "model.safetensors", tmp_path / "other"), path)  # noqa: PTH105
    assert tokens(model) == wanted


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_draft_model_may_have_other_padding(tiny_model, tmp_path, backend, temperature):
    def pad(tensors):  # with rows that are often the likeliest
        return tensors | {n: torch.cat([tensors[n], 1.5 * tensors[n][:64]]) for n in tensors if len(tensors[n]) == 2048}

    padded = tiny.rewritten(tiny_model("qwen3"), tmp_path / "m", pad, lambda c: c | {"vocab_size": 2048 + 64})
    models = [mtp.load(path, backend=backend, dtype="float32") for path in (tiny_model("qwen3"), padded)]
    options = {"max_tokens": 24, "temperature": temperature, "seed": 0, "ignore_eos": True}
    for target, small in (models, models[::-1]):
        plain, drafted = (mtp.generate(target, [5, 6], draft_model=d, **options) for d in (None, small))
        assert plain.token_ids == drafted.token_ids and drafted.accepted
        assert max(token for drafts in drafted.round_drafts for token in drafts) < 2048
