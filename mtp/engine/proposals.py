"""A round's drafting step: what a drafter proposes, checked, and cut to what the policy wants."""

import operator
from collections.abc import Generator
from typing import Any

from mtp_kernels.errors import MtpError

from ..predictors import Path
from ..speculation.constraints import Constraints
from ..speculation.contracts import Context, DepthPolicy, DeviceDraft, Draft, Drafter, ExpertView


def _checked(proposed: Any, index: int, vocabulary: int) -> Draft:
    if isinstance(proposed, DeviceDraft) and proposed.parent is None:
        return proposed
    draft = proposed if isinstance(proposed, Draft) else Draft(proposed)
    token = draft.token.item() if getattr(draft.token, "shape", None) == (1,) else draft.token  # type: ignore[attr-defined]
    if not hasattr(token, "__index__") or not 0 <= token < vocabulary:
        raise MtpError(f"the drafter proposed {token!r:.40}; it must propose token ids from 0 to {vocabulary - 1}")
    if draft.distribution and not draft.distribution.probability(token) > 0:
        raise MtpError(f"the drafter proposed {token}, which its distribution lacks; draw with context.sample")
    if draft.parent is not None and not (hasattr(draft.parent, "__index__") and -1 <= draft.parent < index):
        raise MtpError(f"draft {index} has the parent {draft.parent!r:.40}; give an earlier draft's index, or -1")
    return Draft(operator.index(token), min(1.0, max(0.0, float(draft.confidence))), draft.distribution, draft.parent)


class Proposals:
    """One round's drafts. Each has `parent` set only if it does not follow the draft before it."""

    def __init__(
        self,
        context: Context,
        policy: DepthPolicy,
        constraints: Constraints | None,
        most: int,
        experts: ExpertView | None = None,
    ) -> None:
        self._context, self._policy, self._constraints, self._most = context, policy, constraints, most
        self._made: list[Draft] = []
        self._experts = experts
        self._is_chain = True
        self.confidences: list[float] = []  # as the policy is shown them
        # The proposals that can have children, by their own numbers: each one's index, path and confidence.
        self._parents: dict[int, tuple[int, Path, float]] = {-1: (-1, (), 1.0)}
        self._wanted = self._ask() if most else 0

    @property
    def kept(self) -> list[Draft]:
        return self._made[: self._wanted]

    @property
    def dropped(self) -> list[Draft]:
        return self._made[self._wanted :]

    def _ask(self) -> int:
        # Only the last may be dropped: a confidence depends on the drafts before it, and dropping those for
        # what they are would bias sampling.
        return max(0, len(self._made) - 1, min(self._policy.depth(list(self.confidences)), self._most))

    def _add(self, number: int, draft: Draft, drafter: Drafter) -> None:
        """Takes a draft in, unless it is too deep or follows one that is."""
        self._is_chain &= draft.parent is None
        if (found := self._parents.get(number - 1 if draft.parent is None else draft.parent)) is None:
            if self._is_chain:  # so all that it has left are too deep
                self._wanted = len(self._made)
            return
        (parent, before, chance), index = found, len(self._made)
        path, chance = (*before, draft.token), chance * draft.confidence
        is_ruled_out = self._constraints is not None and not self._constraints.permits(path)
        # One that was drawn by chance goes to the verifier, whose residual must make up for it.
        is_useless = is_ruled_out and draft.distribution is None
        if is_useless and not self._is_chain:
            return
        self._made.append(draft if self._is_chain else draft._replace(parent=None if parent == index - 1 else parent))
        self.confidences.append(chance if self._context.tree_nodes else draft.confidence)
        if self._experts:
            self._experts.drafts.append(draft.token)
            self._experts.drafters_routing.append(drafter.routing(before))
        self._wanted = self._ask()
        if len(path) < self._context.depth and not is_ruled_out:
            self._parents[number] = (index, path, chance)
        elif is_ruled_out and self._is_chain:
            self._wanted = min(self._wanted, len(self._made) - is_useless)

    def collect(self, drafter: Drafter) -> None:
        if not self._wanted:
            return
        proposals = drafter.propose(self._context, self._most)
        for number, proposed in zip(range(self._most), proposals, strict=False):
            self._add(number, _checked(proposed, number, self._context.vocabulary), drafter)
            if self._wanted <= len(self._made):
                break
        if isinstance(proposals, Generator):
            proposals.close()
