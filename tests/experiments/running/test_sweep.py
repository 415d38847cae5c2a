import json
import shutil
import weakref

import numpy as np
import pytest

import mtp
from environment import MOSTLY_CPU, as_flags
from mtp.model import DEMO
from mtp_experiments import read_trials, run_sweep, summarize
from mtp_experiments.running.trial import repeated_fourgrams


@pytest.mark.slow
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
    assert sorted(path.name for path in folder.iterdir()) == [
        "acceptance.png",
        "config.yaml",
        "run.json",
        "run.lock",
        "speedup.png",
        "trials.parquet",
    ]
    assert (folder / "acceptance.png").read_bytes().startswith(b"\x89PNG")
    assert summarize(read_trials(folder)).speedup.tolist() == [arm["speedup"] for arm in arms]


@pytest.mark.parametrize("backend", MOSTLY_CPU)
def test_the_table_and_the_saved_config_reproduce_a_run(command, short, tiny_model, backend):
    if backend == "mlx":  # whose CPU device is slow
        (short["prompts"].parent / "c.yaml").write_text(f"model: {tiny_model()}\nderive_sibling: true")
    outcome = command(
        "mtp-bench",
        *["c.yaml"] * (backend == "mlx"),
        "--block-size",
        "2,4",
        "--block-size",
        3,
        *as_flags(short | {"backend": backend, "sample": 1}),
    )
    rows = [line.split() for line in outcome.out.splitlines() if line.startswith(("bfloat16", "float16"))]
    assert [row[1:3] for row in rows[:8]] == [["1", "0"], ["2", "1"], ["3", "2"], ["4", "3"]] * 2
    assert "trials: 100%" in outcome.err and ("teaching model" in outcome.out) == (backend == "cpu")
    first, again = read_trials(short["out"]), run_sweep(short["out"] / "config.yaml", out="again")
    assert first.token_ids.map(list).equals(again.token_ids.map(list))
    assert first.verify_s.isna().all() == (backend == "mlx")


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

    def watch(*arguments, **options):
        alive.add(model := mtp.load(*arguments, **options))
        counts.append(len(alive))
        return model

    monkeypatch.setattr("mtp_experiments.running.trial.load", watch)
    monkeypatch.setattr("mtp_experiments.running.hardware.memory_limit", lambda: memory)
    assert summarize(run_sweep(**short)).identical.tolist() == [1] * 4
    assert (len(counts), max(counts)) == (2, most_loaded)


def test_repeated_fourgrams():
    assert [repeated_fourgrams(tokens) for tokens in ([1, 2], [1, 2, 3, 4, 5], [1, 2] * 4)] == [(0, 0), (0, 2), (3, 5)]


@pytest.mark.parametrize("backend", MOSTLY_CPU)
def test_a_trial_records_its_circumstances(short, backend):
    trials = run_sweep(**short | {"backend": backend, "max_tokens": 2}, sample=1)
    for name in (
        "stop_reason",
        "prefill_s",
        "peak_rss_mb",
        "versions",
        "machine",
        "bandwidth_gb_s",
        "load",
        "other_cores",
    ):
        assert trials[name].notna().all(), name
    assert trials.peak_mlx_mb.notna().all() == (backend == "mlx")
    assert trials.groupby("dtype").checkpoint_digest.nunique().tolist() == [1, 1]
    assert trials.checkpoint_digest.nunique() == 2


def test_peak_memory_is_each_trials_own(short):
    class Greedy(mtp.Drafter):
        def propose(self, context, count):
            np.ones(2**25).sort()
            return ()

    trials = run_sweep(**short | {"max_tokens": 3}, dtype="bf16", drafter=Greedy, repeats=2)
    peaks = trials.groupby("block_size").peak_rss_mb
    assert peaks.max()[1] < peaks.min()[3] - 200


def test_arms_are_interleaved_in_a_seeded_order(short, tmp_path):
    def order(seed, out):
        trials = run_sweep(
            **short | {"out": tmp_path / out, "max_tokens": 2}, dtype="bf16", block_size=[2, 3], repeats=3, seed=seed
        )
        assert trials[["repeat", "prompt_index"]].to_numpy().tolist() == [
            [r, p] for r in range(3) for p in (0, 0, 0, 1, 1, 1)
        ]
        return trials.arm.tolist()

    assert order(1, "a") == order(1, "b") != order(2, "c")


