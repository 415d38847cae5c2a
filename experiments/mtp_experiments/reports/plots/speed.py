"""Plots of speed: by block size, category, sibling and phase."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...analysis.costs import PHASES
from ...analysis.prediction import by_family
from ..findings import Row
from .sheet import MOST, Sheet, bar, line, points, reaches, text

_MOST_CATEGORIES = 30
SPEEDUP = "Speed-up (bars: 95%)"


def _variant(arm: Row) -> str:
    """Its family, and any policy or cut-off."""
    return str(arm["family"] + arm["arm"].removeprefix(f"{arm['family']}, block {arm['block_size']}"))


def draw_speedup(sheet: Sheet) -> Figure:
    series: dict[tuple[str, str], list[Row]] = {}
    for arm in (arm for arm in sheet.found.arms if arm["drafts"] and arm["speedup"]):
        series.setdefault((arm["model"], _variant(arm)), []).append(arm)
    (axes,) = sheet.open("Speed-up", shown=len(series))
    shown = list(series.items())[:MOST]
    predicted = {(rows[0]["model"], rows[0]["family"]): rows for rows in by_family(sheet.found.predictions)}
    sizes = [row["block_size"] for row in (*sheet.found.arms, *sheet.found.predictions)]
    last = max((size for size in sizes if size != "auto"), default=1)
    for at, (key, arms) in enumerate(shown):
        shift = min(0.1, 0.6 / len(shown)) * (at - (len(shown) - 1) / 2)
        places = [(last + 1 if arm["block_size"] == "auto" else arm["block_size"]) + shift for arm in arms]
        speedups = [arm["speedup"] for arm in arms]
        errors = reaches(speedups, (arm["speedup_ci"] for arm in arms))
        axes.errorbar(places, speedups, errors, label=sheet.label(key[1]), **points(at))
        if rows := predicted.get(key):
            curve = np.array([(row["block_size"] + shift, row["predicted_speedup"]) for row in rows], float).T
            axes.plot(*curve, color=line(at)["color"], linestyle=line(at)["linestyle"], linewidth=0.8, zorder=1)
    if shown:
        axes.axhline(1, color="0.6", linewidth=0.8, zorder=0)
    step = 2 if last > 9 and sheet.is_narrow else 1
    ticks = {size: f"{size}\n({size - 1})" for size in range(last, 0, -step)} | {last + 1: "auto"}
    has_trees = any(arm["tree_nodes"] for arm in sheet.found.arms)
    labelled = {place: label for place, label in ticks.items() if place <= last or "auto" in sizes}
    axes.set_xticks(list(labelled), list(labelled.values()))
    axes.set(ylabel="Speed-up [95%]", xlim=(0.6, max(labelled) + 0.5))
    axes.set(xlabel=f"Block size ({'depth' if has_trees else 'drafts'})" + "; lines: cost model" * bool(predicted))
    return sheet.finish(axes, "No arm drafted.")


def _striped(axes: Axes, names: list[str], width: int) -> None:
    axes.set_yticks(range(len(names)), [text(name, width) for name in names])
    axes.set(ylim=(max(len(names), 1) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.grid(False, axis="y")
    for stripe in range(0, len(names), 2):
        axes.axhspan(stripe - 0.5, stripe + 0.5, color="0.95", zorder=0)


def draw_categories(sheet: Sheet) -> Figure:
    """By Spec-Bench's groups if it has those, and else by category."""
    rows = [row for row in sheet.found.groups or sheet.found.categories if row["drafts"] and row["trials"]]
    names, categories = (list(dict.fromkeys(row[key] for row in rows)) for key in ("arm", "category"))
    title = "By category" + f" (the first {_MOST_CATEGORIES})" * (len(categories) > _MOST_CATEGORIES)
    shown, categories = names[:MOST], categories[:_MOST_CATEGORIES]
    lines = max((text(category, 16).count("\n") + 1 for category in categories), default=1)
    height = max(len(categories), 2) * max(0.8 * lines, 0.4 * len(shown), 1)
    panels = sheet.open(title, 2, len(names), height, sharey=True)
    for axes, key in zip(panels, ("acceptance_length", "speedup"), strict=True):
        for at, name in enumerate(shown):
            own = [row for row in rows if row["arm"] == name and row["category"] in categories]
            ys = [categories.index(row["category"]) + 0.8 * ((at + 0.5) / len(shown) - 0.5) for row in own]
            values: Any = np.array([row[key] for row in own], float)
            errors = reaches(values, (row[f"{key}_ci"] for row in own))
            axes.errorbar(values, ys, xerr=errors, label=sheet.label(name), **points(at))
        _striped(axes, categories, 16)
    single = any(row["speedup_ci"] and row["speedup_ci_over"] == "repeats" for row in rows)
    panels[0].set(xlabel="Acceptance length (bars: 95%)")
    panels[1].set(xlabel=SPEEDUP + "\n(of one prompt: over its repeats)" * single)
    panels[1].axvline(1, color="0.4", linewidth=0.8)
    return sheet.finish(panels[0], "No arm drafted.")


