import shutil
import weakref

import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient
from scipy import stats

import mtp
from environment import BACKENDS, ROOT
from mtp.model import DEMO, instantiate
from mtp_experiments import read_trials, run_sweep, summarize
from mtp_experiments.config import load_config
from mtp_experiments.results import claimed_folder, repeated_fourgrams
from mtp_experiments.sweep import Sweep


@pytest.fixture
def short(tmp_path):
    (tmp_path / "prompts.txt").write_text("Explain: lists\nContinue the story: It was late.\n")
    return {"prompts": tmp_path / "prompts.txt", "max_tokens": 6, "backend": "cpu", "out": tmp_path / "run"}


def as_flags(settings):
    return [part for key, value in settings.items() for part in (f"--{key.replace('_', '-')}", value)]


def test_the_default_run(command, tmp_path):
    arms = command("mtp-bench", "--block-size", 3, "--backend", "cpu", "--json").json["arms"]
    assert [(arm["dtype"], arm["block_size"]) for arm in arms] == [
        (d, b) for d in ("bfloat16", "float16") for b in (1, 3)
    ]
    for arm in arms:
        assert arm["identical"] == 1 and arm["repeated_4grams"] < 0.3 and arm["trials"] == 24
    for arm in arms[1::2]:
        assert arm["survival"][0] >= 0.5 and arm["speedup_ci"][0] < arm["speedup"] < arm["speedup_ci"][1]
    (folder,) = (tmp_path / "results").iterdir()
    assert sorted(path.name for path in folder.iterdir()) == ["acceptance.png", "config.yaml", "trials.parquet"]
    assert (folder / "acceptance.png").read_bytes().startswith(b"\x89PNG")
    assert summarize(read_trials(folder)).speedup.tolist() == [arm["speedup"] for arm in arms]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_table_and_the_saved_config_reproduce_a_run(command, short, backend):
    outcome = command("mtp-bench", "--block-size", "2,4", "--block-size", 3, *as_flags(short | {"backend": backend}))
    rows = [line.split() for line in outcome.out.splitlines() if line.startswith(("bfloat16", "float16"))]
    assert [row[1:3] for row in rows] == [["1", "0"], ["2", "1"], ["3", "2"], ["4", "3"]] * 2
    assert "trials: 100%" in outcome.err and "teaching model" in outcome.out
    first, again = read_trials(short["out"]), run_sweep(short["out"] / "config.yaml", out="again")
    assert first.token_ids.map(list).equals(again.token_ids.map(list))
    assert first.verify_s.isna().all() == (backend == "mlx")


def test_results_are_never_overwritten(command, short):
    run_sweep(**short)
    before = (short["out"] / "trials.parquet").read_bytes()
    assert "will not be overwritten" in command("mtp-bench", *as_flags(short)).error
    assert (short["out"] / "trials.parquet").read_bytes() == before


def test_two_runs_never_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with claimed_folder(None) as first, claimed_folder(None) as second:
        assert first != second
        with pytest.raises(mtp.MtpError, match="another run"), claimed_folder(str(first)):
            pass


def test_an_interrupted_sweep_keeps_its_finished_trials(short):
    def interrupt(done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Sweep(load_config(None, short), progress=interrupt).run()
    assert summarize(read_trials(short["out"])).trials.sum() == 3
    assert not list(short["out"].glob(".*"))


def test_a_sibling_is_derived_only_on_request(short, tmp_path):
    model = shutil.copytree(DEMO, tmp_path / "mine")
    assert set(run_sweep(**short, model=model).dtype) == {"bfloat16"}
    assert set(run_sweep(**short | {"out": tmp_path / "both"}, model=model, derive_sibling=True).dtype) == {
        "bfloat16",
        "float16",
    }


def test_a_named_pair_is_checked(command, short, tiny_model, tmp_path):
    assert command("mtp", "convert", "demo", "fp16", "--dtype", "float16").status == 0
    (tmp_path / "pair.yaml").write_text("siblings: {bfloat16: demo, float16: fp16}")
    assert len(command("mtp-bench", "pair.yaml", *as_flags(short), "--json").json["arms"]) == 4
    with pytest.raises(mtp.MtpError, match="is not the FP16 cast"):
        run_sweep(**short | {"out": "bad"}, siblings={"bfloat16": "demo", "float16": str(tiny_model(dtype="float16"))})
    assert not (tmp_path / "bad").exists()


@pytest.mark.parametrize(("memory", "most_loaded"), [(10**10, 2), (4 * 10**7, 1)])
def test_siblings_that_do_not_fit_together_take_turns(short, monkeypatch, memory, most_loaded):
    alive, counts = weakref.WeakSet(), []

    def watch(*arguments):
        alive.add(model := instantiate(*arguments))
        counts.append(len(alive))
        return model

    monkeypatch.setattr("mtp_experiments.sweep.instantiate", watch)
    monkeypatch.setattr("mtp_experiments.subjects.memory_limit", lambda: memory)
    assert summarize(run_sweep(**short)).identical.tolist() == [1] * 4
    assert max(counts) == most_loaded


@pytest.mark.parametrize(("prompts", "over"), [(5, "prompts"), (1, "repeats")])
def test_the_interval_is_scipys_t_interval_on_paired_log_ratios(prompts, over):
    rng = np.random.default_rng(0)
    plain, ratios = rng.uniform(5, 50, (prompts, 3)), rng.lognormal(0.3, 0.2, (prompts, 3))
    constant = {
        "model": "m",
        "dtype": "bfloat16",
        "round_drafts": [],
        "round_accepted": [],
        "all_4grams": 0,
        "synthetic": False,
        "repeated_4grams": 0,
    }
    trials = pd.DataFrame(
        constant
        | {
            "prompt_index": p,
            "repeat": r,
            "block_size": block,
            "decode_tok_s": s,
            "decode_s": 1 / s,
            "token_ids": [1, block * r],
        }
        for block, speeds in ((1, plain), (3, plain * ratios))
        for (p, r), s in np.ndenumerate(speeds)
    )
    arm = summarize(trials.sample(frac=1, random_state=0)).iloc[1]
    logs = np.log(ratios).mean(1) if over == "prompts" else np.log(ratios[0])
    assert arm.speedup_ci == pytest.approx(np.exp(stats.ttest_1samp(logs, 0).confidence_interval()))
    assert (arm.speedup, arm.speedup_ci_over, arm.identical) == (pytest.approx(np.exp(logs.mean())), over, 1 / 3)


def test_repeated_fourgrams():
    assert [repeated_fourgrams(tokens) for tokens in ([1, 2], [1, 2, 3, 4, 5], [1, 2] * 4)] == [(0, 0), (0, 2), (3, 5)]


def test_trials_from_a_later_release_are_refused(tmp_path):
    pd.DataFrame({"format_version": [2]}).to_parquet(tmp_path / "trials.parquet")
    with pytest.raises(mtp.MtpError, match="update mtp-bench"):
        read_trials(tmp_path)


def test_the_notebook_runs_and_draws(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks/acceptance_curves.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