@pytest.mark.slow
def test_any_setting_is_an_axis_and_pairs_with_its_own_baseline(short):
    axes = {
        "temperature": [0, 0.9],
        "prefill_chunk": [5, 64],
        "context_length": [18, 80],
        "drafter": ["head", "lookup"],
    }
    trials = run_sweep(**short, dtype="bfloat16", **axes, repeats=2)
    summary = summarize(trials)
    assert len(summary) == 8 * 3 == summary.arm.nunique() and (summary.identical == 1).all()
    assert (trials.prompt_ids.map(len) == trials.context_length).all()
    sampled = trials[trials.temperature > 0]
    assert (sampled.groupby(["prompt_index", "repeat"]).seed.nunique() == 1).all() and sampled.seed.nunique() == 4
    tokenizer = mtp.load().checkpoint.tokenizer
    cut, padded = (
        tokenizer.decode(ids)
        for _, ids in trials[trials.prompt_index == 1].groupby("context_length").prompt_ids.first().items()
    )
    opening, ending = tokenizer.decode(tokenizer.chat([{"role": "user", "content": "#"}])).split("#")
    assert all(text.startswith(opening) and text.endswith(f".{ending}") for text in (cut, padded))
    assert "Explain: lists" in padded and "Continue" not in cut


def test_later_turns_follow_the_baselines_answers(short, tmp_path):
    (tmp_path / "p.jsonl").write_text(json.dumps({"turns": ["Explain: lists", "Explain: sets"]}))
    settings = short | {"prompts": tmp_path / "p.jsonl", "dtype": "bf16", "temperature": 2, "verifier": "rejection"}
    trials = run_sweep(**settings, repeats=2)
    answer = trials.query("turn == 0 and block_size == 1 and repeat == 0").text.item()
    chat = [("user", "Explain: lists"), ("assistant", answer), ("user", "Explain: sets")]
    expected = mtp.load().checkpoint.tokenizer.chat([{"role": role, "content": text} for role, text in chat])
    assert trials.query("turn == 1 and repeat == 0").prompt_ids.map(list).tolist() == [expected] * 2
    assert summarize(trials).speedup_ci_over.tolist() == ["repeats"] * 2
    assert set(run_sweep(**settings | {"out": tmp_path / "first"}, max_turns=1).turn) == {0}


@pytest.mark.thorough
def test_long_outputs_get_a_speed_for_each_thousand_tokens(command, short):
    flags = as_flags(short | {"max_tokens": 1100, "sample": 1, "dtype": "bf16", "block_size": 6})
    assert "each 1,000 tokens" in command("mtp-bench", *flags, "--ignore-eos").out
    trials = read_trials(short["out"])
    assert summarize(trials).tok_s_by_1000.map(len).tolist() == [2, 2]
    seconds = trials[trials.block_size == 1].round_s.item()
    assert summarize(trials).tok_s_by_1000[0] == pytest.approx([1000 / seconds[:1000].sum(), 99 / seconds[1000:].sum()])


@pytest.mark.parametrize("backend", MOSTLY_CPU)
def test_an_installed_packages_roles_run_from_yaml(command, plugin, short, tmp_path, backend):
    (tmp_path / "c.yaml").write_text(
        "drafter: [nearest, head]\npolicy: alternate\nverifier: first-only\ndtype: float32"
    )
    outcome = command("mtp-bench", "c.yaml", *as_flags(short | {"backend": backend}), "--json")
    _, theirs, head = outcome.json["arms"]
    assert theirs["arm"] == "float32, nearest, block 3, alternate" and "chatter" in outcome.err
    assert theirs["drafted"] and theirs["identical"] == head["identical"] == 1
    assert head["survival"][0] > 0 == head["survival"][1]


def test_one_failing_arm_does_not_end_the_sweep(command, plugin, short):
    flags = as_flags(short | {"drafter": "broken,head", "dtype": "bf16"})
    outcome = command("mtp-bench", *flags)
    assert outcome.status == 1 and "Traceback" not in outcome.err
    assert "Left out, 2 trials: failed: ZeroDivisionError" in outcome.out
    assert summarize(read_trials(short["out"])).trials.tolist() == [2, 0, 2]
    assert command("mtp-bench", "report", short["out"]).status == 0


@pytest.mark.slow
def test_fresh_processes_contain_a_crash(command, plugin, short):
    outcome = command("mtp-bench", *as_flags(short | {"drafter": "crash,nearest", "dtype": "bf16"}), "--fresh-process")
    assert outcome.status == 1 and "killed by signal 9" in outcome.out
    assert summarize(read_trials(short["out"])).identical.dropna().tolist() == [1, 1]


def test_trials_with_nothing_to_time_are_kept_and_left_out(command, short):
    arms = command("mtp-bench", *as_flags(short | {"max_tokens": 1}), "--control", "--json").json["arms"]
    assert [(arm["trials"], arm["speedup"], sum(arm["excluded"].values())) for arm in arms] == [(0, None, 2)] * 6
    assert command("mtp-bench", "report", short["out"]).status == 0
