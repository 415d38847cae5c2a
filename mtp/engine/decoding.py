"""One sequence in the decode loop: its state, and its own part in each step of a round."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Array
from mtp_kernels.trees import Tree, tree_of
from mtp_runtime.layers import Hidden
from mtp_runtime.routing import Routes, Steering
from mtp_runtime.state import State
from mtp_runtime.target import Target
from mtp_runtime.vision.rows import ImageFeed

from ..predictors import as_tokens
from ..speculation.contracts import (
    Context,
    DepthPolicy,
    DeviceDraft,
    Draft,
    Drafter,
    NonFiniteLogits,
    Round,
    parents_of,
)
from ..speculation.paths import path_to
from ..speculation.policies import BatchAware
from ..speculation.sampling import Sampler
from .acceptors import Acceptor, Verdict, score
from .expert_views import ExpertViews
from .proposals import Proposals


class Block(NamedTuple):
    """The rows that a round verifies for one sequence."""

    tokens: Array  # the last that was emitted, then the drafts'
    drafts: Sequence[Draft] = ()
    dropped: Sequence[Draft] = ()  # made after those, and not verified
    confidences: Sequence[float] = ()  # of both, as the policy saw them
    tree: Tree | None = None  # of the rows, if they branch


@dataclass
class Verification:
    """One sequence's part in a pass of the target, which a lazy back end may still be computing."""

    block: Block
    hidden: Hidden
    verdict: Verdict
    experts: int | None  # distinct ones that the whole pass read
    routes: Routes | None
    drafted: Sequence[int] = ()  # these two are known once it has been accepted
    tokens: Sequence[int] = ()

    @property
    def path(self) -> Sequence[int]:
        """The rows that led to the tokens to emit."""
        if not (self.block.tree and self.tokens):
            return range(len(self.tokens))
        return [0, *(index + 1 for index in path_to(self.tokens[:-1], self.drafted, parents_of(self.block.drafts)))]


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
    tree_nodes: int | None = None
    deepest: int | None = None  # of drafts; by default, as many as the policy may have
    steering: Steering = field(default_factory=Steering)
    views: ExpertViews | None = None  # for a policy that reads routing
    feed: ImageFeed = field(default_factory=ImageFeed)

    def __post_init__(self) -> None:
        target, layers = self.target, len(self.target.config.recurrent)
        self.reads_confidence = self.policy.reads_confidence or bool(self.views)
        self.context = Context(target.ops, target.config.vocabulary, self.sampler, self.reads_confidence, layers)
        self.context.tree_nodes, self.context.reads_routing = self.tree_nodes, bool(self.views)
        self._take(target.new_state())
        self.failure: Exception | None = None
        self.allowed, self._stops = 0, frozenset[int]()
        self.queued: Verification | None = None  # the next round's, if it has been started ahead
        self.timed = self.synchronised or not target.ops.lazy  # a clock around each phase means something
        wanted = set(self.drafter.layers if self.drafter else ())
        if not wanted <= set(range(-layers, layers)):
            raise MtpError(f"the drafter's layers must be from 0 to {layers - 1}, or -{layers} to -1, not {wanted}")
        self.tapped = frozenset(layer % layers for layer in wanted)

    def _take(self, state: State) -> None:
        self.state = self.context.state = state
        state.steering = self.steering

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
        if self.steering.budget and not self.context.prefilling:  # its rows are not those that the model would give
            return None
        state = self.state.copy()
        self.target.ops.finish((), state.layers)
        return Snapshot(state, self.drafter.save_prefix(self.context) if self.drafter else None)

    def restore(self, snapshot: Snapshot, prompt: Sequence[int]) -> None:
        """Starts from a snapshot, before the prefill. The prompt must begin with the tokens that it had."""
        self._take(snapshot.state.copy())
        self.context.tokens = list(prompt[: self.state.length + 1])
        if self.drafter:
            self.drafter.restore_prefix(snapshot.of_drafter)

    def _show(self, hidden: Hidden, following: Sequence[int]) -> None:
        self.context.tokens += following
        if self.drafter:
            self.context.rows = hidden._replace(state=self.state)
            self.drafter.observe(self.context)

    def prefill(
        self, prompt: Sequence[int], ends: Iterable[int], note: Callable[[Hidden, Sequence[int]], None] | None = None
    ) -> Iterator[int]:
        """Consumes the prompt up to each of `ends` in turn, priming the drafter. The last gives the first new token.

        `note` is shown each chunk's rows, and the prompt's tokens that follow them. While an image is being encoded,
        it yields the same count again.
        """
        ops = self.target.ops
        self.context.tokens = self.tokens or [prompt[0]]
        self.sampler.advance(prompt, answer=False)
        for start, end in pairwise([self.state.length, *ends]):
            yield from (start for _ in self.feed.encode(start, end))
            hidden = self.target.prefill(
                ops.tokens(prompt[start:end]), self.state, self.feed.rows(start, end), self.tapped
            )
            following = list(prompt[start + 1 : end + 1])
            if self.views and self.state.routes:
                self.views.commit(self.state.routes.read())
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
                self.feed.release()
                self.sampler.advance(following[-1:])
            yield end

    def allow(self, count: int, stops: Collection[int] = ()) -> None:
        """Allows that many more tokens, ending with the first that is in `stops`."""
        self.allowed, self._stops = count, frozenset(stops)

    def _proposals(self, sequences: int) -> Proposals:
        context, policy = self.context, self.policy
        if isinstance(policy, BatchAware):
            policy.expect(sequences)
        context.depth = min(self.deepest or policy.most, self.allowed - 1) if self.drafter else 0
        context.least_extended = policy.least_extended
        most = policy.most if self.tree_nodes and context.depth else min(policy.most, context.depth)
        if experts := self.views.take(self.tokens) if self.views and most else None:
            policy.see(experts)
        proposals = Proposals(context, policy, self.sampler.constraints, most, experts)
        if self.drafter:
            proposals.collect(self.drafter)
        return proposals

    def draft(self, sequences: int) -> Block:
        """The last token, and as many drafts after it as the policy wants in a batch of that many."""
        ops = self.target.ops
        tokens = ops.tokens(self.tokens[-1:])
        try:
            proposals = self._proposals(sequences)
            drafts, rows = proposals.kept, tokens
            if any(isinstance(draft, DeviceDraft) for draft in drafts):
                rows = ops.join([tokens, *as_tokens(ops, [draft.token for draft in drafts])])
                ops.start(rows)  # the device drafts while Python builds the verification
            elif drafts:
                rows = ops.tokens([self.tokens[-1], *(draft.token for draft in drafts)])
            tree = tree_of([-1, *(parent + 1 for parent in parents_of(drafts))])
            return Block(rows, drafts, proposals.dropped, proposals.confidences, tree)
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
        """The rows to keep, which give the accepted drafts and one more token, up to any stop. None if it failed."""
        if not self.failure:
            try:
                drafted, tokens = verified.verdict.read()
                tokens = tokens[: next((i + 1 for i, token in enumerate(tokens) if token in self._stops), None)]
                if min(tokens + drafted) < 0:
                    raise NonFiniteLogits("model" if min(tokens) < 0 else "head")
                verified.drafted, verified.tokens = drafted, tokens
            except Exception as error:
                self.failure = error
        return verified.path

    def emit(self, verified: Verification) -> None:
        """Adds the round's tokens to the sequence, and shows the drafter their rows."""
        if tokens := verified.tokens:
            self.allowed -= len(tokens)
            try:
                self.sampler.advance(tokens)
                rows = self.target.ops.tokens(verified.path) if verified.block.tree else slice(len(tokens))
                self._show(verified.hidden.rows(rows), tokens)
            except Exception as error:
                self.failure = error

    def conclude(self, verified: Verification, times: dict[str, Any]) -> Round | None:
        """The round's record, which the policy is shown. None if the sequence has failed."""
        if self.failure:
            return None
        ops, block, read = self.target.ops, verified.block, self.reads_confidence
        routing = verified.routes.read() if verified.routes else None
        if self.views and routing:
            self.views.commit(routing[list(verified.path)])
        finished = Round(
            tuple(verified.drafted),
            tuple(verified.tokens),
            dropped=tuple(
                ops.read_tokens(d.token)[0] if isinstance(d, DeviceDraft) else d.token for d in block.dropped
            ),
            confidences=tuple(block.confidences) if read else (),
            parents=tuple(parents_of(block.drafts)) if block.tree else (),
            distinct_experts=verified.experts,
            routing=routing,
            **times,
        )
        try:
            self.policy.observe(finished)
        except Exception as error:
            self.failure = error
        return finished
