"""Sweeps on records from Python and on benchmarks' fields; and what a failed trial keeps."""

import json

import pandas as pd
import pytest

import mtp
from environment import ROOT
from mtp import MtpError, MtpWarning
from mtp_experiments import diverge, read_trials, run_sweep

QUICK = {"max_tokens": 3, "backend": "cpu", "dtype": "bfloat16", "threads": 1, "block_size": 1}
USER = {"role": "user", "content": "Explain: lists"}


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("mtp_experiments.api.save_plots", lambda *_: None)


def test_records_reach_the_trials_as_they_are(tmp_path):
    records = [
        {"question_id": 81, "turns": ["Explain: lists", "And sets?"], "reference": ["A", "B"], "level": "easy"},
        {"messages": [USER, USER | {"content": "And sets?"}]},
        {"messages": [USER, {"role": "assistant", "content": "C"}]},
        {"id": "ids", "prompt_ids": [0, 7, 300]},
    ]
    trials = run_sweep(prompts=records, out=tmp_path, **QUICK).fillna({"record_id": "", "reference": ""})
    assert trials.record_id.tolist() == ["81", "81", "", "", "", "ids"]
    assert trials.reference.tolist() == ["A", "B", "", "", "C", ""]
    assert json.loads(trials.fields[0])["level"] == "easy"
    ids = [each.tolist() for each in trials.prompt_ids]
    assert ids[2:] == [ids[0], ids[1], ids[0], [0, 7, 300]]


def test_a_run_on_a_frame_resumes_and_repeats_from_its_folder(tmp_path):
    frame = pd.DataFrame({"Problem": ["Explain: lists", "Explain: sets"]})
    first = run_sweep(prompts=frame, prompt_field="problem", out=tmp_path / "run", **QUICK)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    first[:1].to_parquet(moved / "trials.parquet")
    resumed = run_sweep(moved / "config.yaml", out=moved)
    assert (resumed.started[0], len(resumed), resumed.prompts.nunique()) == (first.started[0], 2, 1)
    again = run_sweep(prompts=frame, prompt_field="problem", out=moved, **QUICK)
    assert again.started.tolist() == resumed.started.tolist()
    repeated = run_sweep(moved / "config.yaml", out=tmp_path / "other")
    assert repeated.text.tolist() == first.text.tolist() and (tmp_path / "other" / first.prompts[0]).exists()
    with pytest.raises(MtpError, match="holds a run with another prompts"):
        run_sweep(prompts=frame[::-1], prompt_field="problem", out=moved, **QUICK)


def test_diverge_takes_a_field_and_records(command, tmp_path):
    (tmp_path / "p.csv").write_text("id,ask\nx,Explain: lists\n")
    flags = ("--prompts", "p.csv", "--prompt-field", "ask", "--max-tokens", 3, "--dtype", "bf16", "--backend", "cpu")
    assert [row["record_id"] for row in command("mtp-bench", "diverge", *flags, "--json").json["prompts"]] == ["x"]
    found = diverge(prompts=[{"id": "y", "prompt": "Explain: lists"}], **QUICK | {"block_size": 2})
    assert found.prompts.record_id.tolist() == ["y"]


def test_context_length_cuts_a_prompt_that_is_beyond_the_context(tmp_path):
    records = [{"prompt": "Hi"}, {"prompt": "one two " * 5000}]
    trials = run_sweep(prompts=records, context_length=40, out=tmp_path, **QUICK)
    assert trials.prompt_ids.map(len).tolist() == [40, 40]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"prompts": ["Why is the sky blue?"]}, "write each as"),
        ({"prompts": pd.DataFrame({"prompt": []})}, "holds no prompts"),
        ({"prompts": [{"prompt": "a"}, {"turns": ["a", "1" * 5000]}]}, "record 2: the prompt has"),
        ({"prompts": [{"prompt_ids": [10**6]}]}, "record 1: token id 1000000 is out of range"),
        ({"prompts": [{"prompt_ids": [1]}], "context_length": 40}, "used as they are"),
        ({"prompts": [{}] * 101, "repeats": 10_000}, "over 100 prompts with 10,000 trials each"),
        ({"prompt_field": "ask"}, "there is none"),
    ],
)
def test_bad_records_are_refused_before_the_work(tmp_path, settings, words):
    with pytest.raises(MtpError, match=words):
        run_sweep(**settings, out=tmp_path / "run", **QUICK)
    assert not (tmp_path / "run").exists()


def test_a_failed_trial_says_where_its_plug_in_raised(tmp_path):
    class Faulty(mtp.Drafter):
        def propose(self, context, count):
            return json.loads("{")

    line = Faulty.propose.__code__.co_firstlineno + 1
    with pytest.warns(
        MtpWarning, match=rf"JSONDecodeError.*raised at .*test_prompt_sources.py, line {line}, in propose"
    ):
        run_sweep(prompts=[{"prompt": "Hi"}], drafter=Faulty, out=tmp_path, **QUICK | {"block_size": 2})
    trials = read_trials(tmp_path).set_index("status")
    assert 'return json.loads("{")' in trials.traceback["failed"] and pd.isna(trials.traceback["ok"])


def test_released_trials_have_the_new_columns():
    assert (
        read_trials(ROOT / "tests/released/finished")[["record_id", "reference", "fields", "traceback"]]
        .isna()
        .all(axis=None)
    )
