"""What drafters and policies keep from one sequence to the next, held apart so that every arm starts alike."""

import copy
from collections import Counter
from typing import Any

from mtp import DepthPolicy, Model

from ..planning.arms import Arm

Memory = dict[Any, Any]  # as `Model.lasting`


class Memories:
    """A policy learns the machine's costs, and stays with its arm. A drafter learns texts, so repeats start empty."""

    def __init__(self) -> None:
        self._policies: dict[Arm, Memory] = {}
        self._latest: dict[Arm, tuple[int, Memory]] = {}  # with its repeat
        self.trials = Counter[tuple[Arm, int]]()  # that each has seen

    def empty(self, arm: Arm) -> Memory:
        return {DepthPolicy: self._policies.setdefault(arm, {})}

    def of(self, arm: Arm, repeat: int) -> Memory:
        if arm not in self._latest or self._latest[arm][0] != repeat:
            self._latest[arm], self.trials[arm, repeat] = (repeat, self.empty(arm)), 0
        return self._latest[arm][1]


def drafters_copy(memory: Memory, model: Model) -> Memory:
    """A copy of the drafters' part, which may be taught without harm. The models are shared."""
    shared: dict[int, Any] = {id(each): each for each in (model, *model.draft_models.values())}
    return {owner: copy.deepcopy(kept, shared) for owner, kept in memory.items() if owner is not DepthPolicy}
