"""The decode loop. Plain decoding is the case with no drafts."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mtp_kernels.ops import Array
from mtp_runtime.layers import Hidden
from mtp_runtime.target import Target

from .speculation import DepthPolicy, Drafter, Round, Verifier, verify_greedily

PREFILL_CHUNK = 512


class NonFiniteLogits(ArithmeticError):
    """Its argument says whose: "model" or "head"."""


class _Pass(NamedTuple):
    """A verification that has been started. On a lazy back end, none of it has been read."""

    drafts: int
    hidden: Hidden
    choices: Array
    outcome: Array  # the drafts, then the choices: one host read
    draft_s: float
    verify_s: float
    experts: int


@dataclass
class Decoding:
    """One sequence. Between rounds, `state` has consumed everything but the last token emitted."""

    target: Target
    drafter: Drafter | None
    policy: DepthPolicy
    verify: Verifier = verify_greedily

    def __post_init__(self) -> None:
        self.state = self.target.new_state()

    def prefill(self, prompt: Sequence[int], chunk: int = PREFILL_CHUNK) -> int:
        """Consumes the prompt, primes the drafter with all of it, and returns the first new token."""
        ops = self.target.ops
        for start in range(0, len(prompt), chunk):
            hidden = self.target.forward(ops.tokens(prompt[start : start + chunk]), self.state)
            following = list(prompt[start + 1 : start + chunk + 1])
            if start + chunk >= len(prompt):
                following += ops.read_tokens(self.target.greedy(hidden.rows(slice(-1, None))))
                if following[-1] < 0:
                    raise NonFiniteLogits("model")
            if self.drafter:
                self.drafter.observe(hidden, ops.tokens(following))
            ops.settle([*self.state.layers, *(self.drafter.states if self.drafter else ())])
        return following[-1]

    def _start(self, last: Array, allowed: int) -> _Pass:
        ops, began = self.target.ops, time.perf_counter()
        block, depth = last, min(self.policy.depth(), allowed - 1)
        if self.drafter and depth > 0:
            block = ops.join([last, self.drafter.propose(depth)])
            ops.start(block)  # the device drafts while Python builds the verification
        drafted, experts_before = time.perf_counter(), ops.experts_read or 0
        hidden = self.target.forward(block, self.state, speculative=True)
        choices = self.target.greedy(hidden)
        outcome = ops.join([block[1:], choices]) if len(block) > 1 else choices
        ops.start(outcome)
        times = (drafted - began, time.perf_counter() - drafted)
        return _Pass(len(block) - 1, hidden, choices, outcome, *times, (ops.experts_read or 0) - experts_before)

    def rounds(self, first: int, allowed: int, stops: Collection[int] = ()) -> Iterator[Round]:
        """Emits up to `allowed` tokens after `first`, ending with the first that is in `stops`."""
        ops, last = self.target.ops, first
        queued: _Pass | None = None
        while allowed > 0 and last not in stops:
            current = queued or self._start(ops.tokens([last]), allowed)
            queued = None
            if ops.lazy and self.drafter is None and allowed > 1:
                # Without drafts a round keeps its one row whatever it holds, so the next can be
                # queued before the host waits for this one.
                self.state.commit(1)
                queued = self._start(current.choices, allowed - 1)

            outcome = ops.read_tokens(current.outcome)
            drafts = outcome[: current.drafts]
            tokens = self.verify(drafts, outcome[current.drafts :])
            tokens = tokens[: next((i + 1 for i, token in enumerate(tokens) if token in stops), None)]
            if min(tokens + drafts) < 0:
                raise NonFiniteLogits("model" if min(tokens) < 0 else "head")
            last, allowed = tokens[-1], allowed - len(tokens)

            verified = time.perf_counter()
            if queued is None:
                self.state.commit(len(tokens))
            elif last in stops:
                self.state.commit(0)
            rolled_back = time.perf_counter()
            if self.drafter:
                self.drafter.observe(current.hidden.rows(slice(len(tokens))), ops.tokens(tokens))
            draft_s = current.draft_s + time.perf_counter() - rolled_back
            costs = (
                draft_s,
                current.verify_s,
                rolled_back - verified,
                None if ops.experts_read is None else current.experts,
            )
            finished = Round(tuple(drafts), tuple(tokens)) if ops.lazy else Round(tuple(drafts), tuple(tokens), *costs)
            self.policy.observe(finished)
            yield finished
