"""Exports, and figures that a reviewer would question."""

import shutil
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import mtp_experiments as bench
from environment import as_flags
from mtp import MtpError
from mtp_experiments.analysis.statistics import ratio_interval
from mtp_experiments.reports.findings import Findings
from mtp_experiments.reports.plots import plots_of
from mtp_experiments.reports.plots.sheet import PRINT_STYLE, Sheet

AWKWARD = '[50%] a_b & $x^2$ \\input{x} #1 ~<>| "é" 中 -- *'
TASKS = ("writing", "coding", "translation", "summarization", "qa", "math_reasoning", "rag")


def test_an_export_keeps_text_as_text_and_marks_what_is_lossy(command, quick, monkeypatch):
    monkeypatch.setattr(
        "mtp_experiments.reports.export.plots_of", lambda found: {"survival": plots_of(found)["survival"]}
    )
    bench.run_sweep(**quick | {"max_tokens": 4}, arms=[{"name": AWKWARD, "verifier": "top_k"}])
    assert command("mtp-bench", "export", quick["out"], "--out", "paper").status == 0
    paper = quick["out"].with_name("paper")
    table, pdf = (paper / "tables/summary.tex").read_text(), (paper / "figures/survival-1col.pdf").read_bytes()
    assert r"{[}50\%{]} a\_b \& \$x\textasciicircum{}2\$ \textbackslash{}input\{x\}" in table and ", lossy &" in table
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/MediaBox [ 0 0 234 " in pdf
    assert all(words in (paper / "model-card.md").read_text() for words in ("3 prompts", "greedy", "A lossy arm's"))


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:Glyph")
def test_every_plot_fits_a_column_and_the_export_compiles(command, quick, tmp_path):
    records = [{"prompt": f"Explain: {n} lists", "category": task, "answer": "a"} for task in TASKS for n in range(3)]
    arms = [{"name": AWKWARD, "verifier": "typical"}, {"name": "tree", "tree_nodes": 6}]
    settings = quick | {"sample": None, "dtype": ["bf16", "fp16"], "prompts": records, "arms": arms}
    found = Findings(bench.run_sweep(**settings, tokens=True, score="exact"))
    with matplotlib.rc_context(PRINT_STYLE):
        for name, plot in plots_of(found).items():
            (figure := plot.draw(Sheet(found, 3.25))).draw_without_rendering()
            box = figure.get_tightbbox()
            assert box.x0 >= 0 <= box.y0 and box.x1 <= 3.25 and box.y1 <= figure.get_figheight(), name
            assert min(text.get_fontsize() for text in figure.findobj(Text)) >= 7
    assert command("mtp-bench", "export", quick["out"], "--out", tmp_path).status == 0
    if not shutil.which("pdflatex"):
        pytest.skip("LaTeX is not installed")
    made = subprocess.run(["pdflatex", "-halt-on-error", "preview"], stdin=subprocess.DEVNULL, capture_output=True)
    assert made.returncode == 0 and b"Overfull \\hbox" not in made.stdout, made.stdout[-2000:]


def test_a_plot_draws_on_the_callers_axes(recorded):
    trials, figure = bench.read_trials(recorded), Figure()
    left, right = figure.subplots(1, 2)
    assert bench.plot_acceptance(trials, ax=right) is figure and (len(left.lines), len(right.lines)) == (0, 4)
    with pytest.raises(MtpError, match="2 panels"):
        bench.plot_progress(trials, ax=left)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name in bench.__all__ if name.startswith("plot_")])
def test_every_plot_takes_a_run_that_lacks_its_subject(recorded, name):
    trials = bench.read_trials(recorded)
    assert all(getattr(bench, name)(part).get_suptitle() for part in (trials, trials[:1], trials[:0]))


def test_an_interval_that_says_nothing_is_withheld():
    intervals = [ratio_interval(np.log(ratios))[1] for ratios in ([1.2, 1.3], [0.5, 1, 3], [1.1, 1.2, 1.3])]
    assert [interval is None for interval in intervals] == [True, True, False]


def test_spec_bench_has_six_groups_and_acceptance_has_intervals(recorded):
    trials = bench.read_trials(recorded).query("dtype == 'bfloat16'")
    tasks = dict(zip(trials.prompt_index.unique(), (*TASKS, "stem"), strict=True))
    groups = bench.summarize(trials.assign(category=trials.prompt_index.map(tasks)), "group").query("block_size == 4")
    assert groups.set_index("group").trials.to_dict() == {"multi-turn conversation": 3} | dict.fromkeys(
        ("translation", "summarization", "question answering", "math reasoning", "RAG"), 1
    )
    assert groups.acceptance_length_ci.notna().tolist() == (groups.trials == 3).tolist()


def test_the_cost_model_warns_of_a_busy_machine_and_a_stall_leaves_its_parts_whole(recorded):
    trials = bench.read_trials(recorded).query("dtype == 'bfloat16'")
    steady = 0.01 * trials.cost_block.dropna()
    calm = trials.assign(cost_s=steady, cost_verify_s=steady, cost_draft_s=0 * steady, cost_rollback_s=0 * steady)
    calm = calm.assign(cost_other_cores=0.0)
    stalls = steady.map(lambda seconds: 1.0 * (np.arange(len(seconds)) % 9 == 0))
    assert bench.cost_model(calm).warning.isna().all()
    assert bench.cost_model(calm.assign(cost_other_cores=trials.cores)).warning.str.contains("other work").all()
    costs = bench.cost_model(calm.assign(cost_s=steady + stalls, cost_draft_s=stalls))
    assert costs.warning.str.contains("stalls").all()
    assert (costs.draft_ms + costs.verify_ms).tolist() == pytest.approx(costs.round_ms.tolist())
    assert all(row.predicted_speedup_ci[0] < row.predicted_speedup for row in bench.cost_model(calm)[1:].itertuples())


def test_a_report_takes_several_runs(command, recorded, monkeypatch):
    monkeypatch.setattr("mtp_experiments.reports.page.plots_of", lambda found: {})
    assert "--out" in command("mtp-bench", "report", recorded, recorded).error
    assert command("mtp-bench", "report", recorded, shutil.copytree(recorded, "other"), "--out", ".").status == 0
    arms, alone = pd.read_csv("arms.csv"), bench.summarize(bench.read_trials(recorded))
    assert arms.arm[6:].tolist() == ("other, " + alone.arm).tolist()
    assert arms.speedup.tolist() == pytest.approx(alone.speedup.tolist() * 2)


def test_mlflow_is_asked_for_before_the_work(command, quick, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert (
        ".[mlflow]" in command("mtp-bench", *as_flags(quick), "--mlflow", "store").error and not quick["out"].exists()
    )


@pytest.mark.thorough
def test_mlflow_gets_the_run_and_each_arm(quick, tmp_path):
    mlflow, store = pytest.importorskip("mlflow"), f"sqlite:///{tmp_path}/store.db"
    client = mlflow.MlflowClient(store)
    experiment = client.create_experiment("mtp-bench", str(tmp_path / "artifacts"))
    arms = bench.summarize(bench.run_sweep(**quick, name="mine", mlflow=store))
    runs = {run.info.run_name: run for run in client.search_runs([experiment])}
    assert [runs[arm].data.metrics["speedup"] for arm in arms.arm] == arms.speedup.tolist()
    assert "trials.parquet" in {file.path for file in client.list_artifacts(runs["mine"].info.run_id)}
