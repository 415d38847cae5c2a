"""Which back end and device a model gets."""

import json

import pytest

import mtp
from environment import needs_mlx
from mtp_experiments import run_sweep
from mtp_kernels.backends import BACKENDS
from mtp_runtime.footprint import expansion_notice, weight_bytes
from mtp_runtime.read.opening import open_checkpoint

pytestmark = needs_mlx


@pytest.fixture
def on_a_mac(monkeypatch):
    """Makes mlx the default, and returns a function that sets what its GPU keeps resident."""
    for module in ("mtp.model", "mtp_experiments.planning.arms"):
        monkeypatch.setattr(f"{module}.choose_backend", lambda name, device=None: name or "mlx")
    return lambda room: monkeypatch.setattr("mtp_kernels.backends.mlx.ops.MlxOps.working_set", room)


def test_a_gguf_file_that_would_not_fit_on_mlx_runs_on_cpu_with_a_notice(tiny_model, on_a_mac, short):
    path = tiny_model("moe", 4, "gguf")
    checkpoint = open_checkpoint(path)
    sizes = {name: weight_bytes(checkpoint, name, "float32") for name in BACKENDS}
    assert expansion_notice(checkpoint, "mlx", "float16") is None and sizes["cpu"] < sizes["mlx"]
    on_a_mac(sizes["mlx"] - 1)
    with pytest.warns(mtp.MtpWarning, match="using the cpu back end, on which the weights take"):
        assert mtp.load(path, dtype="float32").backend == "cpu"
    with pytest.warns(mtp.MtpWarning, match="using the cpu back end"):
        trials = run_sweep(**short | {"backend": None}, model=path, dtype="float32", threads=1, block_size=1)
    assert set(trials.backend) == {"cpu"} and set(trials.threads) == {1}
    with pytest.warns(mtp.MtpWarning, match="expect paging"):
        assert mtp.load(path, dtype="float32", backend="mlx").backend == "mlx"


def test_when_it_fits_or_cpu_would_save_nothing_the_default_stays(tiny_model, on_a_mac):
    assert mtp.load(tiny_model("moe", 4, "gguf")).backend == "mlx"
    on_a_mac(1000)
    with pytest.warns(mtp.MtpWarning, match="expect paging"):
        assert mtp.load(tiny_model("moe", 4, "mlx", "bfloat16")).backend == "mlx"


def test_a_refusal_names_the_back_end_on_which_the_file_fits(tiny_model, monkeypatch):
    path = tiny_model("moe", 4, "gguf")
    monkeypatch.setattr(
        "mtp_runtime.footprint.memory_limit", lambda: weight_bytes(open_checkpoint(path), "mlx", "float32")
    )
    with pytest.raises(mtp.MtpError, match="it fits with --backend cpu"):
        mtp.load(path, backend="mlx", dtype="float32")


def test_the_device_flag(command, tiny_model):
    flags = ("--model", tiny_model(), "--prompt-ids", "1,2", "--max-tokens", 2, "--dtype", "float32", "--json")
    assert command("mtp", "generate", *flags, "--backend", "mlx", "--device", "CPU").json["simd"] == "mlx-cpu"
    assert "use cpu or gpu" in command("mtp", "generate", *flags, "--device", "cuda").error
    assert "use --backend mlx" in command("mtp", "generate", *flags, "--backend", "cpu", "--device", "gpu").error
    assert "use --backend mlx" in command("mtp-bench", "--dry-run", "--backend", "cpu", "--device", "gpu").error
    arms = command("mtp-bench", "--dry-run", "--backend", "cpu,mlx", "--device", "cpu,gpu", "--json").json["arms"]
    assert {(arm["backend"], arm["device"]) for arm in arms} == {("cpu", None), ("mlx", "cpu"), ("mlx", "gpu")}


@pytest.mark.thorough
def test_the_report_holds_the_checks_the_hardware_and_both_races(command, tmp_path):
    outcome = command("mtp", "selfcheck", "--backend", "mlx", "--report", "report.json")
    report = json.loads(text := (tmp_path / "report.json").read_text())
    assert outcome.status == 0 and report["passed"] and report["hardware"]["versions"]["mlx"]
    for style, temperature in (("greedy", None), ("sampled", 0.7)):
        race = report["races"][style]
        assert race["sampling"].get("temperature") == temperature and race["synthetic"]
        assert race["engines"]["mlx-lm"]["plain_ratio"] > 0 and f"{style}, on a synthetic stand-in" in outcome.out
    assert str(tmp_path.parent) not in text


def test_a_report_replaces_no_file(command, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "already exists" in command("mtp", "selfcheck", "--report", "notes.txt").error
