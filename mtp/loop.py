"""The decode loop. Plain decoding is the case with no drafts, and one sequence is a batch of one."""

import operator
import time
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Array
from mtp_runtime.layers import Hidden
from mtp_runtime.state import Batch, State
from mtp_runtime.target import Target

from .judges import Judge, Verdict, score
from .sampling import Sampler
from .speculation import Context, DepthPolicy, Draft, Drafter, NonFiniteLogits, Round

PREFILL_CHUNK = 512


class OnDevice(Draft):
    """A draft whose token is a back end's array of one, which nothing reads before the verification."""


class _Pass(NamedTuple):
    """One sequence's part in a verification that has been started."""

    drafts: list[Draft]
    kept: int
    hidden: Hidden
    verdict: Verdict
    draft_s: float
    verify_s: float
    experts: int


class Snapshot(NamedTuple):
    """A sequence between rounds or chunks."""

    state: State
    drafter_state: State | None

    def allocations(self) -> dict[int, int]:
        return self.state.allocations() | (self.drafter_state.allocations() if self.drafter_state else {})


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
        self.failure: NonFiniteLogits | None = None  # it ends this sequence, and leaves the rest of a batch
        self._allowed, self._stops = 0, frozenset[int]()
        self._queued: _Pass | None = None
        self._tapped = frozenset(self.drafter.layers if self.drafter else ())
        if not self._tapped <= set(range(layers)):
            raise MtpError(f"the drafter's layers must be from 0 to {layers - 1}, not {set(self._tapped)}")

    @property
    def tokens(self) -> list[int]:
        return self._context.tokens

    @property
    def done(self) -> bool:
        return self._allowed <= 0 or self.tokens[-1] in self._stops or self.failure is not None

    def snapshot(self) -> Snapshot | None:
        """None with a drafter that must see every token."""
        if self.failure or (self.drafter and not self.drafter._skips_prefix):
            return None
        state = self.state.copy()
        self.target.ops.finish((), state.layers)
        return Snapshot(state, self.drafter._saved(self._context) if self.drafter else None)

    def restore(self, snapshot: Snapshot, prompt: Sequence[int]) -> None:
        """Before the prefill. The prompt must begin with the tokens that the snapshot had."""
        self.state = snapshot.state.copy()
        self._context.tokens = list(prompt[: self.state.length + 1])
        if self.drafter:
            self.drafter._restore(snapshot.drafter_state)

    def _show(self, hidden: Hidden, following: Sequence[int]) -> None:
        self._context.tokens += following
        if self.drafter:
            self._context._hidden = hidden
            self.drafter.observe(self._context)

    def prefill(self, prompt: Sequence[int], ends: Iterable[int]) -> Iterator[int]:
        """Consumes the prompt up to each of `ends` in turn, priming the drafter. The last gives the first new token."""
        ops = self.target.ops
        self._context.tokens = self.tokens or [prompt[0]]
        self.sampler.advance(prompt, answer=False)
        for start, end in pairwise([self.state.length, *ends]):
            hidden = self.target.forward(ops.tokens(prompt[start:end]), self.state, tapped=self._tapped)
            following = list(prompt[start + 1 : end + 1])
            if end == len(prompt):
                scores = score(self.target, hidden.rows(slice(-1, None)), [self.judge])
                following += self.judge(scores, ops.tokens(prompt[-1:]), ()).read()[1]
                if following[-1] < 0:
                    raise NonFiniteLogits("model")
            self._show(hidden, following)
            del hidden
            ops.settle(self.state.layers)
            if end == len(prompt):
                self._context._prefilling = False
                self.sampler.advance(following[-1:])
            yield end

    def allow(self, count: int, stops: Collection[int] = ()) -> None:
        """Up to that many more tokens, ending with the first that is in `stops`."""
        self._allowed, self._stops = count, frozenset(stops)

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

    def _block(self, last: Array) -> tuple[Array, list[Draft], int]:
        """The rows to verify, the drafts, and how many of them are among the rows."""
        ops = self.target.ops
        try:
            block, (drafts, kept) = last, self._draft(self._allowed)
        except NonFiniteLogits as error:
            self.failure = error
            return last, [], 0
        if kept:
            tokens = (d.token if isinstance(d, OnDevice) else ops.tokens([d.token]) for d in drafts[:kept])
            block = ops.join([last, *tokens])
            ops.start(block)  # the device drafts while Python builds the verification
        if self.synchronised:
            ops.finish([block])
        return block, drafts, kept

    @property
    def _timed(self) -> bool:
        return self.synchronised or not self.target.ops.lazy

    def _can_run_ahead(self, current: _Pass) -> bool:
        """Without drafts a round always keeps its one row, so the next can be queued before the host waits."""
        on_device = current.verdict.choices is not None and not current.drafts
        return self.policy._resting and on_device and not self._timed and self._allowed > 1

    def _finish(self, current: _Pass) -> Round:
        started = time.perf_counter()
        drafts, tokens = current.verdict.read()
        tokens = tokens[: next((i + 1 for i, token in enumerate(tokens) if token in self._stops), None)]
        if min(tokens + drafts) < 0:
            raise NonFiniteLogits("model" if min(tokens) < 0 else "head")
        self._allowed -= len(tokens)

        verified = time.perf_counter()
        if self._queued is None:
            self.state.commit(len(tokens))
        elif tokens[-1] in self._stops:
            self.state.commit(0)
        if self.synchronised:
            self.target.ops.finish((), self.state.layers)
        rolled_back = time.perf_counter()
        self.sampler.advance(tokens)
        self._show(current.hidden.rows(slice(len(tokens))), tokens)

        timed, read = self._timed, self.policy.reads_confidence
        return Round(
            tuple(drafts),
            tuple(tokens),
            dropped=tuple(d.token for d in current.drafts[current.kept :] if not isinstance(d, OnDevice)),
            confidences=tuple(draft.confidence for draft in current.drafts) if read else (),
            draft_s=current.draft_s + time.perf_counter() - rolled_back if timed or read else None,
            verify_s=current.verify_s + verified - started if timed else None,
            rollback_s=rolled_back - verified if timed else None,
            distinct_experts=None if self.target.ops.experts_read is None else current.experts,
        )


