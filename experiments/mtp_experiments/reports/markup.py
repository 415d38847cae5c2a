"""Text into HTML, Markdown, LaTeX and CSV in such a way that it stays text."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from mtp import MtpError
from mtp.terminal import printable

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")  # spreadsheets take full-width signs too
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~$]|(?<=:)/(?=/)|(?<=www)\.")
_LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {sign: f"{{{sign}}}" for sign in "[]*`"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}"}
_SET_BY_ANY_LATEX = re.compile(r"[ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]")
_LETTERS_A_LINE = 118  # across two columns, in a table's type
_STYLES = {
    "accepted": "background:#c9ecd4",
    "own": "",
    "rejected": "background:#fbd9d3;color:#8f2a1c;text-decoration:line-through",
}


class Html(str):
    """Markup that is safe to include, and that a notebook renders."""

    def __html__(self) -> str:
        return self

    _repr_html_ = __html__


def escaped(text: Any) -> str:
    return html.escape(printable(str(text)))


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(" ".join(text.split())))


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = (" | ".join(map(markdown_text, row)) for row in rows)
    return "".join(f"| {line} |\n" for line in (header, " | ".join(["---"] * len(rows[0])), *body))


def latex_text(text: str) -> str:
    """A character that pdfLaTeX may lack becomes its code."""
    signs = printable(" ".join(text.split()))
    known = (_LATEX.get(s, s) if _SET_BY_ANY_LATEX.match(s) else f"{{[}}U+{ord(s):04X}{{]}}" for s in signs)
    return re.sub(r"-(?=-)", "-{}", "".join(known))


def _latex_figure(cell: str) -> str:
    return "--" if cell == "-" else re.sub(r"(?<![\w}])-(?=\d)", "$-$", latex_text(cell))


def latex_table(rows: Sequence[Sequence[str]], caption: str, label: str, left: int = 1) -> str:
    """A float that needs booktabs alone. Its first `left` columns are text, which wraps if the page is too narrow."""
    titles = [textwrap.wrap(title, 12, break_long_words=False) for title in rows[0]]
    widths = [max(map(len, (*title, *cells))) + 2 for title, _, *cells in zip(titles, *rows, strict=True)]
    room = max(0.16, (1 - sum(widths[left:]) / _LETTERS_A_LINE) / left - 0.02)
    columns = [f"p{{{room:.2f}\\linewidth}}" if width > room * _LETTERS_A_LINE else "l" for width in widths[:left]]
    sides = ["l"] * left + ["r"] * (len(widths) - left)
    stacked = (r" \\ ".join(map(latex_text, title)) for title in titles)
    header = [rf"\shortstack[{side}]{{{title}}}" for side, title in zip(sides, stacked, strict=True)]
    body = [[*map(latex_text, row[:left]), *map(_latex_figure, row[left:])] for row in rows[1:]]
    top, *lines = (" & ".join(row) + r" \\" for row in (header, *body))
    opening = [r"\begin{table*}[t]", r"\centering\footnotesize\setlength{\tabcolsep}{4pt}"]
    opening += [rf"\caption{{{latex_text(caption)}}}", rf"\label{{tab:{label}}}\smallskip"]
    opening += [rf"\begin{{tabular}}{{{''.join(columns + sides[left:])}}}", r"\toprule", top, r"\midrule"]
    return "\n".join([*opening, *lines, r"\bottomrule", r"\end{tabular}", r"\end{table*}", ""])


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        return "'" * bool(_FORMULA.match(value)) + printable(value)
    return "" if value is None or value != value else value


def csv_bytes(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> bytes:
    """With a byte order mark, without which Excel misreads it. Text that could be a formula gets a leading quote."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(header)
    writer.writerows(map(_csv_cell, row) for row in rows)
    return text.getvalue().encode("utf-8-sig")


def colored_text(trial: pd.Series, max_tokens: int | None = None) -> Html:
    """One trial's answer: accepted drafts in green, rejected ones struck out in red, the target's own tokens plain."""
    if not isinstance(trial, pd.Series) or not hasattr(trial.get("pieces"), "__len__"):
        raise MtpError("pass one trial of an arm that drafts, such as trials.dropna(subset='pieces').iloc[0]")
    pieces, at = list(trial.pieces), 1
    spans = [("own", pieces[0])]
    for accepted, rejected in zip(trial.round_accepted, trial.round_rejected, strict=True):
        if max_tokens and at >= max_tokens:
            spans.append(("own", " …"))
            break
        spans += [("accepted", "".join(pieces[at : at + accepted])), ("rejected", rejected.replace("\n", "↵"))]
        spans.append(("own", pieces[at + accepted]))
        at += accepted + 1
    inside = "".join(
        f'<span class="{kind}" style="{_STYLES[kind]}">{escaped(text)}</span>' for kind, text in spans if text
    )
    style = (
        "white-space:pre-wrap;overflow-wrap:anywhere;font-family:monospace;background:#fff;color:#1c1f23;padding:.6em"
    )
    return Html(f'<div class="answer" style="{style}">{inside}</div>')
