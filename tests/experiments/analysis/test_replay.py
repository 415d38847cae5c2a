"""Replay against live runs, and the cost model against costs that are known."""

import json
import shutil

import numpy as np
import pytest

import mtp
from environment import first_only, needs_mlx
from mtp.model import DEMO
from mtp_experiments import cost_model, read_trials, replay, run_sweep, summarize
from mtp_experiments.analysis.prediction import by_family, prediction_rows, verdict

pytestmark = pytest.mark.slow

COUNTS = ["rounds", "drafted", "accepted", "survival", "conditional"]


@pytest.fixture(scope="module")
def stopping_model(tmp_path_factory):
    """The demo, but it ends at a full stop or an "and", so that answers end inside blocks."""
    folder = shutil.copytree(DEMO, tmp_path_factory.mktemp("model") / "m")
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": mtp.load().checkpoint.tokenizer.encode(". and")})
    )
    return folder


@pytest.mark.parametrize(
    "settings",
    first_only({}, {"temperature": 0.8, "top_k": 20, "repetition_penalty": 1.1}, {"drafter": "head+lookup"}),
    ids=str,
)
def test_replayed_counts_equal_live_counts(stopping_model, tmp_path, settings):
    sizes, cutoffs = list(range(2, 9)), [0, 0.6]
    common = {"sample": 5, "max_tokens": 18, "backend": "cpu", "threads": 1, "record": 7, "out": tmp_path}
    trials = run_sweep(model=stopping_model, block_size=sizes, min_confidence=cutoffs, **common, **settings)
    assert "stop" in set(trials.stop_reason) and ("length" in set(trials.stop_reason) or "temperature" in settings)
    live, replayed = summarize(trials).query("drafts > 0"), replay(trials, sizes, cutoffs)
    assert replayed.exact.all() and replayed.drafted.nunique() > 7
    keys = ["block_size", "min_confidence", *COUNTS]
    assert replayed[keys].to_dict("records") == live[keys].to_dict("records")


def test_the_command_needs_no_model(command, short, tmp_path):
    run_sweep(**short | {"max_tokens": 24}, model=shutil.copytree(DEMO, tmp_path / "m"), block_size=2, record=3)
    shutil.rmtree(tmp_path / "m")
    found = command("mtp-bench", "replay", short["out"], "--block-size", "4,auto", "--json").json
    assert [(arm["block_size"], arm["exact"]) for arm in found["arms"]] == [(4, True), ("auto", False)]
    assert [row["acceptance_from"] for row in found["cost_model"]] == [None, "replay", "replay", "replay"]
    assert "breaks even" in command("mtp-bench", "replay", short["out"]).out
    assert "from 1 to 4" in command("mtp-bench", "replay", short["out"], "--block-size", 5).error


def test_a_run_without_a_recording_says_how_to_make_one(command, short):
    run_sweep(**short)
    assert "--record" in command("mtp-bench", "replay", short["out"]).error
    assert "not a run's trials" in command("mtp-bench", "replay", ".").error


@needs_mlx
def test_on_mlx_replay_is_an_estimate_and_phases_come_from_the_calibration(short):
    trials = run_sweep(**short | {"backend": "mlx", "max_tokens": 10}, dtype="float32", record=2)
    assert not replay(trials).exact.any() and trials.verify_s.isna().all()
    costs = cost_model(trials)
    assert (costs.verify_ms > 0).all() and (costs.draft_ms[1:] > 0).all() and costs.distinct_experts.isna().all()


@pytest.mark.parametrize(("per_row", "best"), [(0.01, 6), (1.0, 1)])
def test_the_cost_model_finds_planted_costs(recorded, per_row, best):
    trials = read_trials(recorded).query("dtype == 'bfloat16'")
    drafts = trials.cost_block.dropna() - 1
    planted = {"cost_draft_s": 0.02 * drafts, "cost_verify_s": 1 + per_row * drafts, "cost_rollback_s": 0 * drafts}
    trials = trials.assign(**planted, cost_s=sum(planted.values()))
    costs, replayed = cost_model(trials), replay(trials)
    assert costs.cost.tolist() == pytest.approx(1 + (per_row + 0.02) * np.arange(6))
    assert costs.break_even[1:].tolist() == pytest.approx([per_row + 0.02] * 5)
    expected = (replayed.rounds + replayed.accepted) / (replayed.rounds + (per_row + 0.02) * replayed.drafted)
    assert costs.predicted_speedup[1:].tolist() == pytest.approx(expected.tolist())
    assert costs.block_size[costs.best].item() == best and costs.distinct_experts.is_monotonic_increasing
    assert ("no block gains" in verdict(*by_family(prediction_rows(trials)))) == (best == 1)
