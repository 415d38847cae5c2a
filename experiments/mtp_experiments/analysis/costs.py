"""What a round costs at each block size, from a sweep's calibration, and the speed-up that this predicts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .rounds import Rounds, flat

_MEASURED = ("s", "draft_s", "verify_s", "rollback_s", "experts", "wait_s")


@dataclass(frozen=True)
class Costs:
    """Each array is indexed by the number of drafts."""

    seconds: NDArray[Any]
    draft_s: NDArray[Any]
    verify_s: NDArray[Any]
    rollback_s: NDArray[Any]
    experts: NDArray[Any]  # distinct, per layer; 0 where they are not counted
    wait_s: NDArray[Any]  # for streamed experts; the phases include it

    @property
    def depth(self) -> int:
        return len(self.seconds) - 1

    @property
    def one_draft_s(self) -> float:
        return float(self.draft_s[-1] / self.depth)

    def speedup(self, rounds: Rounds) -> float | None:
        """The time that plain decoding takes for those rounds' tokens, over the time that the rounds take."""
        if not len(rounds.drafted) or rounds.drafted.max() > self.depth:
            return None
        spent = self.seconds[rounds.drafted].sum() + rounds.dropped * self.one_draft_s
        return float((rounds.accepted + 1).sum() * self.seconds[0] / spent)

    def break_even(self, depth: int) -> float:
        """The acceptance rate at which a full round of that many drafts gains nothing."""
        return float((self.seconds[depth] / self.seconds[0] - 1) / depth)


def _by_depth(depths: NDArray[Any], values: NDArray[Any], deepest: int) -> NDArray[Any]:
    """Means, with stalls clipped. A depth that no round had lies on the line through its neighbours."""
    present = np.unique(depths)
    means = [np.minimum(some, 1.5 * np.median(some)).mean() for some in (values[depths == d] for d in present)]
    slope, wanted = max(0, (means[-1] - means[0]) / present[-1]), np.arange(deepest + 1)
    return np.asarray(np.interp(wanted, present, means) + slope * np.maximum(0, wanted - present[-1]))


def family_costs(trials: pd.DataFrame) -> dict[tuple[str, str], Costs]:
    """By model and family, for those whose calibration has both plain and speculative rounds."""
    found = {}
    for key, calibrated in trials[trials.cost_block.notna()].groupby(["model", "family"]):
        depths = flat(calibrated.cost_block.to_numpy()) - 1
        if 0 in depths and depths.max():
            family = trials[(trials.model == key[0]) & (trials.family == key[1])]
            deepest = int(max(depths.max(), family.block_size.max() - 1, family.trace_depth.fillna(0).max()))
            lists = (calibrated[f"cost_{name}"] for name in _MEASURED)
            measured = (flat(each.to_numpy(), float) if each.notna().all() else 0.0 * depths for each in lists)
            found[key] = Costs(*(_by_depth(depths, values, deepest) for values in measured))
    return found
