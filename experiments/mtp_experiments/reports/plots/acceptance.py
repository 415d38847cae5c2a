"""Plots of what is accepted: by depth, by entropy, by confidence, and by token."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from ...analysis.statistics import mean_over_prompts
from .sheet import MOST, Sheet, bar, line, reaches, text

_FEWEST_DRAFTS, _ENTROPY_BINS, _REJECTED = 10, 6, 12
_NO_NOTES = "Run the sweep with --tokens."


def _as_shares(axes: Axes, label: str) -> None:
    axes.set(ylabel=label, ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def draw_acceptance(sheet: Sheet, kind: str) -> Figure:
    arms = [arm for arm in sheet.found.arms if arm[kind]]
    (axes,) = sheet.open("Draft survival" if kind == "survival" else "Conditional acceptance", shown=len(arms))
    for at, arm in enumerate(arms[:MOST]):
        places, style = np.arange(1, len(arm[kind]) + 1), line(at)
        label = sheet.label(arm["arm"], f": length {arm['acceptance_length']:.2f}")
        axes.plot(places, np.array(arm[kind], float), label=label, **style)
        low, high = np.array([band or [np.nan] * 2 for band in arm[f"{kind}_ci"]]).T
        spans = places + np.array([-0.04, 0.04]) if len(places) == 1 else places  # one point has no width
        axes.fill_between(spans, low, high, color=style["color"], alpha=0.12, linewidth=0)
    deepest = max((len(arm[kind]) for arm in arms[:MOST]), default=1)
    axes.set(xlabel="Draft position (bands: 95%)", xlim=(0.7, deepest + 0.3), xticks=range(1, deepest + 1))
    _as_shares(axes, "Survival" if kind == "survival" else "Accepted, if reached")
    return sheet.finish(axes, "No arm drafted.")


def _binned(sheet: Sheet, title: str, column: str, edges: NDArray[Any]) -> Axes:
    """Each arm's share of drafts accepted, in each bin that has enough of them."""
    arms = list(sheet.found.tokens.dropna(subset=column).groupby("arm", sort=False))
    (axes,) = sheet.open(title, shown=len(arms))
    for at, (arm, drafts) in enumerate(arms[:MOST]):
        bins = [some for _, some in drafts.groupby(np.digitize(drafts[column], edges)) if len(some) >= _FEWEST_DRAFTS]
        found = [mean_over_prompts(some.accepted.to_numpy(), some.prompt_index.to_numpy(), 0, 1) for some in bins]
        shares: list[Any] = [share for share, _ in found]
        errors, middles = reaches(shares, (ci for _, ci in found)), [some[column].mean() for some in bins]
        if bins:
            axes.errorbar(middles, shares, errors, elinewidth=0.5, label=sheet.label(arm), **line(at))
    _as_shares(axes, "Drafts accepted")
    return axes


def draw_entropy(sheet: Sheet) -> Figure:
    entropies = sheet.found.tokens.entropy.dropna()
    edges = np.quantile(entropies, np.arange(1, _ENTROPY_BINS) / _ENTROPY_BINS) if len(entropies) else np.empty(0)
    axes = _binned(sheet, "Acceptance by entropy", "entropy", edges)
    axes.set(xlabel="Target's entropy, nats (bars: 95%)")
    return sheet.finish(axes, _NO_NOTES)


def draw_calibration(sheet: Sheet) -> Figure:
    axes = _binned(sheet, "Calibration", "confidence", np.arange(1, 8) / 8)
    if axes.has_data():
        axes.plot([0, 1], [0, 1], color="0.55", linewidth=0.7, zorder=1)
    axes.set(xlabel="Drafter's confidence (bars: 95%)", xlim=(-0.02, 1.02))
    return sheet.finish(axes, _NO_NOTES)


def draw_rejected(sheet: Sheet) -> Figure:
    drafts = sheet.found.tokens.dropna(subset="text")
    counts = drafts.assign(rejected=~drafts.accepted).groupby("text")[["rejected", "accepted"]].sum()
    counts = counts[counts.rejected > 0].nlargest(_REJECTED, "rejected")
    (axes,) = sheet.open("The most rejected drafts", rows=0.8 * max(len(counts), 4))
    places, arms = range(len(counts)), drafts.arm.unique()
    if len(counts):
        axes.barh(places, counts.rejected, label="rejected", **bar(0))
        axes.barh(places, counts.accepted, left=counts.rejected, label="accepted", **bar(1))
    axes.set_yticks(places, [text(ascii(token)[:20], 24) for token in counts.index], family="monospace")
    whose = sheet.name(arms[0]) if len(arms) == 1 else f"{len(arms)} arms" + ", some lossy" * bool(drafts.lossy.any())
    axes.set(xlabel=text(f"Drafts ({whose})", 36), ylim=(max(len(counts), 1) - 0.4, -0.6))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(False, axis="y")
    return sheet.finish(axes, "No draft was rejected.")
