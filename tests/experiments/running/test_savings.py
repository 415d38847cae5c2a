"""The axes for KV type, streamed experts and batch size, and the quality figure."""

import numpy as np
import pandas as pd
import pytest
import torch

import mtp
from environment import ROOT, as_flags
from mtp_experiments import read_trials, run_sweep, summarize

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("fresh_process", [False, True])
def test_quality_is_the_kl_from_the_first_arm_on_its_tokens(short, fresh_process):
    settings = short | {"max_tokens": 20, "block_size": 1, "quality": True, "fresh_process": fresh_process}
    trials = run_sweep(**settings, dtype="bfloat16", kv_type="auto, Q4_0")
    models, found, agreed = [mtp.load(backend="cpu", kv_type=name) for name in ("auto", "q4_0")], [], []
    for trial in trials[trials.kv_type == "auto"].itertuples():
        ids, count = [*trial.prompt_ids, *trial.token_ids[:-1]], len(trial.token_ids)
        wanted, ours = (
            torch.distributions.Categorical(logits=torch.tensor(m.logits(ids)[-count:]).double()) for m in models
        )
        found += torch.distributions.kl_divergence(wanted, ours).tolist()
        agreed += (wanted.mode == ours.mode).tolist()
    reference, arm = summarize(trials).to_dict("records")
    assert (arm["kv_type"], arm["kv_type_used"], arm["quality_reference"]) == ("q4_0", "q4_0/q4_0", reference["family"])
    assert arm["kl"] == pytest.approx(np.mean(found)) and arm["kl"] > 0 and pd.isna(reference["kl"])
    assert arm["top1_agreement"] == pytest.approx(np.mean(agreed))


def test_streaming_is_an_axis_with_its_cost_in_the_model(command, short):
    flags = as_flags(short | {"max_tokens": 24, "dtype": "bf16", "expert_cache": "none,4"})
    found = command("mtp-bench", *flags, "--profile", "--json").json
    whole, _, plain, drafting = found["arms"]
    assert whole["expert_hit_rate"] is None and 0 < plain["expert_hit_rate"] < 1 and drafting["identical"] == 1
    assert "disk" in {row["phase"] for row in plain["profile"]} - {row["phase"] for row in whole["profile"]}
    assert {bool(row["disk_ms"]) == ("cache 4" in row["family"]) for row in found["cost_model"]} == {True}
    assert "MB read/token" in command("mtp-bench", *flags).out


def test_a_batched_arm_reports_the_total_and_the_same_text(short):
    trials = run_sweep(**short, dtype="bfloat16", batch_size=[1, 2])
    assert trials.groupby("prompt_index").text.nunique().max() == 1
    plain = trials[trials.block_size == 1]
    assert set(zip(plain.batch_size, plain.companion_tokens, strict=True)) == {(1, 0), (2, 5)}
    assert list(plain.decode_tok_s * plain.decode_s) == pytest.approx(list(5 * plain.batch_size))
    assert summarize(plain).decode_tok_s[1] == pytest.approx(20 / plain[plain.batch_size == 2].decode_s.sum())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--batch-size", 3], "needs that many prompts"),
        (["--expert-cache", "1,8"], "at least"),
        (["--expert-cache", "2 GB,plenty"], "'plenty'"),
        (["--kv-type", "q5"], "unknown KV type"),
        (["--quality", "--dtype", "bf16"], "nothing to compare"),
    ],
)
def test_bad_settings_are_refused_before_any_trial(command, short, flags, words):
    assert words in command("mtp-bench", *as_flags(short), *flags).error
    assert not short["out"].exists()


def test_trials_of_format_2_open_whole():
    folder = ROOT / "tests/released/format_2"
    stored, trials = pd.read_parquet(folder / "trials.parquet"), read_trials(folder)
    pd.testing.assert_frame_equal(trials[stored.columns], stored)
    arms = summarize(trials)
    assert set(stored.format_version) == {2} and arms.predicted_speedup.notna().any()
    assert set(zip(arms.kv_type_used, arms.batch_size, strict=True)) == {("bfloat16/bfloat16", 1)}
