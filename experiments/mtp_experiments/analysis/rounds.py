"""The rounds of many trials, pooled, and the acceptance figures that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp.speculation.acceptance import Acceptance

from .statistics import by_prompt, pooled, share_band


def flat(lists: Sequence[Any] | NDArray[Any], kind: type = int) -> NDArray[Any]:
    return np.concatenate([np.empty(0, kind), *lists]).astype(kind)


def listed(column: Any) -> NDArray[np.bool_]:
    """Which cells of a column hold a list, where the rest are null."""
    return np.array([hasattr(cell, "__len__") for cell in column], bool)


@dataclass(frozen=True)
class Counts:
    """Totals for each prompt. None is what a server did not report."""

    rounds: NDArray[Any]
    drafted: NDArray[Any]
    accepted: NDArray[Any]
    drafting_rounds: int | None
    accepted_at: NDArray[Any] | None  # [prompt, depth]
    judged_at: NDArray[Any] | None  # rounds with a draft at that depth whose ancestors were all accepted

    def figures(self, depth: int) -> dict[str, Any]:
        rate, rate_ci = pooled(self.accepted, self.drafted, 0, 1)
        extra, extra_ci = pooled(self.accepted, self.rounds, 0, depth)
        curves: dict[str, Any] = {name: [] for name in ("survival", "survival_ci", "conditional", "conditional_ci")}
        if self.accepted_at is not None and self.rounds.sum():
            rounds = np.broadcast_to(self.rounds[:, None], self.accepted_at.shape)
            curves["survival"], curves["survival_ci"] = share_band(self.accepted_at, rounds)
            if self.judged_at is not None:
                curves["conditional"], curves["conditional_ci"] = share_band(self.accepted_at, self.judged_at)
        return {
            "rounds": int(self.rounds.sum()),
            "drafting_rounds": self.drafting_rounds,
            "drafted": int(self.drafted.sum()),
            "accepted": int(self.accepted.sum()),
            "acceptance_rate": rate,
            "acceptance_rate_ci": rate_ci,
            "acceptance_length": None if extra is None else 1 + extra,
            "acceptance_length_ci": [1 + bound for bound in extra_ci] if extra_ci and depth else None,
            **curves,
        }


@dataclass(frozen=True)
class Rounds:
    drafted: NDArray[Any]
    accepted: NDArray[Any]
    prompts: NDArray[Any]  # each round's, numbered from 0
    dropped: int = 0  # drafts that were made and not verified
    judged: NDArray[Any] | None = None  # as `Round.judged`; None for chains

    @classmethod
    def of(cls, drafted: Any, accepted: Any, prompts: Any, dropped: int = 0, judged: Any = ()) -> "Rounds":
        """From a list of rounds, and a prompt, for each trial."""
        numbers, told = np.unique(prompts, return_inverse=True)[1], listed(judged)
        depths = None
        if told.any():
            trials = zip(told, judged, drafted, accepted, strict=True)
            depths = flat([own if known else np.minimum(d, np.add(a, 1)) for known, own, d, a in trials])
        return cls(flat(drafted), flat(accepted), np.repeat(numbers, list(map(len, drafted))), dropped, depths)

    def clipped(self, depth: int) -> "Rounds":
        """Chains, cut short."""
        return Rounds(np.minimum(self.drafted, depth), np.minimum(self.accepted, depth), self.prompts)

    def _reaching(self, counts: NDArray[Any], depth: int) -> NDArray[Any]:
        """[prompt, i]: its rounds whose count is more than i."""
        size = (self.prompts.max(initial=-1) + 1, depth + 1)
        exactly = np.bincount(self.prompts * (depth + 1) + np.minimum(counts, depth), minlength=size[0] * size[1])
        return exactly.reshape(size)[:, ::-1].cumsum(1)[:, ::-1][:, 1:]

    def acceptance(self, depth: int) -> Acceptance:
        """Of chains."""
        drafted, accepted = (self._reaching(n, depth).sum(0).tolist() for n in (self.drafted, self.accepted))
        return Acceptance(len(self.drafted), drafted, accepted)

    def figures(self, depth: int) -> dict[str, Any]:
        judged = np.minimum(self.drafted, self.accepted + 1) if self.judged is None else self.judged
        rounds, drafted, accepted = (np.bincount(self.prompts, n) for n in (None, self.drafted, self.accepted))
        curves = self._reaching(self.accepted, depth), self._reaching(judged, depth)
        return Counts(rounds, drafted, accepted, int(np.count_nonzero(self.drafted)), *curves).figures(depth)


def rounds_of(trials: Any) -> Rounds:
    drafted, accepted, judged = (np.asarray(trials[f"round_{name}"]) for name in ("drafted", "accepted", "judged"))
    return Rounds.of(drafted, accepted, np.asarray(trials["prompt_index"]), int(np.sum(trials["dropped"])), judged)


def _reported(trials: Any, depth: int) -> dict[str, Any]:
    """The figures of a server that gives only totals, from the trials for which it did."""
    known = np.isfinite(np.asarray(trials["drafted"], float))
    own = {name: np.asarray(trials[name])[known] for name in ("prompt_index", "drafting_rounds", "accepted_at")}
    totals = (np.asarray(trials[name], float)[known] for name in ("rounds", "drafted", "accepted"))
    rounds, drafted, accepted = by_prompt(own["prompt_index"], *totals)
    drafting, accepted_at = own["drafting_rounds"].astype(float).sum(), None
    if known.any() and depth and listed(own["accepted_at"]).all():
        padded = np.array([[*counts, *[0] * depth][:depth] for counts in own["accepted_at"]])
        accepted_at = np.array(by_prompt(own["prompt_index"], *padded.T)).T
    counts = Counts(rounds, drafted, accepted, None if np.isnan(drafting) else int(drafting), accepted_at, None)
    unknown = {} if known.any() else dict.fromkeys(("rounds", "drafting_rounds", "drafted", "accepted"))
    return counts.figures(depth) | unknown


def acceptance_figures(trials: Any, depth: int) -> dict[str, Any]:
    """Of one arm's trials, as a frame or as columns."""
    is_served = np.isfinite(np.asarray(trials["completion_tokens"], float)).any()
    has_rounds = all(map(len, trials["round_drafted"]))
    return _reported(trials, depth) if is_served and not has_rounds else rounds_of(trials).figures(depth)
