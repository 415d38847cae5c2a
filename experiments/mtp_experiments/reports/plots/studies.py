"""Plots of long outputs, of quality against speed, and of a server under load."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...analysis import progress
from ...analysis.summary import counted
from ..findings import Findings, Row
from .sheet import MOST, Sheet, line, points, reaches

_WINDOWS = 8


def draw_progress(sheet: Sheet) -> Figure:
    trials = counted(sheet.found.trials)
    used = [name for name in trials if name.startswith(("round_", "progress_"))]
    arms = {own.arm.iloc[0]: {name: own[name].to_numpy() for name in used} for _, own in trials.groupby("arm_index")}
    lengths = {arm: length for arm, own in arms.items() if (length := progress.longest(own))}
    speed, acceptance = sheet.open("Along the output", 2, len(lengths))
    window = max(4, -(-max(lengths.values(), default=0) // _WINDOWS))
    for at, arm in enumerate(list(lengths)[:MOST]):
        curves = {name: np.array(values, float) for name, values in progress.along(arms[arm], window).items()}
        speed.plot(curves["token"], curves["tok_s"], label=sheet.label(arm), **line(at))
        if (curves["length"] > 1).any():
            acceptance.plot(curves["token"], curves["length"], **line(at))
    speed.set(xlabel="Tokens of output", ylabel="A sequence's tok/s", ylim=(0, 1.05 * speed.get_ylim()[1]))
    acceptance.set(xlabel="Tokens of output", ylabel="Acceptance length", xlim=speed.get_xlim())
    acceptance.set(ylim=(1, max(1.1, 1.05 * acceptance.get_ylim()[1])))
    return sheet.finish(speed, "No trial tells its progress.")


def quality_measures(found: Findings) -> dict[str, str]:
    """Those that some arm with a speed-up has."""
    measures = {"score": "Task score", "kl": "KL, nats a token"}
    return {k: name for k, name in measures.items() if any(a[k] is not None and a["speedup"] for a in found.arms)}


def draw_quality(sheet: Sheet) -> Figure:
    measures = quality_measures(sheet.found) or {"score": "Task score"}
    arms = [arm for arm in sheet.found.arms if arm["speedup"] and any(arm[key] is not None for key in measures)]
    panels = sheet.open("Quality against speed", len(measures), len(arms))
    for axes, (key, label) in zip(panels, measures.items(), strict=True):
        for at, arm in enumerate(arms[:MOST]):
            x, y = [arm["speedup"]], [np.nan if arm[key] is None else arm[key]]
            errors = reaches(y, [arm[f"{key}_ci"]]), reaches(x, [arm["speedup_ci"]])
            axes.errorbar(x, y, *errors, label=sheet.label(arm["arm"]), **points(at))
        axes.set(xlabel="Speed-up (bars: 95%)", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(5))
    return sheet.finish(panels[0], "Run the sweep with --score or --quality.")


def draw_load(sheet: Sheet) -> Figure:
    series: dict[str, list[Row]] = {}
    for arm in sorted((arm for arm in sheet.found.arms if arm["requests"]), key=lambda arm: arm["concurrency"]):
        series.setdefault(arm["arm"].replace(f", concurrency {arm['concurrency']},", ","), []).append(arm)
    panels = sheet.open("Under load", 3, len(series))
    measures = {"total_tok_s": "Total tok/s", "ttft_p50_ms": "Median TTFT, ms", "tpot_p50_ms": "Median ms a token"}
    levels = sorted({arm["concurrency"] for arms in series.values() for arm in arms})
    for axes, (key, label) in zip(panels, measures.items(), strict=True):
        for at, (name, arms) in enumerate(list(series.items())[:MOST]):
            values: Any = np.array([arm[key] for arm in arms], float)
            axes.plot([levels.index(arm["concurrency"]) for arm in arms], values, label=sheet.label(name), **line(at))
        axes.set_xticks(range(len(levels)), list(map(str, levels)))
        axes.set(xlabel="Requests at once", ylabel=label, ylim=(0, 1.05 * axes.get_ylim()[1]))
    return sheet.finish(panels[0], "No arm ran on a server.")
