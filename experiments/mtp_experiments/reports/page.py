"""A run as one HTML page, a Markdown file and CSV tables."""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from mtp_runtime.files import replacing

from ..analysis.prediction import by_family, prediction_rows, verdict
from ..analysis.summary import arm_rows, counted, plain
from . import plots, tables
from .markup import Html, colored_text, csv_bytes, escaped, markdown_table, markdown_text

Row = dict[str, Any]
UNUSED_COLUMNS = ("round_drafts", "prompt_ids")
_TEMPLATE = Path(__file__).with_name("page.html")
_SAMPLES, _SAMPLE_TOKENS, _MOST_ROWS = 6, 300, 500
_FACTS = {
    "Model": "model",
    "Checkpoint digest": "checkpoint_digest",
    "Back end": "backend",
    "Kernels": "simd",
    "Threads": "threads",
    "Machine": "machine",
    "System": "system",
    "mtp-bench": "mtp_bench_version",
    "Versions": "versions",
}
_RANGES = {
    "Read bandwidth, GB/s": "bandwidth_gb_s",
    "Load average": "load",
    "Cores busy with other work": "other_cores",
}


@dataclass
class Section:
    title: str
    rows: tables.Table = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    figures: dict[str, Figure] = field(default_factory=dict)  # by their description
    samples: list[tuple[str, str, Html]] = field(default_factory=list)  # a caption, the prompt, the answer
    left: int = 1  # columns of text

    def __post_init__(self) -> None:
        if len(self.rows) > _MOST_ROWS + 1:
            self.notes.append(f"These are the first {_MOST_ROWS} of {len(self.rows) - 1} rows; the CSV files have all.")
            del self.rows[_MOST_ROWS + 1 :]


def _circumstances(trials: pd.DataFrame) -> tables.Table:
    rows: tables.Table = [("What", "Value")]
    for title, name in _FACTS.items():
        values = [str(int(value) if name == "threads" else value) for value in trials[name].dropna().unique()]
        rows += [(title, ", ".join(values[:8]) + ", …" * (len(values) > 8))] if values else []
    for title, name in _RANGES.items():
        if len(values := trials[name].dropna().astype(float)):
            low, middle, high = pd.Series(values).quantile([0, 0.5, 1])
            rows.append((title, f"{middle:.2f}" + f" (median; from {low:.2f} to {high:.2f})" * bool(high > low)))
    stops = ", ".join(f"{reason}: {count}" for reason, count in trials.stop_reason.value_counts().items())
    return [*rows, ("Trials by stop reason", stops)]


def _samples(trials: pd.DataFrame, arms: list[Row]) -> list[tuple[str, str, Html]]:
    """The first prompt of each category, on the arm that gained most."""
    best = max((arm for arm in arms if arm["drafts"]), key=lambda arm: arm["speedup"] or 0, default=None)
    own = counted(trials).dropna(subset="pieces")[lambda frame: frame.arm == (best and best["arm"])]
    return [
        (
            f"{trial.arm}; {trial.category}",
            trial.prompt[:400] + " …" * (len(trial.prompt) > 400),
            colored_text(trial, _SAMPLE_TOKENS),
        )
        for _, trial in own.sort_values(["prompt_index", "turn"]).drop_duplicates("category")[:_SAMPLES].iterrows()
    ]


def _sections(trials: pd.DataFrame, arms: list[Row], categories: list[Row], predictions: list[Row]) -> list[Section]:
    warnings = [f"Warning: {arm['arm']}: {arm['warning']}." for arm in arms if arm["warning"]]
    sections = [Section("Summary", tables.table_rows(arms), tables.footnotes(arms) + warnings)]
    if any(arm["drafts"] for arm in arms):
        speed = {"Speed-up by block size": plots.draw_speedup(trials, arms, predictions)}
        speed |= {"A round's phases": plots.draw_phases(trials, predictions)} if predictions else {}
        verdicts = [verdict(family) for family in by_family(predictions)]
        method = (
            "Costs come from separate calibration rounds. A cost of 1 is a plain step; experts are distinct, per layer."
        )
        curves = {
            f"The {kind} curve": plots.draw_acceptance(trials, arms, kind) for kind in ("survival", "conditional")
        }
        peers = (
            "llama.cpp and vLLM count drafts where we count rows, and divide by the rounds that had a draft; their "
            "rate by position is our survival. SGLang divides all of an answer's tokens by the verifications."
        )
        sections += [
            Section(
                "Speed-up and its cost",
                tables.prediction_table(predictions),
                verdicts + [method] * bool(verdicts),
                speed,
            ),
            Section("Acceptance by position", figures=curves),
            Section("In other engines' terms", tables.peer_rows(arms), [peers]),
        ]
        if trials.category.nunique() > 1:
            figure = {"Acceptance and speed-up by category": plots.draw_categories(trials, categories)}
            sections.append(Section("By category", tables.category_rows(categories), figures=figure, left=2))
    if plots.sibling_arms(arms):
        note = "Siblings' texts can differ. `mtp-bench diverge` compares them on the same tokens."
        sections.append(Section("Siblings", [], [note], {"Siblings side by side": plots.draw_siblings(trials, arms)}))
    if any(arm["tok_s_by_1000"] for arm in arms):
        sections.append(Section("Long outputs", tables.window_rows(arms)))
    if any(arm["expert_slots"] for arm in arms):
        sections.append(Section("Streamed experts", tables.streaming_rows(arms), ["These figures are of decoding."]))
    if any(arm["quality_tokens"] for arm in arms):
        note = "KL is the mean, in nats, over the tokens of the reference's answers."
        sections.append(Section("Quality", tables.quality_rows(arms), [note], left=3))
    if samples := _samples(trials, arms):
        key = "Accepted drafts are green, rejected ones are struck out in red, and the target's own tokens are plain."
        sections.append(Section("Drafts in the text", notes=[key], samples=samples))
    return [
        *sections,
        Section("Prefill and memory", tables.resource_rows(arms)),
        Section("The run", _circumstances(trials), left=2),
    ]


