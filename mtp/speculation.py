"""The three roles in a round, and the simplest verifier and depth policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from mtp_kernels.ops import Array
from mtp_runtime.layers import Hidden


@dataclass(frozen=True)
class Round:
    """One pass of the target. Every metric derives from these."""

    drafts: tuple[int, ...]
    tokens: tuple[int, ...]  # emitted: the accepted drafts, then one token of the target's own
    # Null on a lazy back end, where a timer measures nothing and a count would need a host read.
    draft_s: float | None = None
    verify_s: float | None = None
    rollback_s: float | None = None
    distinct_experts: int | None = None  # read by the verification, summed over layers

    @property
    def accepted(self) -> int:
        return len(self.tokens) - 1


class Drafter(Protocol):
    """Serves one sequence."""

    @property
    def states(self) -> Sequence[Any]:
        """Its layers' states, which a lazy back end evaluates after each prefill chunk."""

    def observe(self, hidden: Hidden, following: Array) -> None:
        """The target's hidden states for newly committed rows, and the token that followed each."""

    def propose(self, count: int) -> Array:
        """Up to `count` tokens to follow the last one observed."""


class Verifier(Protocol):
    def __call__(self, drafts: Sequence[int], choices: Sequence[int]) -> list[int]:
        """The tokens to emit. `choices[i]` is the target's own token after i drafts."""


class DepthPolicy(Protocol):
    def depth(self) -> int:
        """Drafts wanted in the next round, which may be 0."""

    def observe(self, finished: Round) -> None: ...


def verify_greedily(drafts: Sequence[int], choices: Sequence[int]) -> list[int]:
    accepted = next((i for i, draft in enumerate(drafts) if draft != choices[i]), len(drafts))
    return list(choices[: accepted + 1])


@dataclass(frozen=True)
class FixedDepth:
    drafts: int

    def depth(self) -> int:
        return self.drafts

    def observe(self, finished: Round) -> None:
        pass
