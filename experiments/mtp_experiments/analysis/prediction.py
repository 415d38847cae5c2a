"""The cost model's table: for each block size, what a round costs and yields, and whether that pays."""

from typing import Any

import pandas as pd

from mtp import DepthPolicy

from .costs import Costs, family_costs
from .replay import Recording, recordings
from .rounds import Rounds
from .summary import arm_rows, checked, counted, rounds_of


def _acceptance(fixed: pd.DataFrame, recording: Recording | None, depth: int) -> tuple[Rounds, str] | None:
    """The rounds that a block size has, and how they are known."""
    if recording and depth <= recording.depth:
        return recording.rounds(DepthPolicy(depth)), "replay"
    deep_enough = fixed.block_size[fixed.block_size > depth]
    if deep_enough.empty:
        return None
    nearest = deep_enough.min()
    return rounds_of(fixed[fixed.block_size == nearest]).clipped(depth), "run" if nearest == depth + 1 else "deeper run"


def _row(costs: Costs, depth: int) -> dict[str, Any]:
    phases = {f"{name}_ms": 1e3 * getattr(costs, f"{name}_s")[depth] for name in ("draft", "verify", "rollback")}
    return {
        "block_size": depth + 1,
        "drafts": depth,
        **phases,
        "other_ms": max(0.0, 1e3 * costs.seconds[depth] - sum(phases.values())),
        "disk_ms": 1e3 * costs.wait_s[depth] or None,
        "distinct_experts": costs.experts[depth] or None,
        "cost": costs.seconds[depth] / costs.seconds[0],
        "break_even": costs.break_even(depth) if depth else None,
    }


def prediction_rows(trials: pd.DataFrame, arms: list[dict[str, Any]] | None = None) -> list[dict[str, Any]]:
    trials, rows = checked(trials), []
    recorded = recordings(trials)
    measured = {
        (arm["model"], arm["family"], arm["block_size"]): arm["speedup"]
        for arm in arms or arm_rows(trials)
        if arm["drafts"] and arm["policy"] == "fixed" and not arm["min_confidence"]
    }
    fixed = counted(trials)[lambda frame: (frame.policy == "fixed") & (frame.min_confidence == 0)]
    for (model, family), costs in family_costs(trials).items():
        own = fixed[(fixed.model == model) & (fixed.family == family)]
        found = [_row(costs, 0) | {"acceptance_rate": None, "acceptance_length": 1.0, "predicted_speedup": 1.0}]
        found[0] |= {"acceptance_from": None}
        for depth in range(1, costs.depth + 1):
            if known := _acceptance(own, recorded.get((model, family)), depth):
                acceptance = known[0].acceptance(depth)
                found.append(_row(costs, depth) | {"acceptance_rate": acceptance.rate, "acceptance_from": known[1]})
                found[-1] |= {"acceptance_length": acceptance.length, "predicted_speedup": costs.speedup(known[0])}
        best = max(found, key=lambda row: row["predicted_speedup"] or 0)
        rows += [
            {"model": model, "family": family, **row}
            | {"speedup": measured.get((model, family, row["block_size"])), "best": row is best}
            for row in found
            if len(found) > 1
        ]
    return rows


def by_family(rows: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    families: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in rows:
        families.setdefault((row["model"], row["family"]), []).append(row)
    return list(families.values())


def verdict(family: list[dict[str, Any]]) -> str:
    """Why the best speculative block gains what it does, in a sentence or two."""
    plain, row = family[0], max(family[1:], key=lambda row: row["predicted_speedup"] or 0)
    gain, step = (
        row["predicted_speedup"] or 0,
        sum(plain[f"{name}_ms"] for name in ("draft", "verify", "rollback", "other")),
    )
    name = f"block {row['block_size']}"
    opening = f"{name} is predicted best, at {gain:.2f}" if row["best"] else f"no block gains; {name} gives {gain:.2f}"
    experts = ""
    if row["distinct_experts"] and plain["distinct_experts"]:
        experts = (
            f", reading {row['distinct_experts']:.1f} distinct experts a layer against {plain['distinct_experts']:.0f}"
        )
    if row["disk_ms"]:
        experts += f"; of all that, {row['disk_ms'] / step:.2f} waiting for the disk"
    rate = "made no drafts" if row["acceptance_rate"] is None else f"has {row['acceptance_rate']:.2f}"
    return (
        f"{plain['family']}: {opening}. Its round costs {row['cost']:.2f} plain steps (drafting "
        f"{row['draft_ms'] / step:.2f}; verifying {row['verify_ms'] / step:.2f}{experts}), so it breaks even at an "
        f"acceptance rate of {row['break_even']:.2f}, and {rate}."
    )


def cost_model(trials: pd.DataFrame) -> pd.DataFrame:
    """A row per drafter and block size: a round's phases and cost, its break-even acceptance and its speed-up."""
    return pd.DataFrame(prediction_rows(trials))
