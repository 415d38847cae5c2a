import csv
import json
from html.parser import HTMLParser

import nbformat
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from nbclient import NotebookClient

import mtp_experiments
from environment import ROOT, as_flags, first_only
from mtp import MtpError
from mtp_experiments import colored_text, compare, read_trials, run_sweep, summarize

pytestmark = pytest.mark.slow

HOSTILE = "=cmd|' /C calc'!A0 <script>alert(1)</script> <img src=//x> [a](http://x) $x^$ \x1b[2J {{7*7}}"


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append((self.tags[-1][1].get("class") if self.tags else None, data))

    @property
    def links(self):
        return [value for _, named in self.tags for key, value in named.items() if key in ("src", "href")]


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_report_is_one_page_and_its_tables_hold_the_runs_figures(command, recorded, tmp_path):
    assert command("mtp-bench", "report", recorded, "--out", tmp_path).status == 0
    page, trials = Page((tmp_path / "report.html").read_text()), read_trials(recorded)
    assert (
        all(link.startswith(("data:", "#")) for link in page.links) and sum(tag == "img" for tag, _ in page.tags) == 6
    )
    assert [float(row["speedup"]) for row in rows_of(tmp_path / "arms.csv")] == summarize(trials).speedup.tolist()
    assert len(rows_of(tmp_path / "trials.csv")) == 48 and len(rows_of(tmp_path / "categories.csv")) == 24
    assert "teaching model" in (tmp_path / "report.md").read_text()

    own, row = trials[trials.arm == "bfloat16, block 4"], rows_of(tmp_path / "peers.csv")[1]
    drafting = sum(map(bool, own.round_drafted.explode()))
    assert float(row["mean length (llama.cpp, vLLM)"]) == pytest.approx(1 + own.accepted.sum() / drafting, abs=0.005)
    assert float(row["accept length (SGLang)"]) == pytest.approx(
        own.token_ids.map(len).sum() / own.rounds.sum(), abs=0.005
    )


def test_users_text_stays_text(command, short, tmp_path):
    records = [{"prompt": HOSTILE, "category": HOSTILE}, {"prompt": "Explain: lists"}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    (model := tmp_path / "@<b>m\x1b[2J$_$").symlink_to(ROOT / "mtp/demo")
    flags = as_flags(short | {"prompts": "p.jsonl", "model": model})
    shown = [command("mtp-bench", *flags, "--model", "demo", *more) for more in (["--dry-run"], [])]
    shown += [command("mtp-bench", "report", short["out"]), command("mtp-bench", "compare", short["out"], short["out"])]
    assert all(outcome.status == 0 and "\x1b" not in outcome.out + outcome.err for outcome in shown)

    markdown = MarkdownIt().enable("table").render((short["out"] / "report.md").read_text())
    for page in (Page((short["out"] / "report.html").read_text()), Page(markdown)):
        assert all(link.startswith(("data:", "#")) for link in page.links) and "script" not in dict(page.tags)
        assert any(text == HOSTILE.replace("\x1b", r"\x1b") for _, text in page.text)
    for path in short["out"].glob("*.csv"):
        cells = [cell for row in rows_of(path) for cell in row.values()]
        assert not any(cell.startswith(("=", "@")) or "\x1b" in cell for cell in cells)


def test_coloured_text_is_the_answer_plus_the_rejected_drafts(recorded):
    trials = read_trials(recorded).dropna(subset="pieces")
    kinds = set()
    for _, trial in trials.iterrows():
        spans = Page(colored_text(trial)).text
        assert "".join(text for kind, text in spans if kind != "rejected").startswith(trial.text)
        kinds |= {kind for kind, _ in spans}
    assert kinds == {"own", "accepted", "rejected"}


def test_compare_pairs_by_prompt_and_finds_a_planted_change(recorded):
    first = read_trials(recorded)
    second = first[first.prompt_index != first.prompt_index.min()].sample(frac=1, random_state=0)
    second = second.assign(
        prompt_index=second.prompt_index + 7, decode_tok_s=second.decode_tok_s * second.block_size * 2
    )
    rows = compare(first, second)
    assert rows["first"].equals(rows["second"]) and (rows.pairs == 7).all() and (rows.identical == 1).all()
    assert rows.tok_s_ratio.tolist() == pytest.approx([2, 4, 8] * 2)
    assert rows.speedup_ratio.tolist() == pytest.approx([1, 2, 4] * 2)


def test_compare_matches_arms_across_a_changed_setting(command, recorded, short, tmp_path):
    run_sweep(**short, dtype="bf16", block_size=[2, 3])
    run_sweep(**short | {"out": tmp_path / "other"}, dtype="fp16", block_size=[3, 4])
    found = command("mtp-bench", "compare", short["out"], "other", "--json").json
    assert [(row["first"], row["second"]) for row in found["arms"]] == [
        (f"bfloat16, block {b}", f"float16, block {b}") for b in (1, 3)
    ]
    assert found["differences"]["dtype"] == [["bfloat16"], ["float16"]]
    assert "share no prompt" in command("mtp-bench", "compare", "other", recorded).error


@pytest.mark.parametrize(
    "name", [f"plot_{name}" for name in ("acceptance", "categories", "phases", "siblings", "speedup")]
)
def test_every_plot_takes_any_part_of_a_run(recorded, name):
    trials, plot = read_trials(recorded), getattr(mtp_experiments, name)
    assert plot(trials).axes[0].has_data()
    for part in (trials[trials.block_size == 1], trials[trials.block_size == 2], trials[:1], trials[:0]):
        assert plot(part).get_suptitle()


@pytest.mark.parametrize(
    "name", first_only("acceptance_curves", "bf16_against_fp16", "your_own_drafter", "tree_drafter", "granite")
)
def test_the_notebook_runs_and_draws(tmp_path, name):
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2


def test_joined_runs_keep_their_own_baselines(recorded):
    first = read_trials(recorded)
    joined = pd.concat([first, first.assign(decode_tok_s=first.decode_tok_s * 2)])
    assert summarize(joined).speedup.tolist() == pytest.approx(summarize(first).speedup.tolist())
    with pytest.raises(MtpError, match="different settings"):
        summarize(pd.concat([first, first.assign(backend="mlx")]))
