"""Plots of recorded routing."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...analysis.expert_caches import POLICIES
from ...analysis.routing import Row
from .sheet import MOST, Sheet, line, reaches

_NONE = "Run the sweep with --record-routing."


def _by_arm(rows: list[Row]) -> list[list[Row]]:
    arms: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        arms.setdefault((row["model"], row["arm"]), []).append(row)
    return list(arms.values())


def _against_chance(sheet: Sheet, axes: Axes, rows: list[Row], x: str, y: str) -> None:
    for at, own in enumerate(_by_arm(rows)[:MOST]):
        places, values = [row[x] for row in own], [row[y] for row in own]
        errors = reaches(values, [row[f"{y}_ci"] for row in own])
        axes.errorbar(places, values, errors, label=sheet.label(own[0]["arm"]), **line(at))
        for key, label, dashes in (("chance", "chance", ":"), ("chance_at_load", "chance at this load", "--")):
            style: Any = {"color": "#777777", "linestyle": dashes, "linewidth": 0.9, "label": None if at else label}
            axes.plot(places, [row[key] for row in own], **style)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    axes.set_ylim(bottom=0)


def draw_routing(sheet: Sheet) -> Figure:
    found = sheet.found.routing
    distinct, overlap = sheet.open("Experts that tokens share", 2, len(found.texts))
    _against_chance(sheet, distinct, found.blocks, "tokens", "distinct_experts")
    _against_chance(sheet, overlap, found.overlap, "distance", "overlap")
    distinct.set(xlabel="Neighbouring tokens", ylabel="Distinct experts in a layer")
    overlap.set(xlabel="Distance in tokens", ylabel="Share of experts in common")
    return sheet.finish(distinct, _NONE)


def draw_expert_load(sheet: Sheet) -> Figure:
    (axes,) = sheet.open("Load on experts")
    for rows in _by_arm(sheet.found.routing.layers)[:1]:
        load = -np.sort(-np.array([row["load"] for row in rows]))
        edges = np.arange(load.shape[1] + 1) + 0.5, np.append([row["layer"] for row in rows], rows[-1]["layer"] + 1)
        mesh = axes.pcolormesh(edges[0], edges[1] - 0.5, load, vmin=0, cmap="viridis", rasterized=True)
        axes.figure.colorbar(mesh, ax=axes, label="Share of tokens")
        axes.set_title(sheet.label(rows[0]["arm"]), fontsize="small")
        axes.grid(visible=False)
    axes.set(xlabel="Experts, busiest first", ylabel="Layer")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True))
    return sheet.finish(axes, _NONE)


def draw_expert_caches(sheet: Sheet) -> Figure:
    arms = _by_arm([row for row in sheet.found.routing.caches if row["hit_rate"] is not None])
    panels = sheet.open("Expert caches, replayed", len(POLICIES), len(arms), sharey=True)
    for axes, policy in zip(panels, POLICIES, strict=True):
        for at, own in enumerate(arms[:MOST]):
            curve = [(row["slots"], row["mb_per_token"]) for row in own if row["policy"] == policy]
            axes.plot(*zip(*curve, strict=True), label=sheet.label(own[0]["arm"]), **line(at))
        axes.set(xlabel=f"Slots a layer, {policy.upper() if len(policy) == 3 else policy}")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    panels[0].set(ylabel="MB read a token")
    for axes in panels:
        axes.set_ylim(bottom=0)
    return sheet.finish(panels[0], _NONE)
