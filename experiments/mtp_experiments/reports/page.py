"""A run as one HTML page, a Markdown file and CSV tables."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from mtp_runtime.files import replacing

from ..analysis.prediction import by_family, verdict
from ..analysis.summary import counted, plain
from . import notes, tables
from .findings import Findings
from .markup import Html, colored_text, csv_bytes, escaped, markdown_table, markdown_text
from .method import method
from .plots import plots_of
from .plots.sheet import Sheet, saved
from .routing import routing_tables

Row = dict[str, Any]
UNUSED_COLUMNS = ("prompt_ids",)
_TEMPLATE = Path(__file__).with_name("page.html")
_SAMPLES, _SAMPLE_TOKENS, _MOST_ROWS = 6, 300, 500
_FACTS = {
    "Model": "model",
    "Hub commit": "model_commit",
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


_COSTS = "Costs come from separate calibration rounds. A cost of 1 is a plain step; experts are distinct, per layer."
_PEERS = (
    "llama.cpp and vLLM count drafts where we count rows, and divide by the rounds that had a draft; their "
    "rate by position is our survival. SGLang divides all of an answer's tokens by the verifications."
)
_SIBLINGS = "Siblings' texts can differ. `mtp-bench diverge` compares them on the same tokens."
_LOAD = "Total tok/s includes the prompts' time. A percentile is withheld if there are too few requests to have it."
_KL = (
    "KL is in nats a token. A plain arm's is on the reference's answers. A drafting arm's is along its own: when "
    "greedy, its tokens' surprisal beyond the best tokens', and when sampling, an estimate from below."
)
_COLOURS = "Accepted drafts are green, rejected ones are struck out in red, and the target's own tokens are plain."
_RUNS = "Ratios are to the first run. The runs were not interleaved, so drift is in the ratio of tok/s."


def _sections(found: Findings, compared: list[Row]) -> list[Section]:
    trials, arms, plots = found.trials, found.arms, plots_of(found)

    def drawn(*names: str) -> dict[str, Figure]:
        return {plots[name].caption: plots[name].draw(Sheet(found)) for name in names if name in plots}

    warnings = [f"Warning: {arm['arm']}: {arm['warning']}." for arm in arms if arm["warning"]]
    verdicts = [*map(verdict, by_family(found.predictions)), *[_COSTS] * bool(found.predictions)]
    apart = ["Some pairs were not interleaved."] * any(row["timed_apart"] for row in found.rivals)
    categories = tables.category_rows(found.categories if "categories" in plots else [])
    of_routing = {"blocks": "routing", "layers": "expert-load", "caches": "expert-caches"}
    routing = [
        Section(table.title, table.rows, [table.note], drawn(of_routing.get(name, "")))
        for name, table in routing_tables(found.routing).items()
    ]
    sections = [
        Section("Summary", tables.table_rows(arms), notes.footnotes(arms) + warnings),
        Section("Run against run", tables.comparison_table(compared), [_RUNS], left=2),
        Section("Engine against engine", tables.rival_table(found.rivals), apart, left=2),
        Section(
            "Speed-up and its cost", tables.prediction_table(found.predictions), verdicts, drawn("speedup", "phases")
        ),
        Section("Acceptance by position", tables.survival_rows(arms), figures=drawn("survival", "conditional")),
        Section("In other engines' terms", tables.peer_rows(arms), [_PEERS]),
        Section("Spec-Bench's groups", tables.group_rows(found.groups, arms), ["Each group's figure is a speed-up."]),
        Section("By category", categories, figures=drawn("categories"), left=2),
        Section("Siblings", [], [_SIBLINGS], drawn("siblings")),
        Section("Latency and load", tables.load_rows(arms), [_LOAD], drawn("load")),
        Section("Long outputs", tables.window_rows(arms), figures=drawn("progress")),
        Section("Streamed experts", tables.streaming_rows(arms), ["These figures are of decoding."]),
        *routing,
        Section("Task scores", tables.score_rows(arms)),
        Section(
            "Quality",
            tables.quality_rows(arms),
            [_KL] * any(a["quality_tokens"] for a in arms),
            drawn("quality"),
            left=3,
        ),
        Section("Token by token", figures=drawn("entropy", "calibration", "rejected")),
        Section("Drafts in the text", notes=[_COLOURS], samples=_samples(trials, arms)),
        Section("Left out", tables.exclusion_rows(arms), left=2),
        Section("Prefill and memory", tables.resource_rows(arms)),
        Section("The run", _circumstances(trials), [method(found)], left=2),
    ]
    return [section for section in sections if len(section.rows) > 1 or section.figures or section.samples]


def _html(title: str, sections: list[Section]) -> str:
    def finalize(value: Any) -> Html:
        return value if isinstance(value, Html) else Html(escaped(value))

    environment = jinja2.Environment(autoescape=True, finalize=finalize, trim_blocks=True, lstrip_blocks=True)
    environment.filters["png"] = lambda figure: Html(base64.b64encode(saved(figure)).decode())
    return environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(title=title, sections=sections)


def _markdown(title: str, sections: list[Section]) -> str:
    parts = [f"# {markdown_text(title)}\n"]
    for section in (section for section in sections if len(section.rows) > 1):
        parts += [f"## {section.title}\n", markdown_table(section.rows)]
        parts += [f"{markdown_text(note)}\n" for note in section.notes]
    return "\n".join(parts)


def _csv(rows: list[Row]) -> bytes:
    rows = [tables.flat_row(row) for row in rows]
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
    names += ["record_id", "reference", "fields", "lossy", "score", "server", "completion_tokens"]
    return csv_bytes(names, zip(*(map(plain, trials[name].tolist()) for name in names), strict=True))


def write_files(folder: Path, files: dict[str, bytes]) -> list[Path]:
    for name, content in files.items():
        with replacing(folder / name) as path:
            path.write_bytes(content)
    return [folder / name for name in files]


def write_report(found: Findings, folder: Path, name: str | None = None, compared: Sequence[Row] = ()) -> list[Path]:
    """`compared` pairs the arms of several runs, if the trials join some."""
    title, sections = f"{name or 'mtp-bench'}: {found.subject}", _sections(found, list(compared))
    peers, others = tables.peer_rows(found.arms), {"costs": found.predictions, "groups": found.groups}
    others |= {f"routing-{name}": rows for name, rows in found.routing.tables.items()}
    files = {
        "report.html": _html(title, sections).encode(),
        "report.md": _markdown(title, sections).encode(),
        "arms.csv": _csv(found.arms),
        "categories.csv": _csv(found.categories),
        "trials.csv": _trials_csv(found.trials),
        **{f"{stem}.csv": _csv(rows) for stem, rows in (others | {"engines": found.rivals}).items() if rows},
        **({"peers.csv": csv_bytes(peers[0], peers[1:])} if peers[1:] else {}),
    }
    return write_files(folder, files)
