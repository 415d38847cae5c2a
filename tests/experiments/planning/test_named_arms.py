import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml

from environment import as_flags
from mtp import MtpWarning
from mtp.model import DEMO
from mtp_experiments import read_trials, run_sweep, summarize


def listed(command, text):
    Path("c.yaml").write_text(text)
    return command("mtp-bench", "c.yaml", "--dry-run", "--json")


def test_named_arms_are_crossed_with_the_axes_and_share_baselines(command):
    arms = listed(
        command,
        "max_tokens: [8, 16]\narms:\n- {name: Own Head}\n- {name: copy, drafter: lookup, block_size: [2, 5]}\n"
        "- {name: small cache, kv_type: q8_0, max_tokens: 4, verifier: {name: top_k, k: [2, 3]}}",
    ).json["arms"]
    assert [arm["arm"].replace("block default", "block 3") for arm in arms] == [
        *(
            f"{name}max tokens {tokens}, block {block}"
            for tokens in (8, 16)
            for name, block in (("", 1), ("Own Head, ", 3), ("copy, ", 2), ("copy, ", 5))
        ),
        "small cache, block 1",
        *(f"small cache, verifier top_k:k={k}, lossy, block 3" for k in (2, 3)),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("arms: [{name: a}, {name: b, head: smollm2-135m}]", "in the arm b, "),
        ("arms: [{name: a}, {name: b}]", "same settings"),
        ("arms: [{name: a}, {name: a, top_k: 2}]", "one name"),
        ("arms: [{drafter: lookup}]", "invalid arms.name"),
        ("arms: [{name: a, repeats: 2}]", "unknown setting 'repeats'"),
        ("verifier: {name: top_k, n: 2}", "no parameter 'n'"),
        ("verifier: {name: top_k, k: [[2]]}", "line 1: a verifier's parameter"),
        ("verifier: {k: 2}", "needs its name"),
        ("verifier: top_k\nrecord: 3", "cannot be replayed"),
        ("tree_nodes: 4\ntemperature: 1\nverifier: block", "only chains"),
        ("draft_bits: 4", "for a draft model"),
        ("expert_cache: 1", "at least"),
    ],
)
def test_a_dry_run_catches_what_needs_no_weights(command, text, words):
    assert words in listed(command, text).error


def test_filtered_trials_find_their_baselines_or_say_that_they_cannot(recorded):
    trials, keys = read_trials(recorded), ["arm", "speedup", "speedup_ci", "identical"]
    whole = summarize(trials).query("block_size == 4").reset_index(drop=True)
    pd.testing.assert_frame_equal(summarize(trials[trials.block_size == 4])[keys], whole[keys])
    with pytest.warns(MtpWarning, match="16 trials.* have no baseline"):
        assert summarize(pd.read_parquet(recorded / "trials.parquet").query("block_size == 4")).speedup.isna().all()


def test_a_moved_run_repeats_from_its_own_prompts_and_commit(command, quick, tmp_path, monkeypatch):
    commit, asked = "c" * 40, []
    snapshot = shutil.copytree(DEMO, tmp_path / "hub/snapshots" / commit)
    monkeypatch.setattr("mtp_runtime.read.hub.fetch", lambda source, *_: asked.append(source.revision) or snapshot)
    (tmp_path / "p.csv").write_text("id;prompt\n1;Explain: lists\n")
    arms = [{"name": "a", "model": "org/model"}]
    first = run_sweep(**quick, arms=arms, prompts=tmp_path / "p.csv", name="First try", tags=["x", "y"])
    (tmp_path / "p.csv").unlink()
    moved, asked[:] = quick["out"].rename(tmp_path / "moved"), []
    assert "already has 2 of 2" in command("mtp-bench", moved / "config.yaml", "--out", moved).err
    assert command("mtp-bench", moved / "config.yaml", *as_flags({"out": "again", "tags": "z"})).status == 0
    assert set(asked) == {commit} == set(first.model_commit) and read_trials("again").text.equals(first.text)
    assert (
        yaml.safe_load(Path("again/config.yaml").read_text())["pinned"]
        == yaml.safe_load((moved / "config.yaml").read_text())["pinned"]
    )
    assert len(command("mtp-bench", "runs", ".", "--json").json["runs"]) == 2
    (run,) = command("mtp-bench", "runs", ".", "--tags", "Y", "--json").json["runs"]
    assert (run["name"], run["tags"], run["state"], run["trials"]) == ("First try", ["x", "y"], "finished", 2)
