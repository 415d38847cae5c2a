"""Quantized KV and streamed experts, through the public interface."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import mtp
import tiny
from environment import MOSTLY_CPU, needs_mlx
from mtp_kernels.readers import ReferenceReaders
from mtp_runtime.streaming.foresight import Foresight

STORY = "Continue the story: It rained all week."
IDS = list(range(5, 25))


@pytest.mark.parametrize("kv_type", ["q8_0", "q4_0", "q4_0r", "turbo4", "turbo3", "q8_0/turbo3"])
def test_each_kv_type_gives_one_text_at_every_block_size(kv_type):
    model = mtp.load(backend="cpu", kv_type=kv_type)
    results = [
        mtp.generate(model, STORY * 12 + "Explain: sockets. " * 12, block_size=size, max_tokens=40)
        for size in (1, 2, 3, 5, 8, "auto")
    ]
    assert all(result.token_ids == results[0].token_ids for result in results)
    assert 0 < sum(r.accepted for r in results) < sum(r.drafted for r in results)
    assert (results[0].kv_type, results[0].kv_type_used.split("/")[1]) == (kv_type, kv_type.split("/")[-1])


@needs_mlx
@pytest.mark.parametrize("kv_type", ["q8_0", "turbo3"])
def test_the_back_ends_agree_on_a_quantized_cache(tiny_model, kv_type):
    models = [mtp.load(tiny_model(), backend=name, dtype="float32", kv_type=kv_type) for name in ("cpu", "mlx")]
    ours, theirs = (mtp.generate(model, IDS, max_tokens=6) for model in models)
    assert (ours.token_ids, ours.round_drafts) == (theirs.token_ids, theirs.round_drafts)


@pytest.mark.parametrize(
    ("backend", "form"),
    [
        ("cpu", {}),
        ("cpu", {"bits": 4}),
        ("cpu", {"bits": 4, "layout": "gguf"}),
        pytest.param("mlx", {"bits": 4}, marks=needs_mlx),
    ],
    ids=str,
)
@pytest.mark.parametrize("block_size", [1, 4])
def test_streamed_tokens_are_those_of_the_loaded_model(tiny_model, backend, form, block_size):
    path = tiny_model("moe", **form)
    models = (mtp.load(path, backend=backend, expert_cache=slots) for slots in (None, 3, 12))
    whole, tight, roomy = (mtp.generate(model, IDS, block_size=block_size, max_tokens=7) for model in models)
    for streamed in (tight, roomy):  # three slots hold one token's experts, and a block needs more
        assert (streamed.token_ids, streamed.round_drafts) == (whole.token_ids, whole.round_drafts)
    assert whole.expert_hit_rate is None and tight.expert_hit_rate < roomy.expert_hit_rate
    assert tight.expert_bytes > roomy.expert_bytes and tight.expert_wait_s > 0
    if block_size == 1:
        assert tight.expert_hits + tight.expert_misses == 6 * 4 * 3  # rounds, layers, experts


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--expert-cache", 2], "at least 3 slots per layer"),
        (["--expert-cache", "1kB"], "at least 3 slots per layer"),
        (["--expert-cache", "lots"], "such as 16"),
        (["--expert-cache", 0], "such as 16"),
        (["--kv-type", "q3"], "unknown KV type"),
    ],
)
def test_bad_savings_are_refused(command, tiny_model, flags, message):
    assert message in command("mtp", "generate", "--model", tiny_model(), "--prompt-ids", 1, *flags).error


def test_the_least_cache_that_is_named_is_enough(command, tiny_model):
    line = ("mtp", "generate", "--model", tiny_model(), "--backend", "cpu", "--prompt-ids", 1, "--max-tokens", 2)
    least = command(*line, "--expert-cache", 1).error.rpartition(" or ")[2].strip()
    assert command(*line, "--expert-cache", least, "--json").json["expert_slots"] == 3


def test_models_that_cannot_use_a_saving_say_so(tiny_model):
    with pytest.raises(mtp.MtpError, match="dense model"):
        mtp.load(tiny_model("dense"), expert_cache=8)
    with pytest.raises(mtp.MtpError, match="head size"):
        mtp.load(tiny_model("oblong"), kv_type="q8_0")


@pytest.mark.parametrize("backend", MOSTLY_CPU)
def test_looking_ahead_changes_the_reads_and_no_bit(tiny_model, backend):
    path, chance = tiny_model("granite"), np.random.default_rng(0)
    whole = mtp.load(path, backend=backend, expert_cache=12, expert_lookahead=False)
    for slots, file_cache in ((3, True), (5, False)):
        model = mtp.load(path, backend=backend, expert_cache=slots, file_cache=file_cache)
        for length in (1, 2, 40, 1, 3):
            ids = chance.integers(2048, size=length).tolist()
            assert np.array_equal(model.logits(ids), whole.logits(ids))
            assert model.target.savings.stream.held().sum() <= 2 * slots
        assert 0 < model.target.traffic().foreseen < model.target.traffic().misses
    assert whole.target.traffic().foreseen == 0


def test_a_layer_that_needs_few_slots_lends_the_rest(tiny_model, tmp_path):
    def one_choice(tensors):  # equal scores, so that the first layer always takes its first three experts
        return {
            name: 0 * value if "layers.0." in name and "router" in name else value for name, value in tensors.items()
        }

    path = tiny.rewritten(tiny_model("granite"), tmp_path / "model", one_choice)
    found = {}
    for ahead in (False, True):
        model = mtp.load(path, backend="cpu", expert_cache=8, expert_lookahead=ahead)
        model.logits(range(200))
        found[ahead] = model.target.savings.stream.held().sum(1).tolist()
        model.target.savings.stream.clear()
        assert not model.target.savings.stream.held().any()
    assert found[False] == [3, 8] and found[True][0] == 3 and found[True][1] > 8


def test_guesses_that_are_always_wrong_stop():
    foresight, logits = Foresight(2), np.array([[3, 2, 1, 0]], np.float32)
    for _ in range(40):
        foresight.likely(logits)
        foresight.learn([[0, 3]])
    assert foresight.likely(logits) == [0]


def test_a_model_that_does_not_fit_is_told_of_streaming(tiny_model, monkeypatch):
    size = (tiny_model() / "model.safetensors").stat().st_size
    monkeypatch.setattr("mtp_runtime.footprint.memory_limit", lambda: int(0.8 * size))
    with pytest.raises(mtp.MtpError, match="--expert-cache 3"):
        mtp.load(tiny_model(), backend="cpu")
    assert mtp.load(tiny_model(), backend="cpu", expert_cache=3).has_head


@pytest.mark.parametrize("backend", MOSTLY_CPU)
def test_a_file_that_shrinks_gives_an_error_and_no_crash(tiny_model, tmp_path, backend):
    script = """if True:
        import os, sys, mtp
        model = mtp.load(sys.argv[1], backend=sys.argv[2], expert_cache=3)
        pieces = mtp.stream(model, [1, 2, 3], max_tokens=50)
        next(pieces)
        os.truncate(sys.argv[1] + "/model.safetensors", 100)
        for attempt in (lambda: list(pieces), lambda: mtp.generate(model, [4])):
            try:
                attempt()
            except mtp.MtpError as error:
                print(error)
    """
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    ended = subprocess.run([sys.executable, "-c", script, folder, backend], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.count("shrank while the model was loaded")) == (0, 2), ended.stderr


@pytest.mark.parametrize(("ahead", "failing"), [(False, [160]), (True, range(160, 10**6))])  # a guess may fail unseen
def test_a_failed_read_leaves_no_wrong_expert_in_a_slot(tiny_model, monkeypatch, ahead, failing):
    monkeypatch.setattr("mtp_runtime.streaming.experts.Readers", ReferenceReaders)
    model, real, calls = mtp.load(tiny_model(), backend="cpu", expert_cache=4, expert_lookahead=ahead), os.preadv, []
    wanted = mtp.generate(model, IDS, max_tokens=8).token_ids

    def flaky(descriptor, buffers, offset):
        calls.append(offset)
        if len(calls) in failing:
            buffers[0][:] = b"\1" * len(buffers[0])
            raise OSError(errno.EIO, "Input/output error")
        return real(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", flaky)
    with pytest.raises(mtp.MtpError, match="Input/output error"):
        mtp.generate(model, IDS, max_tokens=8)
    monkeypatch.undo()
    assert mtp.generate(model, IDS, max_tokens=8).token_ids == wanted


@pytest.mark.parametrize(("kind", "counts"), [("moe", [3, 3, 3, 3]), ("qwen3_moe_mixed", [0, 3])])
def test_the_stream_tells_which_experts_it_holds(tiny_model, kind, counts):
    model = mtp.load(tiny_model(kind), backend="cpu", expert_cache=3, expert_lookahead=False)
    stream = model.target.savings.stream
    assert stream.held().shape == (len(counts), 12) and not stream.held().any()
    model.logits([5])
    assert stream.held().sum(1).tolist() == counts
