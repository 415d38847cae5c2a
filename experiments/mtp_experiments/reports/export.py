"""A run as the parts of a paper and of a model card."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib

from . import notes, tables
from .findings import Findings
from .markup import latex_table, latex_text, markdown_table, markdown_text
from .method import method
from .page import write_files
from .plots import plots_of
from .plots.sheet import COLUMN_WIDTHS, PRINT_STYLE, Sheet, saved
from .routing import routing_tables

_ROWS_A_FLOAT = 30


class _Table(NamedTuple):
    rows: tables.Table
    caption: str
    left: int = 1  # columns of text


def _tables(found: Findings) -> dict[str, _Table]:
    arms, caveats = found.arms, " ".join(notes.caveats(found.arms))
    categories = found.groups or (found.categories if found.trials.category.nunique() > 1 else [])
    summary = f"Speculative decoding with {found.subject}, on {found.prompts} prompts. Brackets hold 95% intervals."
    busy = next((f" Warning: {row['warning']}." for row in found.predictions if row["warning"]), "")
    every = {
        "summary": _Table(tables.paper_rows(arms), summary),
        "survival": _Table(tables.survival_rows(arms), "Acceptance at each position of the block."),
        "groups": _Table(tables.group_rows(found.groups, arms), "Speed-up in each of Spec-Bench's groups."),
        "categories": _Table([row[:4] + row[5:7] for row in tables.category_rows(categories)], "By task.", 2),
        "engines": _Table(tables.rival_table(found.rivals), "Each server's speed over another engine's, paired.", 2),
        "load": _Table(tables.load_rows(arms), "Latency and throughput, timed on the client."),
        "quality": _Table(tables.quality_rows(arms), "KL in nats a token.", 2),
        "scores": _Table(tables.score_rows(arms), "Task scores, and their paired change from plain decoding's."),
        "costs": _Table(tables.paper_cost_rows(found.predictions), f"The cost model. A plain step costs 1.{busy}"),
    }
    for name, routing in routing_tables(found.routing).items():
        every[f"routing-{name}"] = _Table(routing.rows, f"{routing.title}. {routing.note}")
    kept = {name: table for name, table in every.items() if len(table.rows) > 1}
    return {name: table._replace(caption=f"{table.caption} {caveats}".strip()) for name, table in kept.items()}


def _latex(name: str, table: _Table) -> Iterator[str]:
    """A float cannot break across pages, so a long table is several."""
    header, *body = table.rows
    for part, start in enumerate(range(0, len(body), _ROWS_A_FLOAT), 1):
        caption, label = (table.caption, name) if part == 1 else (f"Continued: {table.caption}", f"{name}-{part}")
        yield latex_table([header, *body[start : start + _ROWS_A_FLOAT]], caption, label, table.left)


def _preview(table_names: list[str], captions: dict[str, str]) -> str:
    lines = [r"\documentclass[twocolumn]{article}", r"\usepackage[textwidth=6.75in,textheight=9in]{geometry}"]
    lines += [r"\setlength{\columnsep}{0.25in}", r"\usepackage{booktabs,graphicx}", r"\begin{document}\sloppy"]
    lines += [r"\input{method}", *(rf"\input{{tables/{name}}}" for name in table_names), r"\clearpage"]
    for name, caption in captions.items():
        image = rf"\includegraphics[width=\columnwidth,height=8in,keepaspectratio]{{figures/{name}-1col}}"
        lines.append(rf"\begin{{figure}}[htbp]{image}\caption{{{latex_text(caption)}.}}\end{{figure}}")
    return "\n".join([*lines, r"\end{document}", ""])


def _model_card(found: Findings, listed: dict[str, _Table], paragraph: str) -> str:
    parts = ["## Speculative decoding\n"]
    for name in (name for name in ("summary", "groups", "scores", "quality") if name in listed):
        parts += [f"{markdown_text(listed[name].caption)}\n", markdown_table(listed[name].rows)]
    doubts = [note for note in notes.footnotes(found.arms) if note.startswith(("Left out", "The text loops"))]
    return "\n".join([*parts, *(f"{markdown_text(text)}\n" for text in (paragraph, *doubts))])


def write_export(found: Findings, folder: Path) -> list[Path]:
    listed, paragraph, plots = _tables(found), method(found), plots_of(found)
    texts = {
        "preview.tex": _preview(list(listed), {name: plot.caption for name, plot in plots.items()}),
        "method.tex": f"{latex_text(paragraph)}\n",
        "method.md": f"{markdown_text(paragraph)}\n",
        "model-card.md": _model_card(found, listed, paragraph),
    }
    for name, table in listed.items():
        texts[f"tables/{name}.tex"] = "\n".join(_latex(name, table))
        texts[f"tables/{name}.md"] = f"{markdown_text(table.caption)}\n\n{markdown_table(table.rows)}"
    files = {name: text.encode() for name, text in texts.items()}
    with matplotlib.rc_context(PRINT_STYLE):
        for name, plot in plots.items():
            for columns, width in COLUMN_WIDTHS.items():
                figure = plot.draw(Sheet(found, width))
                files[f"figures/{name}-{columns}.pdf"] = saved(figure, "pdf")
                figure.set_layout_engine("none")  # it is laid out by now
                files[f"figures/{name}-{columns}.svg"] = saved(figure, "svg")
    return write_files(folder, files)
