"""Intervals. The unit of evidence is a prompt, since its repeats, turns and rounds are not independent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Interval = list[float] | None


def ratio_interval(log_ratios: Sequence[float] | NDArray[Any]) -> tuple[float | None, Interval]:
    """The geometric mean, and its 95% t interval if there are two independent values or more."""
    count = len(log_ratios)
    if not count:
        return None, None
    centre = float(np.mean(log_ratios))
    if count == 1:
        return float(np.exp(centre)), None
    reach = stdtrit(count - 1, 0.975) * np.std(log_ratios, ddof=1) / np.sqrt(count)
    return float(np.exp(centre)), np.exp([centre - reach, centre + reach]).tolist()


def paired_ratio(
    tops: NDArray[Any], bottoms: NDArray[Any], prompts: NDArray[Any], repeats: NDArray[Any]
) -> tuple[float | None, Interval, str]:
    """With what the interval is over: prompts, or the repeats of a single one. Pairs that lack a value are skipped."""
    logs = np.log(np.asarray(tops, float) / np.asarray(bottoms, float))
    present = np.isfinite(logs)
    over = "repeats" if len(set(prompts[present])) == 1 else "prompts"
    groups = np.unique((repeats if over == "repeats" else prompts)[present], return_inverse=True)[1]
    return *ratio_interval(np.bincount(groups, logs[present]) / np.bincount(groups)), over


def share_band(hits: NDArray[Any], tries: NDArray[Any]) -> tuple[list[float | None], list[Interval]]:
    """Pooled shares from counts of [prompts, positions], with 95% cluster-robust t intervals."""
    shares: list[float | None] = []
    bands: list[Interval] = []
    for hit, tried in zip(hits.T, tries.T, strict=True):
        count, total = np.count_nonzero(tried), tried.sum()
        shares.append(share := float(hit.sum() / total) if total else None)
        if share is None or count < 2:
            bands.append(None)
            continue
        reach = stdtrit(count - 1, 0.975) * np.sqrt(count / (count - 1) * np.square(hit - share * tried).sum()) / total
        bands.append([max(0.0, float(share - reach)), min(1.0, float(share + reach))])
    return shares, bands
