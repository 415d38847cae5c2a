"""What commit cc7027d wrote, and a program written against it. Never change or regenerate those files."""

import ast
import json
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest
import typer

import mtp
import tiny
from mtp.cli import commands
from mtp_experiments import read_trials, run_sweep, summarize
from mtp_experiments.cli import sweep, tools
from mtp_runtime.files import read_json

HERE = Path(__file__).parent


def copy(name, tmp_path):
    return shutil.copytree(HERE / name, tmp_path / name)


def test_the_program_prints_what_it_did(capsys):
    runpy.run_path(str(HERE / "program.py"), run_name="__main__")
    printed, released = capsys.readouterr().out.split("\n"), (HERE / "program.txt").read_text().split("\n")
    for now, then in zip(printed, released, strict=True):
        if then.startswith("{'backend'"):  # `load`'s options and defaults, which later releases add to
            assert ast.literal_eval(now).items() >= ast.literal_eval(then).items()
        elif then.startswith("['accepted'"):  # a result's attributes, likewise
            assert set(ast.literal_eval(now)) >= set(ast.literal_eval(then))
        else:
            assert now == then


def test_every_flag_stays_with_its_default():
    apps = {"mtp": commands.app, "mtp-bench": tools.app}
    found = {f"{p} {name}": c for p, app in apps.items() for name, c in typer.main.get_command(app).commands.items()}
    found["mtp-bench"] = typer.main.get_command(sweep.app)
    for name, flags in read_json(HERE / "flags.json").items():
        ours = {flag: each.default for each in found[name].params for flag in (*each.opts, *each.secondary_opts)}
        assert {flag: ours.get(flag, "gone") for flag in flags} == flags, name


def test_a_finished_run_opens_reports_replays_and_compares(command, tmp_path):
    run = copy("finished", tmp_path)
    stored = pd.read_parquet(run / "trials.parquet")
    pd.testing.assert_frame_equal(read_trials(run)[stored.columns], stored)
    assert command("mtp-bench", "report", run).status == 0 and (run / "report.html").exists()
    arms = {(arm.family, arm.block_size): arm.rounds for arm in summarize(stored).itertuples() if arm.drafts}
    replayed = command("mtp-bench", "replay", run, "--block-size", "2,3", "--json").json["arms"]
    assert {(arm["family"], arm["block_size"]): arm["rounds"] for arm in replayed} == arms
    assert f"already has {len(stored)} of {len(stored)}" in command("mtp-bench", run / "config.yaml", "--out", run).err
    assert command("mtp-bench", run / "config.yaml", "--out", "again").status == 0
    compared = command("mtp-bench", "compare", run, "again", "--json").json
    assert [(arm["first"], arm["pairs"]) for arm in compared["arms"]] == [(a, 2) for a in summarize(stored).arm]


def test_an_unfinished_run_resumes(tmp_path):
    run = copy("unfinished", tmp_path)
    before = read_trials(run)
    after = run_sweep(run / "config.yaml", out=run)
    assert (len(before), len(after), set(after.status)) == (4, 8, {"ok"})
    assert after.decode_s[:4].tolist() == before.decode_s.tolist()
    assert summarize(after).trials.tolist() == [4, 4]


def test_a_head_drafts_and_its_training_resumes(command, tmp_path):
    model, head = HERE / "model", copy("head", tmp_path)
    assert mtp.generate(mtp.load(model, head=head, backend="cpu"), [1, 2, 3], max_tokens=8, ignore_eos=True).drafted
    flags = (
        "--minutes",
        1,
        "--data-share",
        0.009,
        "--max-tokens",
        12,
        "--batch",
        24,
        "--device",
        "cpu",
        "--threads",
        1,
    )
    report = command("mtp", "train-head", "--model", model, "--out", head, *flags, "--steps", 5, "--json").json
    assert (report["steps"], report["answers"]) == (5, read_json(HERE / "head/report.json")["answers"])
    assert not tiny.tensors_of(head)["fc.weight"].equal(tiny.tensors_of(HERE / "head")["fc.weight"])


def test_a_sibling_is_the_one_that_the_manifest_describes(command, tmp_path):
    assert command("mtp", "convert", HERE / "model", "sibling", "--dtype", "float16").status == 0
    assert read_json(tmp_path / "sibling/sibling-manifest.json") == read_json(HERE / "sibling-manifest.json")


def test_a_recording_is_a_prompt_set(tmp_path):
    first = json.loads((HERE / "recording/rounds.jsonl").read_text().splitlines()[0])
    settings = {"dtype": "float32", "backend": "cpu", "block_size": 1, "max_tokens": 8, "out": tmp_path / "run"}
    trials = run_sweep(prompts=HERE / "recording/prompts.jsonl", **settings)
    assert trials.category.tolist() == ["chat", "completion"]
    assert trials.token_ids[0].tolist() == first["token_ids"]


@pytest.mark.parametrize("axis", ["kv_type", "min_p", "batch_size", "file_cache"])
def test_trials_from_before_an_axis_get_its_default(tmp_path, axis):
    stored = pd.read_parquet(HERE / "finished/trials.parquet")
    stored.drop(columns=axis).to_parquet(tmp_path / "trials.parquet")
    pd.testing.assert_series_equal(read_trials(tmp_path)[axis], stored[axis])
    pd.testing.assert_frame_equal(summarize(stored.drop(columns=axis)), summarize(stored))


def test_format_1_gets_no_guess_at_what_it_did_not_record():
    trials = read_trials(HERE / "format_1")
    assert trials.max_tokens.isna().all() and set(trials.temperature) == {0}
