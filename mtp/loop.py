"""The decode loop. Plain decoding is the case with no drafts."""

import operator
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Array
from mtp_runtime.layers import Hidden
from mtp_runtime.target import Target

from .judges import Judge, Verdict
from .sampling import Sampler
from .speculation import Context, DepthPolicy, Draft, Drafter, NonFiniteLogits, Round

PREFILL_CHUNK = 512


class OnDevice(Draft):
    """A draft whose token is a back end's array of one, which nothing reads before the verification."""


class _Pass(NamedTuple):
    """A verification that has been started."""

    drafts: list[Draft]
    kept: int
    hidden: Hidden
    verdict: Verdict
    draft_s: float
    verify_s: float
    experts: int


@dataclass
class Decoding:
    """One sequence. Between rounds, `state` has consumed everything but the last token emitted."""

    target: Target
    drafter: Drafter | None
    policy: DepthPolicy
    sampler: Sampler
    judge: Judge
    synchronised: bool = False  # waits after each phase, so that a lazy back end's can be timed

    def __post_init__(self) -> None:
        target, layers = self.target, len(self.target.config.recurrent)
        self.state = target.new_state()
        self._context = Context(target.ops, target.config.vocabulary, self.sampler, self.policy.reads_confidence)
        self._tapped = frozenset(self.drafter.layers if self.drafter else ())
        if not self._tapped <= set(range(layers)):
            raise MtpError(f"the drafter's layers must be from 0 to {layers - 1}, not {set(self._tapped)}")

    def _show(self, hidden: Hidden, following: Sequence[int]) -> None:
        self._context.tokens += following
        if self.drafter:
            self._context._hidden = hidden
            self.drafter.observe(self._context)

    def prefill(self, prompt: Sequence[int], chunk: int = PREFILL_CHUNK) -> int:
        """Consumes the prompt, primes the drafter with all of it, and returns the first new token."""
        ops = self.target.ops
        self._context.tokens.append(prompt[0])
        self.sampler.advance(prompt, answer=False)
        for start in range(0, len(prompt), chunk):
            hidden = self.target.forward(ops.tokens(prompt[start : start + chunk]), self.state, tapped=self._tapped)
            following = list(prompt[start + 1 : start + chunk + 1])
            if start + chunk >= len(prompt):
                following += self.judge(hidden.rows(slice(-1, None)), ops.tokens(prompt[-1:]), ()).read()[1]
                if following[-1] < 0:
                    raise NonFiniteLogits("model")
            self._show(hidden, following)
            ops.settle(self.state.layers)
        self._context._prefilling = False
        self.sampler.advance(following[-1:])
        return following[-1]

    def _checked(self, proposed: Any) -> Draft:
        if isinstance(proposed, OnDevice):
            return proposed
        draft = proposed if isinstance(proposed, Draft) else Draft(proposed)
        if not hasattr(draft.token, "__index__") or not 0 <= draft.token < self._context.vocabulary:
            last = self._context.vocabulary - 1
            raise MtpError(f"the drafter proposed {draft.token!r:.40}; it must propose token ids from 0 to {last}")
        if draft.distribution and not draft.distribution.probability(draft.token) > 0:
            raise MtpError(
                f"the drafter proposed {draft.token}, which its distribution lacks; draw with context.sample"
            )
        return Draft(operator.index(draft.token), min(1.0, max(0.0, float(draft.confidence))), draft.distribution)

    def _depth(self, drafts: Sequence[Draft], allowed: int) -> int:
        wanted = self.policy.depth([draft.confidence for draft in drafts]) if self.drafter else 0
        # Only the last may be dropped: a confidence depends on the drafts before it, and dropping those for
        # what they are would bias sampling.
        return max(0, len(drafts) - 1, min(wanted, self.policy.most, allowed - 1))

    def _draft(self, allowed: int) -> tuple[list[Draft], int]:
        """The drafts, and how many of them to verify."""
        drafts: list[Draft] = []
        wanted = self._depth(drafts, allowed)
        if self.drafter and wanted:
            proposals = self.drafter.propose(self._context, min(self.policy.most, allowed - 1))
            for proposed in proposals:
                drafts.append(self._checked(proposed))
                if (wanted := self._depth(drafts, allowed)) <= len(drafts):
                    break
            if isinstance(proposals, Generator):
                proposals.close()
        return drafts, min(wanted, len(drafts))

    def _start(self, last: Array, allowed: int, drafting: bool = True) -> _Pass:
        ops, began = self.target.ops, time.perf_counter()
        block, (drafts, kept) = last, self._draft(allowed) if drafting else ([], 0)
        if kept:
            tokens = (d.token if isinstance(d, OnDevice) else ops.tokens([d.token]) for d in drafts[:kept])
            block = ops.join([last, *tokens])
            ops.start(block)  # the device drafts while Python builds the verification
        if self.synchronised:
            ops.finish([block])
        drafted, experts_before = time.perf_counter(), ops.experts_read or 0
        hidden = self.target.forward(block, self.state, speculative=True, tapped=self._tapped)
        verdict = self.judge(hidden, block, drafts[:kept])
        times = (drafted - began, time.perf_counter() - drafted)
        return _Pass(drafts, kept, hidden, verdict, *times, (ops.experts_read or 0) - experts_before)

    def rounds(self, first: int, allowed: int, stops: Collection[int] = ()) -> Iterator[Round]:
        """Emits up to `allowed` tokens after `first`, ending with the first that is in `stops`."""
        ops, last = self.target.ops, first
        timed = self.synchronised or not ops.lazy
        queued: _Pass | None = None
        while allowed > 0 and last not in stops:
            began = time.perf_counter()
            current = queued or self._start(ops.tokens([last]), allowed)
            queued, choices = None, current.verdict.choices
            if self.policy._resting and not (timed or current.drafts or choices is None or allowed == 1):
                # Without drafts a round keeps its one row whatever it holds, so the next can be
                # queued before the host waits for this one.
                self.state.commit(1)
                queued = self._start(choices, allowed - 1, drafting=False)

            started = time.perf_counter()
            drafts, tokens = current.verdict.read()
            tokens = tokens[: next((i + 1 for i, token in enumerate(tokens) if token in stops), None)]
            if min(tokens + drafts) < 0:
                raise NonFiniteLogits("model" if min(tokens) < 0 else "head")
            last, allowed = tokens[-1], allowed - len(tokens)

            verified = time.perf_counter()
            if queued is None:
                self.state.commit(len(tokens))
            elif last in stops:
                self.state.commit(0)
            if self.synchronised:
                ops.finish((), self.state.layers)
            rolled_back = time.perf_counter()
            self.sampler.advance(tokens)
            self._show(current.hidden.rows(slice(len(tokens))), tokens)

            ended, read = time.perf_counter(), self.policy.reads_confidence
            finished = Round(
                tuple(drafts),
                tuple(tokens),
                ended - began,
                dropped=tuple(d.token for d in current.drafts[current.kept :] if not isinstance(d, OnDevice)),
                confidences=tuple(draft.confidence for draft in current.drafts) if read else (),
                draft_s=current.draft_s + ended - rolled_back if timed or read else None,
                verify_s=current.verify_s + verified - started if timed else None,
                rollback_s=rolled_back - verified if timed else None,
                distinct_experts=None if ops.experts_read is None else current.experts,
            )
            self.policy.observe(finished)
            yield finished
