"""The rounds of many trials, pooled, and the acceptance figures that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp.speculation.acceptance import Acceptance

from .statistics import share_band


def flat(lists: Sequence[Any] | NDArray[Any], kind: type = int) -> NDArray[Any]:
    return np.concatenate([np.empty(0, kind), *lists]).astype(kind)


@dataclass(frozen=True)
class Rounds:
    drafted: NDArray[Any]
    accepted: NDArray[Any]
    prompts: NDArray[Any]  # each round's, numbered from 0
    dropped: int = 0  # drafts that were made and not verified

    @classmethod
    def of(cls, drafted: Any, accepted: Any, prompts: Any, dropped: int = 0) -> "Rounds":
        """From a list of rounds, and a prompt, for each trial."""
        numbers = np.unique(prompts, return_inverse=True)[1]
        return cls(flat(drafted), flat(accepted), np.repeat(numbers, list(map(len, drafted))), dropped)

    def clipped(self, depth: int) -> "Rounds":
        return Rounds(np.minimum(self.drafted, depth), np.minimum(self.accepted, depth), self.prompts)

    def _reaching(self, counts: NDArray[Any], depth: int) -> NDArray[Any]:
        """[prompt, i]: its rounds whose count is i or more, from 0 to `depth`."""
        size = (self.prompts.max(initial=-1) + 1, depth + 1)
        exactly = np.bincount(self.prompts * (depth + 1) + np.minimum(counts, depth), minlength=size[0] * size[1])
        return exactly.reshape(size)[:, ::-1].cumsum(1)[:, ::-1]

    def acceptance(self, depth: int) -> Acceptance:
        drafted, accepted = (self._reaching(n, depth).sum(0)[1:].tolist() for n in (self.drafted, self.accepted))
        return Acceptance(len(self.drafted), drafted, accepted)

    def figures(self, depth: int) -> dict[str, Any]:
        accepted, acceptance = self._reaching(self.accepted, depth), self.acceptance(depth)
        judged = self._reaching(np.minimum(self.drafted, self.accepted + 1), depth)[:, 1:]
        survival, survival_ci = share_band(accepted[:, 1:], np.broadcast_to(accepted[:, :1], judged.shape))
        conditional, conditional_ci = share_band(accepted[:, 1:], judged)
        curves = {"survival": survival, "survival_ci": survival_ci}
        curves |= {"conditional": conditional, "conditional_ci": conditional_ci}
        return {
            "rounds": acceptance.rounds,
            "drafting_rounds": int(np.count_nonzero(self.drafted)),
            "drafted": int(self.drafted.sum()),
            "accepted": int(self.accepted.sum()),
            "acceptance_rate": acceptance.rate,
            "acceptance_length": acceptance.length,
            **(curves if acceptance.rounds else {name: [] for name in curves}),
        }