def sibling_arms(arms: list[Row]) -> dict[str, list[Row]]:
    """Arms that differ only in their dtype, by the rest of their name."""
    groups: dict[str, list[Row]] = {}
    for arm in (arm for arm in arms if arm["trials"] and arm["arm"].startswith(f"{arm['dtype']}, ")):
        groups.setdefault(arm["arm"].partition(", ")[2], []).append(arm)
    return {name: group for name, group in groups.items() if len(group) > 1}


def draw_siblings(sheet: Sheet) -> Figure:
    groups = sibling_arms(sheet.found.arms)
    shown = list(groups)[:MOST]
    lines = max((text(name, 18).count("\n") + 1 for name in shown), default=1)
    panels = sheet.open("Siblings", 3, len(groups), max(len(shown), 2) * max(1.2, 0.8 * lines), sharey=True)
    dtypes = list(dict.fromkeys(arm["dtype"] for name in shown for arm in groups[name]))
    measures = {"decode_tok_s": "tok/s", "acceptance_length": "Acceptance length", "speedup": SPEEDUP}
    for axes, (key, label) in zip(panels, measures.items(), strict=True):
        for at, dtype in enumerate(dtypes):
            own = [(y, arm) for y, name in enumerate(shown) for arm in groups[name] if arm["dtype"] == dtype]
            ys, thickness = np.array([y for y, _ in own]) + 0.8 * ((at + 0.5) / len(dtypes) - 0.5), 0.75 / len(dtypes)
            values: Any = np.array([arm[key] for _, arm in own], float)
            errors = reaches(values, (arm.get(f"{key}_ci") for _, arm in own))
            axes.barh(ys, values, thickness, xerr=errors, label=dtype, error_kw={"linewidth": 1}, **bar(at))
        axes.set(xlabel=label)
        _striped(axes, shown, 18)
    return sheet.finish(panels[0], "No two arms differ only in dtype.")


def draw_phases(sheet: Sheet) -> Figure:
    families = by_family(sheet.found.predictions)
    rows = [row for family in families[:MOST] for row in family]
    names = [sheet.name(f"{row['family']}, block {row['block_size']}") for row in rows]
    names = [text(name, 22 if sheet.is_narrow else 48) for name in names]
    lines = max((name.count("\n") + 1 for name in names), default=1)
    (axes,) = sheet.open("A round's phases", shown=len(families), rows=max(len(rows), 4) * (0.2 + 0.65 * lines))
    ends = np.zeros(len(rows))
    for at, phase in enumerate(PHASES if rows else ()):
        widths = [row[f"{phase}_ms"] for row in rows]
        axes.barh(range(len(rows)), widths, 0.75, ends, label=phase, **bar(at))
        ends = ends + widths
    for y, (row, end) in enumerate(zip(rows, ends, strict=True)):
        note = f"{row['acceptance_length']:.2f}"
        if not sheet.is_narrow:
            note += " tokens" + (f", {row['distinct_experts']:.1f} experts" if row["distinct_experts"] else "")
        axes.annotate(note, (end, y), (3, 0), textcoords="offset points", va="center", fontsize=7)
    axes.set_yticks(range(len(rows)), names)
    axes.set(xlabel="ms a round" + ", and its tokens" * sheet.is_narrow)
    axes.set(xlim=(0, 1.4 * ends.max() if rows else 1), ylim=(max(len(rows), 1) - 0.4, -0.6))
    axes.grid(False, axis="y")
    return sheet.finish(axes, "These trials hold no calibration.")
