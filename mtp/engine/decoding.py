"""One sequence in the decode loop: its state, and its own part in each step of a round."""

import operator
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Array
from mtp_runtime.layers import Hidden
from mtp_runtime.state import State
from mtp_runtime.target import Target

from ..predictors import as_tokens
from ..speculation.contracts import Context, DepthPolicy, DeviceDraft, Draft, Drafter, NonFiniteLogits, Round
from ..speculation.sampling import Sampler
from .acceptors import Acceptor, Verdict, score


class Block(NamedTuple):
    """The rows that a round verifies for one sequence."""

    tokens: Array  # the last that was emitted, then the drafts'
    drafts: Sequence[Draft] = ()
    dropped: Sequence[Draft] = ()  # made after those, and not verified


@dataclass
class Verification:
    """One sequence's part in a pass of the target, which a lazy back end may still be computing."""

    block: Block
    hidden: Hidden
    verdict: Verdict
    experts: int | None  # distinct ones that the whole pass read
    drafted: Sequence[int] = ()  # these two are known once it has been accepted
    tokens: Sequence[int] = ()


class Snapshot(NamedTuple):
    """A sequence between rounds or chunks."""

    state: State
    of_drafter: Any


@dataclass(eq=False)
class Decoding:
    """One sequence. Between rounds, `state` has consumed everything but the last token emitted.

    An error in its own part of a round becomes its `failure`, which ends it and leaves the rest of a batch.
    """

    target: Target
    drafter: Drafter | None
    policy: DepthPolicy
    sampler: Sampler
    acceptor: Acceptor
    synchronised: bool = False  # waits after each phase, so that a lazy back end's can be timed

    def __post_init__(self) -> None:
        target, layers = self.target, len(self.target.config.recurrent)
        self.state = target.new_state()
        self.context = Context(target.ops, target.config.vocabulary, self.sampler, self.policy.reads_confidence)
        self.failure: Exception | None = None
        self.allowed, self._stops = 0, frozenset[int]()
        self.queued: Verification | None = None  # the next round's, if it has been started ahead
        self.timed = self.synchronised or not target.ops.lazy  # a clock around each phase means something
        self.tapped = frozenset(self.drafter.layers if self.drafter else ())
        if not self.tapped <= set(range(layers)):
            raise MtpError(f"the drafter's layers must be from 0 to {layers - 1}, not {set(self.tapped)}")

    @property
    def tokens(self) -> list[int]:
        return self.context.tokens

    @property
    def done(self) -> bool:
        return self.allowed <= 0 or self.tokens[-1] in self._stops or self.failure is not None

    def snapshot(self) -> Snapshot | None:
        """A copy that another sequence can start from, unless the drafter must see every token."""
        if self.failure or (self.drafter and not self.drafter.reuses_prefixes):
            return None
        state = self.state.copy()
        self.target.ops.finish((), state.layers)
        return Snapshot(state, self.drafter.save_prefix(self.context) if self.drafter else None)

    def restore(self, snapshot: Snapshot, prompt: Sequence[int]) -> None:
        """Starts from a snapshot, before the prefill. The prompt must begin with the tokens that it had."""
        self.state = snapshot.state.copy()
        self.context.tokens = list(prompt[: self.state.length + 1])
        if self.drafter:
            self.drafter.restore_prefix(snapshot.of_drafter)

    def _show(self, hidden: Hidden, following: Sequence[int]) -> None:
        self.context.tokens += following
        if self.drafter:
            self.context.rows = hidden
            self.drafter.observe(self.context)

    def prefill(
        self, prompt: Sequence[int], ends: Iterable[int], note: Callable[[Hidden, Sequence[int]], None] | None = None
    ) -> Iterator[int]:
        """Consumes the prompt up to each of `ends` in turn, priming the drafter. The last gives the first new token.

        `note` is shown each chunk's rows, and the prompt's tokens that follow them.
        """
        ops = self.target.ops
        self.context.tokens = self.tokens or [prompt[0]]
        self.sampler.advance(prompt, answer=False)
        for start, end in pairwise([self.state.length, *ends]):
            hidden = self.target.forward(ops.tokens(prompt[start:end]), self.state, tapped=self.tapped)
            following = list(prompt[start + 1 : end + 1])
            if note:
                note(hidden, following)
            if end == len(prompt):
                scores = score(self.target, hidden.rows(slice(-1, None)), [self.acceptor])
                following += self.acceptor(scores, ops.tokens(prompt[-1:]), ()).read()[1]
                if following[-1] < 0:
                    raise NonFiniteLogits("model")
            self._show(hidden, following)
            del hidden
            ops.settle(self.state.layers)
            if end == len(prompt):
                self.context.prefilling = False
                self.sampler.advance(following[-1:])
            yield end

    def allow(self, count: int, stops: Collection[int] = ()) -> None:
        """Allows that many more tokens, ending with the first that is in `stops`."""
        self.allowed, self._stops = count, frozenset(stops)

    def _checked(self, proposed: Any) -> Draft:
        if isinstance(proposed, DeviceDraft):
            return proposed
        draft = proposed if isinstance(proposed, Draft) else Draft(proposed)
        if not hasattr(draft.token, "__index__") or not 0 <= draft.token < self.context.vocabulary:
            last = self.context.vocabulary - 1
            raise MtpError(f"the drafter proposed {draft.token!r:.40}; it must propose token ids from 0 to {last}")
        if draft.distribution and not draft.distribution.probability(draft.token) > 0:
            raise MtpError(
                f"the drafter proposed {draft.token}, which its distribution lacks; draw with context.sample"
            )
        return Draft(operator.index(draft.token), min(1.0, max(0.0, float(draft.confidence))), draft.distribution)

    def _depth(self, drafts: Sequence[Draft]) -> int:
        wanted = self.policy.depth([draft.confidence for draft in drafts]) if self.drafter else 0
        # Only the last may be dropped: a confidence depends on the drafts before it, and dropping those for
        # what they are would bias sampling.
        return max(0, len(drafts) - 1, min(wanted, self.policy.most, self.allowed - 1))

    def _proposals(self) -> tuple[list[Draft], list[Draft]]:
        """The drafts to verify, and any that the policy dropped."""
        drafts: list[Draft] = []
        wanted, constraints = self._depth(drafts), self.sampler.constraints
        if self.drafter and wanted:
            proposals = self.drafter.propose(self.context, min(self.policy.most, self.allowed - 1))
            for proposed in proposals:
                drafts.append(self._checked(proposed))
                wanted = self._depth(drafts)
                if constraints and not constraints.permits([draft.token for draft in drafts]):
                    # One that was drawn by chance goes to the verifier, whose residual must make up for it.
                    wanted = min(wanted, len(drafts) - (drafts[-1].distribution is None))
                if wanted <= len(drafts):
                    break
            if isinstance(proposals, Generator):
                proposals.close()
        return drafts[:wanted], drafts[wanted:]

    def draft(self) -> Block:
        """The last token, and as many drafts after it as the policy wants."""
        ops = self.target.ops
        tokens = ops.tokens(self.tokens[-1:])
        try:
            drafts, dropped = self._proposals()
            if not drafts:
                return Block(tokens, drafts, dropped)
            joined = ops.join([tokens, *as_tokens(ops, [draft.token for draft in drafts])])
            ops.start(joined)  # the device drafts while Python builds the verification
            return Block(joined, drafts, dropped)
        except Exception as error:
            self.failure = error
            return Block(tokens)

    def will_rest(self) -> bool:
        """Whether the round after this one will have no drafts."""
        try:
            return self.policy.rests_next_round
        except Exception as error:
            self.failure = error
            return False

    def accept(self, verified: Verification) -> Sequence[int]:
        """The tokens to emit: the accepted drafts and one more, up to any stop token. None if it has failed."""
        if not self.failure:
            try:
                drafted, tokens = verified.verdict.read()
                tokens = tokens[: next((i + 1 for i, token in enumerate(tokens) if token in self._stops), None)]
                if min(tokens + drafted) < 0:
                    raise NonFiniteLogits("model" if min(tokens) < 0 else "head")
                verified.drafted, verified.tokens = drafted, tokens
            except Exception as error:
                self.failure = error
        return verified.tokens

    def emit(self, verified: Verification) -> None:
        """Adds the round's tokens to the sequence, and shows the drafter their rows."""
        if tokens := verified.tokens:
            self.allowed -= len(tokens)
            try:
                self.sampler.advance(tokens)
                self._show(verified.hidden.rows(slice(len(tokens))), tokens)
            except Exception as error:
                self.failure = error

    def conclude(self, verified: Verification, times: dict[str, Any]) -> Round | None:
        """The round's record, which the policy is shown. None if the sequence has failed."""
        if self.failure:
            return None
        ops, block, read = self.target.ops, verified.block, self.policy.reads_confidence
        finished = Round(
            tuple(verified.drafted),
            tuple(verified.tokens),
            dropped=tuple(
                ops.read_tokens(d.token)[0] if isinstance(d, DeviceDraft) else d.token for d in block.dropped
            ),
            confidences=tuple(draft.confidence for draft in (*block.drafts, *block.dropped)) if read else (),
            distinct_experts=verified.experts,
            **times,
        )
        try:
            self.policy.observe(finished)
        except Exception as error:
            self.failure = error
        return finished
