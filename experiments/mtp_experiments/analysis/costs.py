"""What a round costs at each number of drafts, from a sweep's calibration, and the speed-up that this predicts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .rounds import Rounds, flat
from .statistics import Interval, interval_around, pooled_error

PHASES = ("draft", "verify", "rollback", "other")
# A model and a family, and a block size if the study holds for no other, as with trees and DFlash. Else 0.
Study = tuple[str, str, int]
_STALL, _MOST_STALLED = 1.5, 0.15  # times the median round; and the share of the time that may be lost to those
_SPARE_CORES = 0.35  # that other work may take from a run's own


def study_of(row: Any) -> Study:
    return row["model"], row["family"], int(row["block_size"]) if row["own_depth"] else 0


def studies(trials: pd.DataFrame) -> Iterator[tuple[Study, pd.DataFrame]]:
    sizes = trials.block_size.where(trials.own_depth.eq(True), 0)
    for (model, family, size), some in trials.groupby([trials.model, trials.family, sizes], sort=False):
        yield (model, family, int(size)), some


@dataclass(frozen=True)
class Costs:
    """Each array is indexed by the number of drafts. A batch's are of all its sequences."""

    phases: dict[str, NDArray[Any]]  # seconds, which add up to the round's
    experts: NDArray[Any]  # distinct, per layer; 0 where they are not counted
    wait_s: NDArray[Any]  # for streamed experts; the phases include it
    errors: NDArray[Any]  # standard ones of the round's time, relative to it
    warning: str | None  # if the machine was busy

    @property
    def seconds(self) -> NDArray[Any]:
        return np.asarray(sum(self.phases.values()))

    @property
    def draft_s(self) -> NDArray[Any]:
        return self.phases["draft"]

    @property
    def depth(self) -> int:
        return len(self.experts) - 1

    def predict(self, rounds: Rounds) -> tuple[float | None, Interval]:
        """The time that plain decoding takes for those rounds' tokens, over the time that the rounds take.

        Its interval has the error of the calibration, and the spread of acceptance over prompts.
        """
        if not len(rounds.drafted) or rounds.drafted.max() > self.depth:
            return None, None
        seconds, tokens = self.seconds[rounds.drafted], np.bincount(rounds.prompts, rounds.accepted + 1)
        spent, by_size = np.bincount(rounds.prompts, seconds), np.bincount(rounds.drafted, seconds, self.depth + 1)
        speedup = tokens.sum() * self.seconds[0] / (spent.sum() + rounds.dropped * self.draft_s[-1] / self.depth)
        weights = by_size / spent.sum() - (np.arange(self.depth + 1) == 0)
        of_prompts = pooled_error(tokens, spent) * spent.sum() / tokens.sum()
        error = np.sqrt(np.square(weights * self.errors).sum() + of_prompts**2)
        return float(speedup), interval_around(speedup, error, int(np.count_nonzero(spent)))

    def break_even(self, drafts: int) -> float:
        """The acceptance rate at which a full round of that many drafts gains nothing."""
        return float((self.seconds[drafts] / self.seconds[0] - 1) / drafts)


def _by_size(sizes: NDArray[Any], values: NDArray[Any], most: int) -> NDArray[Any]:
    """Means. A size that no round had lies on the line through its neighbours."""
    present = np.unique(sizes)
    means = [values[sizes == size].mean() for size in present]
    slope, wanted = max(0, (means[-1] - means[0]) / present[-1]), np.arange(most + 1)
    return np.asarray(np.interp(wanted, present, means) + slope * np.maximum(0, wanted - present[-1]))


def busy_cores(trials: pd.DataFrame, column: str = "other_cores") -> float | None:
    """The cores that other work took, if that left too few for the trials' threads."""
    others = trials[column].astype(float)
    spare = (trials.cores.astype(float) - trials.threads.astype(float).fillna(1)).clip(lower=0)
    return float(others.mean()) if (others - spare).mean() > _SPARE_CORES else None


def _warning(calibrated: pd.DataFrame, stalled: float) -> str | None:
    column = "cost_other_cores" if calibrated.cost_other_cores.notna().any() else "other_cores"
    cause = f"{stalled:.0%} of the time went to stalls" if stalled > _MOST_STALLED else None
    cause = f"other work took {cores:.1f} cores" if (cores := busy_cores(calibrated, column)) else cause
    return cause and f"the machine was busy during the calibration ({cause}), so do not trust the prediction"


def _costs(calibrated: pd.DataFrame, sizes: NDArray[Any], most: int) -> Costs:
    def column(name: str) -> NDArray[Any]:
        lists = calibrated[f"cost_{name}"]
        return flat(lists.to_numpy(), float) if lists.notna().all() else 0.0 * sizes

    phases = {name: column(f"{name}_s") for name in PHASES[:-1]}
    phases["other"] = np.maximum(0, column("s") - sum(phases.values()))
    whole = pd.Series(sum(phases.values()))
    busy = whole - (wait_s := column("wait_s"))  # a long wait for the disk is no stall: some rounds miss far more
    clipped = busy.clip(upper=_STALL * busy.groupby(sizes).transform("median")) + wait_s
    scale = (clipped / whole).fillna(1).to_numpy()  # a stall is taken from all of its round's phases alike
    spread = (clipped / clipped.groupby(sizes).transform("mean")).groupby(sizes)
    errors = spread.std().fillna(spread.std().max()) / np.sqrt(spread.size())
    return Costs(
        {name: _by_size(sizes, scale * seconds, most) for name, seconds in phases.items()},
        _by_size(sizes, column("experts"), most),
        _by_size(sizes, wait_s, most),
        np.interp(np.arange(most + 1), errors.index, errors),
        _warning(calibrated, 1 - clipped.sum() / whole.sum()),
    )


def study_costs(trials: pd.DataFrame) -> dict[Study, Costs]:
    """For the studies whose calibration has both plain and speculative rounds."""
    found = {}
    for study, own in studies(trials[["model", "family", "block_size", "own_depth"]]):
        if not (has_costs := trials.cost_block[own.index].notna()).any():
            continue
        calibrated = trials.loc[own.index[has_costs]]
        sizes = flat(calibrated.cost_block.to_numpy()) - 1
        if 0 in sizes and sizes.max():
            asked = trials.tree_nodes[own.index].astype(float).fillna(own.block_size - 1).max()
            recorded = 0 if study[2] else trials.trace_depth[own.index].fillna(0).max()
            found[study] = _costs(calibrated, sizes, int(max(sizes.max(), asked, recorded)))
    return found
