"""Paired ratios."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit


def ratio_interval(log_ratios: Sequence[float]) -> tuple[float | None, list[float] | None]:
    """The geometric mean, and its 95% t interval if there are two independent values or more."""
    count = len(log_ratios)
    if not count:
        return None, None
    centre = float(np.mean(log_ratios))
    if count == 1:
        return float(np.exp(centre)), None
    reach = stdtrit(count - 1, 0.975) * np.std(log_ratios, ddof=1) / np.sqrt(count)
    return float(np.exp(centre)), np.exp([centre - reach, centre + reach]).tolist()
