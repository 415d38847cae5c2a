"""Nothing is lost, and nothing is counted twice."""

import inspect
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest

import mtp
import tiny
from environment import ROOT, as_flags, program
from mtp.model import DEMO
from mtp.speculation.drafters.lookup import LookupDrafter
from mtp_experiments import plot_acceptance, read_trials, run_sweep, summarize
from mtp_experiments.storage.columns import KEY, exclusions
from mtp_experiments.storage.results import claimed_folder


def wait_for_trials(folder, count, process):
    while sum(path.read_bytes().count(b"}\n") for path in folder.glob("*/journal.jsonl")) < count:
        assert process.poll() is None
        time.sleep(0.005)


def heed_signals():
    """Under nohup, or in the background, a process inherits an order to ignore them."""
    for ending in (signal.SIGINT, signal.SIGHUP):
        signal.signal(ending, signal.SIG_DFL)


def assert_whole(folder, count):
    trials = read_trials(folder)
    assert len(trials) == count and not trials.duplicated(KEY).any() and trials.excluded.isna().all()
    assert not list(folder.glob(".*")) and not (folder / "journal.jsonl").exists()
    return trials


@pytest.mark.thorough
def test_a_sweep_killed_at_random_moments_has_each_trial_once(command, tmp_path):
    chance, flags = random.Random(0), as_flags({"max_tokens": 24, "backend": "cpu", "threads": 1})
    for ending, trials in ((signal.SIGKILL, 3), (signal.SIGINT, 12), (signal.SIGKILL, 5), (signal.SIGHUP, 10)):
        line = [program("mtp-bench"), *flags]
        with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, preexec_fn=heed_signals) as process:
            wait_for_trials(tmp_path / "results", trials, process)
            time.sleep(chance.uniform(0, 0.05))
            process.send_signal(ending)
            said = process.communicate()[1]
        assert "Traceback" not in said and ("same command resumes" in said) == (ending != signal.SIGKILL)
    (folder,) = (tmp_path / "results").iterdir()
    before = read_trials(folder).query("status == 'ok'")
    assert 20 <= len(before) < 96 and command("mtp-bench", *flags).status == 0
    assert set(before.started) < set(assert_whole(folder, 96).started)


def test_a_full_disk_gives_one_line_and_the_same_command_resumes(command, short):
    flags = as_flags(short | {"repeats": 5, "dtype": "bf16"})
    full = subprocess.run(
        [program("mtp-bench"), *flags],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
    )
    assert full.returncode == 2 and "Traceback" not in full.stderr
    assert "make room, then run the same command" in full.stderr.splitlines()[-1]
    assert not (short["out"] / "journal.jsonl").read_bytes().endswith(b"\n") and len(read_trials(short["out"])) > 2
    assert command("mtp-bench", *flags).status == 0
    assert_whole(short["out"], 20)


def test_an_interrupted_trial_is_kept_with_its_reason_until_it_is_run_again(short, tmp_path, monkeypatch):
    def propose(self, context, count):
        if "sets" in self.model.checkpoint.tokenizer.decode(context.tokens):
            raise KeyboardInterrupt
        return ()

    monkeypatch.setattr(LookupDrafter, "propose", propose)
    (tmp_path / "p.jsonl").write_text('{"turns": ["Explain: lists", "Explain: sets", "Explain: maps"]}')
    settings = short | {"prompts": tmp_path / "p.jsonl", "dtype": "bf16", "drafter": "lookup"}
    with pytest.raises(KeyboardInterrupt):
        run_sweep(**settings)
    assert summarize(read_trials(short["out"])).excluded[1] == {"interrupted: the sweep was stopped": 1}
    monkeypatch.undo()
    first = set(read_trials(short["out"]).query("status == 'ok' and turn == 1").arm)
    assert summarize(run_sweep(**settings)).timed_apart.tolist() == [0, len(first)]
    assert (
        assert_whole(short["out"], 6).groupby("turn").prompt_ids.agg(lambda ids: len(set(map(tuple, ids)))) == 1
    ).all()


def test_a_changed_run_never_mixes_with_old_trials(command, short, tmp_path):
    settings = short | {"model": shutil.copytree(DEMO, tmp_path / "mine")}
    run_sweep(**settings)
    before = (short["out"] / "trials.parquet").read_bytes()
    assert "already has 4 of 4" in command("mtp-bench", *as_flags(settings)).err
    assert "another max_tokens" in command("mtp-bench", *as_flags(settings | {"max_tokens": 7})).error
    tiny.rewritten(DEMO, tmp_path / "other", lambda tensors: tensors | {"mtp.fc.weight": tensors["mtp.fc.weight"] * 2})
    shutil.rmtree(settings["model"])
    (tmp_path / "other").rename(settings["model"])
    assert "another checkpoint" in command("mtp-bench", *as_flags(settings)).error
    short["prompts"].write_text("Explain: lists\nExplain: sets\n")
    assert "another set of prompts" in command("mtp-bench", *as_flags(settings)).error
    assert (short["out"] / "trials.parquet").read_bytes() == before


def test_two_runs_never_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with claimed_folder(None, {}) as first:
        first.begin({}, {})
        with claimed_folder(None, {}) as second:
            assert first.path != second.path
        with pytest.raises(mtp.MtpError, match="another run"), claimed_folder(str(first.path), {}):
            pass


def test_a_pair_that_is_split_across_machines_or_lacks_its_baseline_is_left_out(recorded):
    trials = (
        read_trials(recorded)
        .query("dtype == 'bfloat16' and block_size < 4")
        .sort_values(["prompt_index", "block_size"])
    )
    trials = trials.iloc[:6].reset_index(drop=True)
    trials.loc[1, "host"], trials.loc[2, ["status", "reason"]] = "elsewhere", ["failed", "why"]
    assert exclusions(trials) == [
        None,
        "its plain baseline ran on another machine or release",
        "failed: why",
        "its plain baseline has no time to compare with",
        None,
        None,
    ]


def test_a_run_in_format_1_opens_whole_and_is_never_added_to(command, recorded, tmp_path):
    old = shutil.copytree(ROOT / "tests/released/format_1", tmp_path / "old")
    stored, trials = pd.read_parquet(old / "trials.parquet"), read_trials(old)
    pd.testing.assert_frame_equal(trials[stored.columns], stored)
    assert summarize(stored).speedup.tolist() == summarize(trials).speedup.tolist()
    assert summarize(trials).identical.tolist() == [1] * 4 and len(plot_acceptance(stored).axes[0].lines) == 2
    assert command("mtp-bench", "report", old).status == command("mtp-bench", "compare", old, old).status == 0
    assert "will not be overwritten" in command("mtp-bench", old / "config.yaml", "--out", old).error


def test_trials_from_a_later_release_are_refused(tmp_path):
    pd.DataFrame({"format_version": [99]}).to_parquet(tmp_path / "trials.parquet")
    with pytest.raises(mtp.MtpError, match="update mtp-bench"):
        read_trials(tmp_path)


def test_a_changed_drafter_never_mixes_with_old_trials(plugin, short, tmp_path):
    own = type("Own", (mtp.Drafter,), {"propose": lambda *_: ()})
    for drafter in (own, "nearest"):
        settings = short | {
            "dtype": "bf16",
            "max_tokens": 3,
            "drafter": drafter,
            "out": tmp_path / str(callable(drafter)),
        }
        run_sweep(**settings)
        with Path(inspect.getfile(__import__("my_drafters"))).open("a") as source:
            source.write("# changed\n")
        with pytest.raises(mtp.MtpError, match="another drafter, verifier or policy"):
            run_sweep(**settings)
