"""What a plot is drawn on: a figure for the screen, one for print, or the caller's axes."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mtp import MtpError
from mtp.terminal import printable

from ...planning.names import LOSSY
from ..findings import Findings

MOST = 10  # arms, or families of them, in one figure
COLUMN_WIDTHS = {"1col": 3.25, "2col": 6.75}  # inches
PRINT_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "lines.linewidth": 1.1,
    "lines.markersize": 4.5,
    "hatch.linewidth": 0.5,
    "pdf.fonttype": 42,  # TrueType, as publishers refuse Type 3
    "svg.fonttype": "path",
}
_COLOURS = (
    "#0060a8",
    "#d55e00",
    "#009e73",
    "#222222",
    "#cc79a7",
    "#b8860b",
    "#56a4d9",
    "#7b3294",
    "#777777",
    "#a6331a",
)
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
_FILLS = (("#1f5f94", ""), ("#f2c879", "////"), ("#bfe3d5", "xxxx"), ("#eeeeee", "...."))


def line(at: int) -> dict[str, Any]:
    """The style of a series. Markers and dashes tell it from the others in grey."""
    style = {"color": _COLOURS[at % MOST], "marker": "os^Dv<>PX*"[at % MOST], "linestyle": _DASHES[at % len(_DASHES)]}
    return style | ({} if at % 2 else {"markerfacecolor": "white"})


def points(at: int) -> dict[str, Any]:
    return line(at) | {"linestyle": "none", "elinewidth": 0.8, "capsize": 1.5}


def bar(at: int) -> dict[str, Any]:
    colour, hatch = _FILLS[at % len(_FILLS)]
    return {"color": colour, "hatch": hatch, "edgecolor": "black", "linewidth": 0.4}


def reaches(values: Sequence[Any], intervals: Iterable[Any]) -> Any:
    """Error bars. A withheld interval has none, and the axis grows to hold the rest."""
    bounds = np.array([interval or [np.nan] * 2 for interval in intervals], float).reshape(-1, 2).T
    return abs(bounds - np.array(values, float)) if np.isfinite(bounds).any() else None


def text(words: str, width: int = 60) -> str:
    """A dollar sign would begin mathematics. What is too long loses its middle, as the end tells arms apart."""
    words = printable(words)
    words = words if len(words) <= 3 * width else f"{words[:width]}…{words[-2 * width + 8 :]}"
    return textwrap.fill(words, width).replace("$", r"\$")


@dataclass
class Sheet:
    found: Findings
    width: float | None = None  # inches, for print
    ax: Any = None  # the caller's axes, or a sequence of them

    @property
    def is_narrow(self) -> bool:
        return self.width is not None and self.width < 4

    def name(self, arm: str) -> str:
        """An arm's name. In print it goes without a start that all share."""
        starts = {row["arm"].partition(", ")[0] for row in self.found.arms}
        rest = arm.partition(", ")[2]
        return rest if self.width and len(starts) == 1 and rest not in ("", LOSSY) else arm

    def label(self, arm: str, more: str = "") -> str:
        return text(self.name(arm) + more, 50)

    def _title(self, title: str, shown: int) -> str:
        found, cut = self.found, f"the first {MOST} of {shown}" * (shown > MOST)
        subject = "the demo (a small teaching model)" if found.subject == "demo" else found.subject
        if not self.width:
            return text(
                f"{title}: {subject}, {found.prompts} prompt{'s' * (found.prompts != 1)}{cut and '; '}{cut}", 80
            )
        caveat = "synthetic stand-in" if found.trials.synthetic.any() else "teaching model" * (found.subject == "demo")
        return "; ".join(filter(None, [caveat, cut]))  # the rest belongs in a caption

    def open(self, title: str, panels: int = 1, shown: int = 0, rows: float = 0, sharey: bool = False) -> list[Axes]:
        """The axes to draw on. `rows` is for a plot that lists things down its side."""
        if self.ax is not None:
            given = [self.ax] if isinstance(self.ax, Axes) else list(np.ravel(self.ax))
            if len(given) != panels or not all(isinstance(each, Axes) for each in given):
                raise MtpError(f"this plot has {panels} panel{'s' * (panels > 1)}; give ax that many matplotlib axes")
            return given
        height = (0.7 + 0.17 * rows if rows else 1.9 if self.is_narrow else 2.2) * (1 if self.width else 1.7)
        width = self.width or (7.2 if panels == 1 else 10)
        down, across = (panels, 1) if self.is_narrow else (1, panels)
        figure = Figure(figsize=(width, 0.15 + height * down), layout="constrained")
        all_axes = list(figure.subplots(down, across, squeeze=False, sharey=sharey).flat)
        for axes in all_axes:
            axes.grid(alpha=0.25)
            axes.set_axisbelow(True)
            axes.spines[["top", "right"]].set_visible(False)
        if heading := self._title(title, shown):
            figure.suptitle(heading, fontsize=7 if self.width else "medium")
        return all_axes

    def finish(self, axes: Axes, otherwise: str) -> Figure:
        """Adds the legend of those axes below the figure, which grows to hold it."""
        figure: Any = axes.figure.figure
        handles, labels = axes.get_legend_handles_labels()
        if not axes.has_data():
            axes.text(0.5, 0.5, otherwise, ha="center", transform=axes.transAxes)
        elif handles and self.ax is not None:
            axes.legend(frameon=False, fontsize="small")
        elif handles:
            size, (width, height) = 7 if self.width else 8.5, figure.get_size_inches()
            longest = max(len(part) for label in labels for part in label.split("\n"))
            columns = max(1, min(len(labels), int(72 * width / (size * (0.58 * longest + 5)))))
            lines = math.ceil(len(labels) / columns) * max(label.count("\n") + 1 for label in labels)
            figure.set_size_inches(width, height + 1.4 * size * lines / 72)
            layout = {"ncols": columns, "handlelength": 2.8, "columnspacing": 1.2, "labelspacing": 0.35}
            figure.legend(handles, labels, frameon=False, fontsize=size, loc="outside lower center", **layout)
        return figure  # type: ignore[no-any-return]


def saved(figure: Figure, kind: str = "png") -> bytes:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # such a category is still in the tables
        figure.savefig(image := io.BytesIO(), format=kind, dpi=130)
    return image.getvalue()