def _start(batch: Sequence[Decoding], lasts: Sequence[Array], drafting: bool) -> None:
    """One pass over the weights for all of them. Each is left with its part of it queued."""
    target, blocks, times = batch[0].target, [], [time.perf_counter()]
    for decoding, last in zip(batch, lasts, strict=True):
        blocks.append(decoding._block(last) if drafting else (last, [], 0))
        times.append(time.perf_counter())
    ops, alone = target.ops, len(batch) == 1
    rows = [slice(*pair) for pair in pairwise(accumulate((1 + kept for _, _, kept in blocks), initial=0))]
    experts_before, tapped = ops.experts_read or 0, frozenset().union(*(decoding._tapped for decoding in batch))
    tokens = blocks[0][0] if alone else ops.join([block for block, _, _ in blocks])
    hidden = target.forward(tokens, Batch([decoding.state for decoding in batch], rows), True, tapped)
    scores = score(target, hidden, [decoding.judge for decoding in batch])
    verdicts = [
        decoding.judge(scores if alone else scores.rows(own), block, drafts[:kept])
        for decoding, own, (block, drafts, kept) in zip(batch, rows, blocks, strict=True)
    ]
    shared = (time.perf_counter() - times[-1], (ops.experts_read or 0) - experts_before)
    for at, (decoding, (_, drafts, kept)) in enumerate(zip(batch, blocks, strict=True)):
        own = hidden if alone else hidden.rows(rows[at])
        decoding._queued = _Pass(drafts, kept, own, verdicts[at], times[at + 1] - times[at], *shared)


def advance(batch: Sequence[Decoding]) -> list[Round | None]:
    """A round for each sequence, none of which may be done. One whose `failure` is now set has None."""
    target, began, before = batch[0].target, time.perf_counter(), batch[0].target.traffic()
    if fresh := [decoding for decoding in batch if decoding._queued is None]:
        _start(fresh, [target.ops.tokens(decoding.tokens[-1:]) for decoding in fresh], drafting=True)
    passes = [decoding._queued for decoding in batch if decoding._queued]
    for decoding in batch:
        decoding._queued = None
    if all(decoding._can_run_ahead(current) for decoding, current in zip(batch, passes, strict=True)):
        for decoding in batch:
            decoding.state.commit(1)
        _start(batch, [current.verdict.choices for current in passes], drafting=False)

    rounds: list[Round | None] = [None] * len(batch)
    for at, decoding in enumerate(batch):
        try:
            rounds[at] = None if decoding.failure else decoding._finish(passes[at])
        except NonFiniteLogits as error:
            decoding.failure = error
    seconds, after = time.perf_counter() - began, target.traffic()
    wait_s = after.wait_s - before.wait_s if after and before else None
    for at, finished in enumerate(rounds):
        if finished:
            rounds[at] = finished = replace(finished, seconds=seconds, wait_s=wait_s, batch_size=len(batch))
            batch[at].policy.observe(finished)
    return rounds
