"""Figures. They are made without pyplot, so they need no display and leave no global state.

Each `plot_*` takes `ax`, to draw on your own axes: one, or one for each of its panels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from mtp import MtpError

from ..findings import Findings
from . import acceptance, routing, speed, studies
from .sheet import Sheet

_LONG = 256  # tokens of output, from which its course is worth a plot


class Plot(NamedTuple):
    caption: str
    draw: Callable[[Sheet], Figure]


def plots_of(found: Findings) -> dict[str, Plot]:
    """Those that the run has something for, by the names of their files."""
    trials, arms = found.trials, found.arms
    drafts, noted = any(arm["drafts"] and arm["trials"] for arm in arms), trials.draft_entropy.notna().any()
    is_long = any(arm["tokens"] >= _LONG * arm["trials"] > 0 or arm["tok_s_by_1000"] for arm in arms)
    every = {
        "speedup": (drafts, "Speed-up over plain decoding, by block size", speed.draw_speedup),
        "phases": (found.predictions, "A round's time by phase, from the calibration", speed.draw_phases),
        **{
            kind: (any(arm[kind] for arm in arms), caption, partial(acceptance.draw_acceptance, kind=kind))
            for kind, caption in {
                "survival": "The share of rounds that accept the drafts up to each position",
                "conditional": "The share accepted at each position, of the drafts that are reached",
            }.items()
        },
        "categories": (
            drafts and trials.category.nunique() > 1,
            "Acceptance and speed-up by task",
            speed.draw_categories,
        ),
        "siblings": (speed.sibling_arms(arms), "Siblings side by side", speed.draw_siblings),
        "entropy": (noted, "Acceptance against the target's entropy", acceptance.draw_entropy),
        "calibration": (noted, "Acceptance against the drafter's confidence", acceptance.draw_calibration),
        "rejected": (noted, "The most rejected drafts", acceptance.draw_rejected),
        "progress": (is_long, "Speed and acceptance along the output", studies.draw_progress),
        "quality": (studies.quality_measures(found), "Quality against speed-up", studies.draw_quality),
        "load": (trials.concurrency.nunique() > 1, "Throughput and latency under load", studies.draw_load),
        "routing": (found.routing.blocks, "The experts that neighbouring tokens share", routing.draw_routing),
        "expert-load": (found.routing.layers, "The share of tokens that each expert gets", routing.draw_expert_load),
        "expert-caches": (found.routing.layers, "Reads by a replayed cache of experts", routing.draw_expert_caches),
    }
    return {name: Plot(caption, draw) for name, (applies, caption, draw) in every.items() if applies}  # type: ignore[arg-type]


def _sheet(trials: pd.DataFrame, ax: Any) -> Sheet:
    return Sheet(Findings(trials), ax=ax)


def plot_acceptance(
    trials: pd.DataFrame, kind: Literal["survival", "conditional"] = "survival", *, ax: Any = None
) -> Figure:
    """Acceptance by draft position, a curve and a 95% band for each arm that drafts."""
    if kind not in ("survival", "conditional"):
        raise MtpError(f"unknown kind {kind!r}; use survival or conditional")
    return acceptance.draw_acceptance(_sheet(trials, ax), kind)


def plot_speedup(trials: pd.DataFrame, *, ax: Any = None) -> Figure:
    """Measured speed-up by block size, beside the cost model's."""
    return speed.draw_speedup(_sheet(trials, ax))


def plot_categories(trials: pd.DataFrame, *, ax: Any = None) -> Figure:
    """Two panels: acceptance length and speed-up, by the prompts' category, or by Spec-Bench's groups."""
    return speed.draw_categories(_sheet(trials, ax))


def plot_siblings(trials: pd.DataFrame, *, ax: Any = None) -> Figure:
    """Three panels: speed, acceptance and speed-up of arms that differ only in dtype."""
    return speed.draw_siblings(_sheet(trials, ax))


def plot_phases(trials: pd.DataFrame, *, ax: Any = None) -> Figure:
    """A round's time in drafting, verifying and rollback, by block size."""
    return speed.draw_phases(_sheet(trials, ax))


def plot_entropy(trials: pd.DataFrame, *, ax: Any = None) -> Figure:
    """Acceptance against the target's entropy, from a sweep with `tokens`."""
    return acceptance.draw_entropy(_sheet(trials, ax))


def plot_calibration(trials: pd.DataFrame, *, ax: Any = None) -> Figure:
    """Acceptance against the drafter's confidence, from a sweep with `tokens`."""
    return acceptance.draw_calibration(_sheet(trials, ax))


def plot_rejected(trials: pd.DataFrame, *, ax: Any = None) -> Figure:
    """The drafts that were rejected most often, over all arms."""
    return acceptance.draw_rejected(_sheet(trials, ax))


def plot_progress(trials: pd.DataFrame, *, ax: Any = None) -> Figure:
    """Two panels: tok/s and acceptance length along the output."""
    return studies.draw_progress(_sheet(trials, ax))


def plot_quality(trials: pd.DataFrame, *, ax: Any = None) -> Figure:
    """Task score and KL against speed-up: a panel for each that the run has."""
    return studies.draw_quality(_sheet(trials, ax))


def plot_load(trials: pd.DataFrame, *, ax: Any = None) -> Figure:
    """Three panels: total tok/s, time to the first token and time a token, by concurrency."""
    return studies.draw_load(_sheet(trials, ax))


def plot_routing(trials: pd.DataFrame, *, ax: Any = None) -> Figure:
    """Two panels: distinct experts by block size, and overlap by distance, from a sweep with `record_routing`."""
    return routing.draw_routing(_sheet(trials, ax))


def plot_expert_load(trials: pd.DataFrame, *, ax: Any = None) -> Figure:
    """The share of tokens that each expert of each layer gets, in the first arm."""
    return routing.draw_expert_load(_sheet(trials, ax))


def plot_expert_caches(trials: pd.DataFrame, *, ax: Any = None) -> Figure:
    """Three panels: MB read a token by the number of slots, under LRU, LFU and the optimal policy."""
    return routing.draw_expert_caches(_sheet(trials, ax))
