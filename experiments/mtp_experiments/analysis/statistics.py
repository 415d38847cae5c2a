"""Intervals. The unit of evidence is a prompt, since its repeats, turns and rounds are not independent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Interval = list[float] | None
FEWEST = 3  # prompts or repeats, for an interval. With two, t is 12.7.
WIDEST = 10  # the ratio of a ratio's bounds, beyond which they say nothing


def interval_around(centre: float, error: float, count: int) -> Interval:
    """The 95% t interval of a ratio, from its logarithm's standard error. It is withheld if it would say nothing."""
    reach = stdtrit(count - 1, 0.975) * error if count >= FEWEST else np.inf
    return [float(centre * np.exp(-reach)), float(centre * np.exp(reach))] if 2 * reach <= np.log(WIDEST) else None


def ratio_interval(log_ratios: Sequence[float] | NDArray[Any]) -> tuple[float | None, Interval]:
    """The geometric mean, and its 95% t interval if there are enough independent values."""
    count = len(log_ratios)
    if not count:
        return None, None
    centre = float(np.exp(np.mean(log_ratios)))
    return centre, interval_around(centre, np.std(log_ratios, ddof=count > 1) / np.sqrt(count), count)


def paired_ratio(
    tops: NDArray[Any], bottoms: NDArray[Any], prompts: NDArray[Any], repeats: NDArray[Any]
) -> tuple[float | None, Interval, str]:
    """With what the interval is over: prompts, or the repeats of a single one. Pairs that lack a value are skipped."""
    logs = np.log(np.asarray(tops, float) / np.asarray(bottoms, float))
    present = np.isfinite(logs)
    over = "repeats" if len(set(prompts[present])) == 1 else "prompts"
    groups = np.unique((repeats if over == "repeats" else prompts)[present], return_inverse=True)[1]
    return *ratio_interval(np.bincount(groups, logs[present]) / np.bincount(groups)), over


def pooled_error(tops: NDArray[Any], bottoms: NDArray[Any]) -> float:
    """The cluster-robust standard error of one total over another, from each prompt's part in them."""
    count, share = int(np.count_nonzero(bottoms)), tops.sum() / bottoms.sum()
    return float(np.sqrt(count / max(count - 1, 1) * np.square(tops - share * bottoms).sum()) / bottoms.sum())


def pooled(
    tops: NDArray[Any], bottoms: NDArray[Any], least: float = -np.inf, most: float = np.inf
) -> tuple[float | None, Interval]:
    """One total over another, with a 95% t interval over prompts, cut to the values that it can have."""
    if not bottoms.sum():
        return None, None
    count, share = np.count_nonzero(bottoms), float(tops.sum() / bottoms.sum())
    if count < FEWEST:
        return share, None
    reach = float(stdtrit(count - 1, 0.975) * pooled_error(tops, bottoms))
    return share, [float(max(least, share - reach)), float(min(most, share + reach))]


def by_prompt(prompts: NDArray[Any], *values: NDArray[Any]) -> list[NDArray[Any]]:
    """Each prompt's total of each of the values."""
    groups = np.unique(prompts, return_inverse=True)[1]
    return [np.bincount(groups, np.asarray(each, float)) for each in values]


def mean_over_prompts(
    values: NDArray[Any], prompts: NDArray[Any], least: float = -np.inf, most: float = np.inf
) -> tuple[float | None, Interval]:
    """The mean of those that are numbers, and its interval."""
    present = np.isfinite(values := np.asarray(values, float))
    totals, counts = by_prompt(prompts[present], values[present], np.ones(present.sum()))
    return pooled(totals, counts, least, most)


def share_band(hits: NDArray[Any], tries: NDArray[Any]) -> tuple[list[float | None], list[Interval]]:
    """Pooled shares from counts of [prompts, positions], with their intervals."""
    found = [pooled(hit, tried, 0, 1) for hit, tried in zip(hits.T, tries.T, strict=True)]
    return [share for share, _ in found], [band for _, band in found]
