"""The cost model's table: for each block size, what a round costs and yields, and whether that pays."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from mtp import DepthPolicy

from .costs import PHASES, Costs, studies, study_costs
from .replay import Recording, recordings
from .rounds import Rounds, rounds_of
from .summary import arm_rows, checked, counted

Row = dict[str, Any]


def _acceptance(fixed: pd.DataFrame, recording: Recording | None, depth: int) -> tuple[Rounds, str] | None:
    """The rounds that a block size has, and how they are known."""
    if recording and depth <= recording.depth:
        return recording.rounds(DepthPolicy(recording.nodes or depth)), "replay"
    deep_enough = fixed.block_size[fixed.block_size > depth]
    if deep_enough.empty:
        return None
    rounds = rounds_of(fixed[fixed.block_size == deep_enough.min()])
    if deep_enough.min() == depth + 1:
        return rounds, "run"
    return (rounds.clipped(depth), "deeper run") if rounds.judged is None else None  # a tree cannot be cut so


def _row(costs: Costs, block_size: int, drafts: int) -> Row:
    return {
        "block_size": block_size,
        "drafts": drafts,
        **{f"{name}_ms": float(1e3 * costs.phases[name][drafts]) for name in PHASES},
        "round_ms": float(1e3 * costs.seconds[drafts]),
        "disk_ms": 1e3 * costs.wait_s[drafts] or None,
        "distinct_experts": costs.experts[drafts] or None,
        "cost": costs.seconds[drafts] / costs.seconds[0],
        "break_even": costs.break_even(drafts) if drafts else None,
        "acceptance_rate": None,
        "acceptance_length": 1.0,
        "acceptance_from": None,
        "predicted_speedup": 1.0,
        "predicted_speedup_ci": None,
        "warning": costs.warning,
    }


def _drafting_rows(costs: Costs, fixed: pd.DataFrame, recording: Recording | None, only: int) -> Iterator[Row]:
    for depth in [only - 1] if only else range(1, costs.depth + 1):
        if known := _acceptance(fixed, recording, depth):
            row, figures = _row(costs, depth + 1, costs.depth if only else depth), known[0].figures(depth)
            row["predicted_speedup"], row["predicted_speedup_ci"] = costs.predict(known[0])
            row |= {key: figures[key] for key in ("acceptance_rate", "acceptance_length")}
            yield row | {"acceptance_from": known[1]}


def prediction_rows(trials: pd.DataFrame, arms: list[Row] | None = None) -> list[Row]:
    trials, families = checked(trials), dict[tuple[str, str], list[Row]]()
    recorded = recordings(trials)
    measured = {
        (arm["model"], arm["family"], arm["block_size"]): arm["speedup"]
        for arm in arms or arm_rows(trials)
        if arm["drafts"] and arm["policy"] == "fixed" and not arm["min_confidence"]
    }
    fixed = dict(studies(counted(trials)[lambda frame: (frame.policy == "fixed") & (frame.min_confidence == 0)]))
    order = {family: at for at, family in enumerate(trials.sort_values("arm_index").family.unique())}
    for study, costs in sorted(study_costs(trials).items(), key=lambda item: (order[item[0][1]], item[0][2])):
        if found := list(_drafting_rows(costs, fixed.get(study, trials[:0]), recorded.get(study), study[2])):
            families.setdefault(study[:2], [_row(costs, 1, 0)]).extend(found)
    lossy, rows = set(trials.family[trials.lossy.eq(True)]), []
    for (model, family), found in families.items():
        best = max(found, key=lambda row: row["predicted_speedup"] or 0)
        rows += [
            {"model": model, "family": family, "lossy": family in lossy, **row}
            | {"speedup": measured.get((model, family, row["block_size"])), "best": row is best}
            for row in found
        ]
    return rows


def by_family(rows: list[Row]) -> list[list[Row]]:
    families: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        families.setdefault((row["model"], row["family"]), []).append(row)
    return list(families.values())


def _doubt(family: list[Row]) -> str:
    """A warning, if the machine was busy or a prediction is far from what was measured."""
    if warning := next((row["warning"] for row in family if row["warning"]), None):
        return f" Warning: {warning}."
    for row in (row for row in family if row["speedup"] and row["predicted_speedup"]):
        if not 0.75 < row["predicted_speedup"] / row["speedup"] < 1 / 0.75:
            figures = f"{row['predicted_speedup']:.2f} but measured at {row['speedup']:.2f}"
            return f" Warning: block {row['block_size']} is predicted at {figures}; the machine's speed was unsteady."
    return ""


def verdict(family: list[Row]) -> str:
    """Why the best speculative block gains what it does, in a sentence or two."""
    plain, row = family[0], max(family[1:], key=lambda row: row["predicted_speedup"] or 0)
    interval, step = row["predicted_speedup_ci"], row["round_ms"] / row["cost"]
    gain = f"{row['predicted_speedup'] or 0:.2f}" + (" [{:.2f}, {:.2f}]".format(*interval) if interval else "")
    name = f"block {row['block_size']}"
    opening = f"{name} is predicted best, at {gain}" if row["best"] else f"no block gains; {name} gives {gain}"
    drafting, verifying = (round(row[f"{phase}_ms"] / step, 2) for phase in ("draft", "verify"))
    rest = round(row["cost"], 2) - drafting - verifying  # so that the parts add up as they are printed
    verifying, rest, experts = verifying + min(0, rest), max(0, rest), ""
    if row["distinct_experts"] and plain["distinct_experts"]:
        experts = (
            f", reading {row['distinct_experts']:.1f} distinct experts a layer against {plain['distinct_experts']:.0f}"
        )
    disk = f"; of all that, {row['disk_ms'] / step:.2f} waiting for the disk" if row["disk_ms"] else ""
    rate = "made no drafts" if row["acceptance_rate"] is None else f"has {row['acceptance_rate']:.2f}"
    return (
        f"{plain['family']}: {opening}. Its round costs {row['cost']:.2f} plain steps (drafting {drafting:.2f}; "
        f"verifying {verifying:.2f}{experts}; the rest {rest:.2f}{disk}), so it breaks even at an acceptance rate of "
        f"{row['break_even']:.2f}, and {rate}.{_doubt(family)}"
    )


def cost_model(trials: pd.DataFrame) -> pd.DataFrame:
    """A row per drafter and block size: a round's phases and cost, its break-even acceptance and its speed-up."""
    return pd.DataFrame(prediction_rows(trials))
