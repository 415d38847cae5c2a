"""Figures. They are made without pyplot, so they need no display and leave no global state."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mtp import MtpError
from mtp.terminal import printable

from ..analysis.prediction import by_family, prediction_rows
from ..analysis.summary import arm_rows, checked

Row = dict[str, Any]
_MOST = 10  # arms, or families of them, in one figure
_MOST_CATEGORIES = 30
# Siblings' curves nearly coincide, so a small solid marker sits inside a large hollow one.
_STYLES: dict[str, dict[str, Any]] = {
    "bfloat16": {"linestyle": "-", "marker": "o", "markersize": 9, "markerfacecolor": "none"},
    "float16": {"linestyle": "--", "marker": "s", "markersize": 4},
    "float32": {"linestyle": ":", "marker": "^", "markersize": 6},
}
_PHASES = {"draft": "#e69f00", "verify": "#0072b2", "rollback": "#d55e00", "other": "#999999"}


def _text(text: str, width: int = 60) -> str:
    """A dollar sign would begin mathematics."""
    return textwrap.fill(printable(text)[: 3 * width], width).replace("$", r"\$")


def _figure(
    trials: pd.DataFrame, title: str, panels: int = 1, height: float = 4.4, shown: Sequence[Any] = (), **grid: Any
) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(7.2 if panels == 1 else 10, height), layout="constrained")
    all_axes = list(figure.subplots(1, panels, squeeze=False, **grid)[0])
    for axes in all_axes:
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    names = [name.rstrip("/").rpartition("/")[2] for name in trials.original.unique()]
    subject = "the demo (a small teaching model)" if names == ["demo"] else " and ".join(names[:3])
    subject += " (synthetic)" * bool(trials.synthetic.any())
    count = len(trials[["prompts", "prompt_index"]].drop_duplicates())
    cut = f"; the first {_MOST} of {len(shown)}" * (len(shown) > _MOST)
    figure.suptitle(_text(f"{title}: {subject}, {count} prompt{'s' * (count != 1)}{cut}", 80), fontsize="medium")
    return figure, all_axes


def _finish(figure: Figure, axes: Axes, otherwise: str, columns: int = 2) -> Figure:
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, frameon=False, fontsize="small", loc="outside lower center", ncols=columns)
    else:
        axes.text(0.5, 0.5, otherwise, ha="center", transform=axes.transAxes)
    return figure


def _without_dtype(row: Row, key: str = "arm") -> str:
    return str(row[key].partition(", ")[2])


def _colours(keys: Sequence[str]) -> dict[str, str]:
    return {key: f"C{at % 10}" for at, key in enumerate(dict.fromkeys(keys))}


def _reach(value: float, interval: list[float] | None) -> list[list[float]] | None:
    return interval and [[value - interval[0]], [interval[1] - value]]  # type: ignore[return-value]


def draw_acceptance(trials: pd.DataFrame, arms: list[Row], kind: str) -> Figure:
    arms = [arm for arm in arms if arm["survival"]]
    title = "Draft survival" if kind == "survival" else "Conditional acceptance"
    figure, (axes,) = _figure(trials, title, height=4 + 0.1 * len(arms[:_MOST]), shown=arms)
    colours = _colours([_without_dtype(arm) for arm in arms])
    for arm in arms[:_MOST]:
        places, colour = np.arange(1, arm["drafts"] + 1), colours[_without_dtype(arm)]
        label = _text(f"{arm['arm']}: {arm['acceptance_length']:.2f} tokens a round", 50)
        axes.plot(places, np.array(arm[kind], float), color=colour, label=label, **_STYLES[arm["dtype"]])
        low, high = np.array([band or [np.nan] * 2 for band in arm[f"{kind}_ci"]]).T
        spans = places + np.array([-0.04, 0.04]) if len(places) == 1 else places  # one point has no width
        axes.fill_between(spans, low, high, color=colour, alpha=0.12, linewidth=0)
    meaning = "Rounds that accept drafts 1 to i" if kind == "survival" else "Draft i accepted, if those before it were"
    deepest = max((arm["drafts"] for arm in arms[:_MOST]), default=1)
    axes.set(xlabel="Draft position i (bands: 95% over prompts)", ylabel=meaning, ylim=(0, 1.02))
    axes.set(xlim=(0.7, deepest + 0.3), xticks=range(1, deepest + 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _finish(figure, axes, "No arm drafted.")


def draw_speedup(trials: pd.DataFrame, arms: list[Row], predictions: list[Row]) -> Figure:
    families = by_family([arm for arm in arms if arm["drafts"] and arm["speedup"]])
    figure, (axes,) = _figure(trials, "Speed-up", shown=families)
    predicted = {(rows[0]["model"], rows[0]["family"]): rows for rows in by_family(predictions)}
    sizes = [row["block_size"] for row in (*arms, *predictions)]
    last = max((size for size in sizes if size != "auto"), default=1)
    for at, family in enumerate(families[:_MOST]):
        colour, name, shift = f"C{at}", family[0]["family"], 0.08 * (at - (len(families[:_MOST]) - 1) / 2)
        for place, arm in enumerate(family):
            x = (last + 1 if arm["block_size"] == "auto" else arm["block_size"]) + shift
            label = None if place else _text(f"{name}: measured, with 95% interval", 50)
            style: dict[str, Any] = {"color": colour, "marker": "o", "linestyle": "none", "capsize": 3, "label": label}
            axes.errorbar(x, arm["speedup"], _reach(arm["speedup"], arm["speedup_ci"]), **style)
            if extra := arm["arm"].removeprefix(f"{name}, block {arm['block_size']}")[2:]:
                axes.annotate(_text(extra, 12), (x, arm["speedup"]), (5, 0), textcoords="offset points", fontsize=7)
        if rows := predicted.get((family[0]["model"], name)):
            curve = np.array([(row["block_size"] + shift, row["predicted_speedup"]) for row in rows], float).T
            axes.plot(*curve, "--", color=colour, linewidth=1.2, label=_text(f"{name}: cost model", 50))
    if families:
        axes.axhline(1, color="0.3", linewidth=0.8)
    ticks = [f"{size}\n({size - 1})" for size in range(1, last + 1)] + ["auto"] * ("auto" in sizes)
    axes.set_xticks(range(1, len(ticks) + 1), ticks)
    axes.set(xlabel="Block size (drafts)", ylabel="tok/s over plain decoding's")
    return _finish(figure, axes, "No arm drafted.")


def draw_categories(trials: pd.DataFrame, rows: list[Row]) -> Figure:
    rows = [row for row in rows if row["drafts"] and row["trials"]]
    names, categories = list(dict.fromkeys(row["arm"] for row in rows)), sorted({row["category"] for row in rows})
    title = "By category" + f" (the first {_MOST_CATEGORIES})" * (len(categories) > _MOST_CATEGORIES)
    shown, categories = names[:_MOST], categories[:_MOST_CATEGORIES]
    height = 2.2 + 0.12 * len(shown) + len(categories) * max(0.3, 0.08 * len(shown))
    figure, (left, right) = _figure(trials, title, 2, height, names, sharey=True)
    for at, name in enumerate(shown):
        own = [row for row in rows if row["arm"] == name and row["category"] in categories]
        ys = [categories.index(row["category"]) + 0.7 * ((at + 0.5) / len(shown) - 0.5) for row in own]
        style: dict[str, Any] = {"color": f"C{at}", "marker": "o", "markersize": 4, "linestyle": "none"}
        left.plot([row["acceptance_length"] for row in own], ys, label=_text(name, 40), **style)
        speedups = np.array([row["speedup"] for row in own], float)
        bounds = np.array([row["speedup_ci"] or [np.nan] * 2 for row in own]).reshape(-1, 2).T
        right.errorbar(speedups, ys, xerr=abs(bounds - speedups), linewidth=1, **style)
    left.set_yticks(range(len(categories)), [_text(category, 24) for category in categories])
    left.set(xlabel="Tokens a round", ylim=(max(len(categories), 1) - 0.5, -0.5))
    left.set_xlim(1, 1.05 * max((row["acceptance_length"] for row in rows), default=1))
    speeds = [1, *(row["speedup"] for row in rows if row["speedup"])]  # a few prompts can give a vast interval
    single = any(row["speedup_ci"] and row["speedup_ci_over"] == "repeats" for row in rows)
    right.set(
        xlabel="Speed-up, with 95% interval" + "\n(over repeats, where a category has one prompt)" * single,
        xlim=(min(speeds) / 1.3, max(speeds) * 1.2),
    )
    for axes in (left, right):
        axes.grid(False, axis="y")
        for stripe in range(0, len(categories), 2):
            axes.axhspan(stripe - 0.5, stripe + 0.5, color="0.95", zorder=0)
    right.axvline(1, color="0.3", linewidth=0.8)
    return _finish(figure, left, "No arm drafted.", 3)


def sibling_arms(arms: list[Row]) -> dict[str, list[Row]]:
    """Arms that differ only in their dtype, by the rest of their name."""
    groups: dict[str, list[Row]] = {}
    for arm in (arm for arm in arms if arm["trials"]):
        groups.setdefault(_without_dtype(arm), []).append(arm)
    return {name: group for name, group in groups.items() if len(group) > 1}


def draw_siblings(trials: pd.DataFrame, arms: list[Row]) -> Figure:
    groups = sibling_arms(arms)
    shown = list(groups)[:_MOST]
    figure, panels = _figure(trials, "Siblings", 3, 2.2 + 0.4 * len(shown), list(groups), sharey=True)
    dtypes = list(dict.fromkeys(arm["dtype"] for name in shown for arm in groups[name]))
    measures = {
        "decode_tok_s": "tok/s",
        "acceptance_length": "Tokens a round",
        "speedup": "Speed-up, with 95% interval",
    }
    for axes, (key, label) in zip(panels, measures.items(), strict=True):
        for at, dtype in enumerate(dtypes):
            own = [(y, arm) for y, name in enumerate(shown) for arm in groups[name] if arm["dtype"] == dtype]
            ys, thickness = np.array([y for y, _ in own]) + 0.8 * ((at + 0.5) / len(dtypes) - 0.5), 0.75 / len(dtypes)
            values = np.array([arm[key] for _, arm in own], float)
            bounds = np.array([arm.get(f"{key}_ci") or [np.nan] * 2 for _, arm in own]).T
            errors = abs(bounds - values) if np.isfinite(bounds).any() else None
            axes.barh(ys, values, thickness, xerr=errors, color=f"C{at}", label=dtype, error_kw={"linewidth": 1})
        axes.set(xlabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(5))
    panels[0].set_yticks(range(len(shown)), [_text(name, 30) for name in shown])
    panels[0].invert_yaxis()
    return _finish(figure, panels[0], "No two arms differ only in dtype.", 3)


def draw_phases(trials: pd.DataFrame, predictions: list[Row]) -> Figure:
    families = by_family(predictions)
    rows = [row for family in families[:_MOST] for row in family]
    figure, (axes,) = _figure(trials, "A round's phases", height=2.2 + 0.26 * len(rows), shown=families)
    ends = np.zeros(len(rows))
    for phase, colour in _PHASES.items() if rows else ():
        widths = [row[f"{phase}_ms"] for row in rows]
        axes.barh(range(len(rows)), widths, 0.75, ends, color=colour, label=phase)
        ends = ends + widths
    for y, (row, end) in enumerate(zip(rows, ends, strict=True)):
        experts = f", {row['distinct_experts']:.1f} experts" if row["distinct_experts"] else ""
        note = f"{row['acceptance_length']:.2f} tokens{experts}"
        axes.annotate(note, (end, y), (4, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set_yticks(
        range(len(rows)), [_text(f"{row['family']}, block {row['block_size']}", 44) for row in rows], size=8
    )
    axes.set(xlabel="Milliseconds a round", xlim=(0, 1.45 * ends.max(initial=1e-9) if rows else 1))
    axes.set(ylim=(max(len(rows), 1) - 0.4, -0.6))
    return _finish(figure, axes, "These trials hold no calibration.", 4)


def save_png(figure: Figure) -> bytes:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # such a category is still in the tables
        figure.savefig(image := io.BytesIO(), format="png", dpi=130)
    return image.getvalue()


def plot_acceptance(trials: pd.DataFrame, kind: Literal["survival", "conditional"] = "survival") -> Figure:
    """Acceptance by draft position, a curve and a 95% band for each arm that drafts."""
    if kind not in ("survival", "conditional"):
        raise MtpError(f"unknown kind {kind!r}; use survival or conditional")
    return draw_acceptance(checked(trials), arm_rows(trials), kind)


def plot_speedup(trials: pd.DataFrame) -> Figure:
    """Measured speed-up by block size, beside the cost model's."""
    arms = arm_rows(trials)
    return draw_speedup(checked(trials), arms, prediction_rows(trials, arms))


def plot_categories(trials: pd.DataFrame) -> Figure:
    """Tokens a round and speed-up, by the prompts' category."""
    return draw_categories(checked(trials), arm_rows(trials, ["category"]))


def plot_siblings(trials: pd.DataFrame) -> Figure:
    """Speed, acceptance and speed-up of arms that differ only in dtype."""
    return draw_siblings(checked(trials), arm_rows(trials))


def plot_phases(trials: pd.DataFrame) -> Figure:
    """A round's time in drafting, verifying and rollback, by block size."""
    return draw_phases(checked(trials), prediction_rows(trials))