def _html(title: str, sections: list[Section]) -> str:
    def finalize(value: Any) -> Html:
        return value if isinstance(value, Html) else Html(escaped(value))

    environment = jinja2.Environment(autoescape=True, finalize=finalize, trim_blocks=True, lstrip_blocks=True)
    environment.filters["png"] = lambda figure: Html(base64.b64encode(plots.save_png(figure)).decode())
    return environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(title=title, sections=sections)


def _markdown(title: str, sections: list[Section]) -> str:
    parts = [f"# {markdown_text(title)}\n"]
    for section in (section for section in sections if len(section.rows) > 1):
        parts += [f"## {section.title}\n", markdown_table(section.rows)]
        parts += [f"{markdown_text(note)}\n" for note in section.notes]
    return "\n".join(parts)


def _flat(row: Row) -> Row:
    """A number a cell: intervals as two columns, and curves as one for each position."""
    cells: Row = {}
    for key, value in row.items():
        if isinstance(value, dict):
            cells[key] = sum(value.values())
        elif key == "speedup_ci":
            cells |= dict(zip(("speedup_low", "speedup_high"), value or (None, None), strict=True))
        elif not isinstance(value, list):
            cells[key] = value
        elif not key.endswith("_ci"):
            cells |= {f"{key}_{place}": item for place, item in enumerate(value, 1)}
    return cells


def _csv(rows: list[Row]) -> bytes:
    rows = [_flat(row) for row in rows]
    header = list(dict.fromkeys(key for row in rows for key in row))
    return csv_bytes(header, (map(row.get, header) for row in rows))


def _trials_csv(trials: pd.DataFrame) -> bytes:
    first = ["arm", "prompt_index", "turn", "repeat", "category", "status", "excluded", "block_size", "decode_tok_s"]
    rest = [
        "model",
        "dtype",
        "synthetic",
        "seed",
        "rounds",
        "drafted",
        "accepted",
        "stop_reason",
        "prefill_s",
        "decode_s",
    ]
    names = [*first, *rest, "peak_rss_mb", "peak_mlx_mb", "load", "other_cores", "host", "prompt", "text"]
    names += ["record_id", "reference", "fields"]
    return csv_bytes(names, zip(*(map(plain, trials[name].tolist()) for name in names), strict=True))


def write_report(trials: pd.DataFrame, folder: Path) -> list[Path]:
    arms, categories = arm_rows(trials), arm_rows(trials, ["category"])
    predictions = prediction_rows(trials, arms)
    sections = _sections(trials, arms, categories, predictions)
    models = " and ".join(name.rstrip("/").rpartition("/")[2] for name in trials.original.unique()[:3])
    title = f"mtp-bench: {models}" + " (synthetic)" * bool(trials.synthetic.any())
    peers = tables.peer_rows(arms)
    files = {
        "report.html": _html(title, sections).encode(),
        "report.md": _markdown(title, sections).encode(),
        "arms.csv": _csv(arms),
        "categories.csv": _csv(categories),
        "trials.csv": _trials_csv(trials),
        **({"costs.csv": _csv(predictions)} if predictions else {}),
        **({"peers.csv": csv_bytes(peers[0], peers[1:])} if peers[1:] else {}),
    }
    for name, content in files.items():
        with replacing(folder / name) as path:
            path.write_bytes(content)
    return [folder / name for name in files]
