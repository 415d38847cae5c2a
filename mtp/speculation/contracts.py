"""The three roles in a round: drafter, verifier and depth policy. Researchers subclass these."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mtp_kernels.errors import MtpError as MtpError
from mtp_kernels.ops import Ids, Ops
from mtp_kernels.trees import lineages
from mtp_kernels.weights import Floats
from mtp_runtime.layers import Hidden
from mtp_runtime.routing import Routing as Routing
from mtp_runtime.state import State

from ..model import Model
from ..predictors import Path, Prediction
from .on_device import DeviceSampling
from .paths import chain, path_to
from .sampling import Distribution, Randomness, Sampler, all_ids, softmax_weights


class NonFiniteLogits(ArithmeticError):
    """Logits that hold a NaN or an infinity. Its argument says whose: "model" or "head"."""


@dataclass(frozen=True)
class Round:
    """One pass of the target. Every metric derives from these."""

    drafts: tuple[int, ...]
    tokens: tuple[int, ...]  # emitted: the accepted drafts, then one token of the target's own
    seconds: float = 0.0
    dropped: tuple[int, ...] = ()  # drafted after `drafts`, but not verified, as the policy thought better of it
    confidences: tuple[float, ...] = ()  # of the drafts and the dropped ones, if the policy reads them
    # Null on a lazy back end, where a timer measures nothing and a count would need a host read.
    draft_s: float | None = None
    verify_s: float | None = None
    rollback_s: float | None = None
    distinct_experts: int | None = None  # read by the verification, summed over layers
    wait_s: float | None = None  # for streamed experts; it is part of the times above
    batch_size: int = 1  # the sequences in the pass; they share `seconds`, `verify_s`, the experts and the wait
    parents: tuple[int, ...] = ()  # of the drafts, if they branch
    steady: bool = True  # if not, it has no drafts, and is at an end of a run of passes that a lazy back end overlaps
    routing: Routing | None = None  # of its first token and every draft, if it is recorded or the policy reads it

    @property
    def accepted(self) -> int:
        return len(self.tokens) - 1

    @property
    def depths(self) -> Sequence[int]:
        """Each draft's place after the last token, from 1."""
        return list(map(len, lineages(self.parents))) if self.parents else range(1, len(self.drafts) + 1)

    @property
    def depth(self) -> int:
        return max(self.depths, default=0)

    @property
    def path(self) -> tuple[int, ...]:
        """The indices of the accepted drafts."""
        return path_to(self.tokens[:-1], self.drafts, self.parents or chain(len(self.drafts)))

    @property
    def judged(self) -> int:
        """The depths at which a draft had only accepted ancestors."""
        return self.accepted + ((-1, *self.path)[-1] in (self.parents or chain(len(self.drafts))))


class _Guess(NamedTuple):
    token: int  # `Context.choose` may leave it on the device; pass that on as it is
    # From 0 to 1. Under sampling it must not depend on which token was drawn, as a policy may drop the draft for it.
    confidence: float = 1.0
    distribution: Distribution | None = None  # what it was drawn from; None if no chance was involved


class Draft(_Guess):
    """A guess at the token after its parent: the index of one of the round's earlier drafts, or -1 for the last token.

    By default it follows the draft before it. It unpacks as its first three fields.
    """

    parent: int | None = None

    def __new__(
        cls, token: int, confidence: float = 1.0, distribution: Distribution | None = None, parent: int | None = None
    ) -> Self:
        draft = super().__new__(cls, token, confidence, distribution)
        draft.parent = parent
        return draft

    def _replace(self, **changes: Any) -> Self:
        fields: dict[str, Any] = self._asdict() | {"parent": self.parent} | changes
        return type(self)(**fields)


def parents_of(drafts: Sequence[Draft]) -> list[int]:
    return [index - 1 if draft.parent is None else draft.parent for index, draft in enumerate(drafts)]


class DeviceDraft(Draft):
    """A draft whose token is a back end's array of one, which nothing reads before the verification."""


class Context:
    """What a drafter sees of its sequence."""

    def __init__(self, ops: Ops, vocabulary: int, sampler: Sampler, reads_confidence: bool, layers: int = 0) -> None:
        self.tokens: list[int] = []  # the prompt and the answer so far; read it, never change it
        self.vocabulary = vocabulary
        self.prefilling = True  # the rows that are being observed are the prompt's
        self.rows = Hidden(None, None)  # the newly committed ones, on the device, for a `Predictor`
        self.state: State  # the target's, which has consumed all of `tokens` but the last; only a copy may be run
        self.tree_nodes: int | None = None  # the request's: if it is set, a tree is wanted
        self.reads_routing = False  # the policy does, so a drafter with experts should record them
        self.depth = 0  # that this round's drafts may reach
        self.least_extended = 0.0  # the path confidence below which the policy wants a draft to have no children
        self._ops, self._layers = ops, layers
        self._sampler = sampler
        self._only_argmax = sampler.is_argmax and not reads_confidence  # so no logits need be read
        stays = ops.sampler and not (reads_confidence or sampler.constraints)
        self._on_device = DeviceSampling(ops, sampler) if stays else None

    def hidden(self, layer: int | None = None) -> Floats:
        """The target's newly committed rows. The last one led to `tokens[-1]`.

        By default they are what `lm_head` reads; for one of the drafter's `layers`, the residual stream after it.
        """
        tap = None if layer is None else self.rows.taps.get(layer + self._layers * (layer < 0))
        if layer is not None and tap is None:
            raise MtpError(f"the drafter asked for layer {layer}; list it in the drafter's `layers`")
        return self._ops.read_floats(self.rows.normed if tap is None else tap.residual)

    def sample(self, logits: ArrayLike, after: Sequence[int] = (), ids: ArrayLike | None = None) -> Draft:
        """Chooses a draft as the target would: with the request's settings, constraints and, if coupled, its noise.

        Args:
            logits: One for each token, or for each of `ids`, which ascend.
            after: This round's earlier drafts.
        """
        return next(self.alternatives(logits, after, ids))

    def _candidates(self, logits: ArrayLike, after: Sequence[int], ids: ArrayLike | None) -> tuple[Ids, Floats]:
        known = None if ids is None else np.asarray(ids, np.int32)
        scores, candidates = np.asarray(logits, np.float32), all_ids(self.vocabulary) if known is None else known
        if scores.shape != candidates.shape or not scores.size or (known is not None and (np.diff(known) <= 0).any()):
            raise MtpError(f"a drafter must give {len(candidates)} logits in one row, for ids that ascend")
        if not np.isfinite(scores.max()):
            raise NonFiniteLogits("head")
        return self._sampler.candidates(scores, after, known)

    def alternatives(
        self, logits: ArrayLike, after: Sequence[int] = (), ids: ArrayLike | None = None
    ) -> Iterator[Draft]:
        """Siblings for a tree, most confident first: `sample`'s draft, then its choice among the rest, and so on."""
        sampler, (candidates, scores) = self._sampler, self._candidates(logits, after, ids)
        if not sampler.settings.temperature:
            weights = softmax_weights(scores)
            total, best = float(weights.sum()), scores.argmax()
            while weights[best]:
                yield Draft(int(candidates[best]), float(weights[best]) / total)
                weights[best] = 0
                best = weights.argmax()
            return
        left = sampler.settings.distribution(candidates, scores)
        ranked = left.probabilities.copy()  # the nth draft's confidence is the nth of these, whichever token it is
        while ranked[best := ranked.argmax()]:
            token = sampler.random.draw(left, len(after))
            yield Draft(token, float(ranked[best]), left)
            ranked[best], rest = 0, np.where(left.ids == token, 0, left.probabilities)
            left = Distribution(left.ids, rest / (rest.sum() or 1))

    def choose(self, prediction: Prediction, after: Sequence[int] = ()) -> Draft:
        """As `sample`, from a `Predictor`. A draft whose confidence nobody reads may stay on the device."""
        if self._only_argmax:
            return DeviceDraft(prediction.best())
        if self._on_device and prediction.on_device:
            whole = self._on_device.steps.widened(*prediction.on_device(), self.vocabulary)
            token, distribution = self._on_device.draw(whole, after)
            return DeviceDraft(token, distribution=distribution)
        ids, logits = prediction.logits()
        return self.sample(logits, after, ids)


class Drafter:
    """Guesses the next tokens. One is made for each sequence, from the model."""

    layers: Sequence[int] = ()  # the target's layers whose output `context.hidden(layer)` should give
    needs_head = False  # a model without an MTP head is then refused
    takes_draft_model = False  # it is made as `Drafter(model, draft_model)`
    reuses_prefixes = False  # it need not observe the tokens of a prefix that it is restored to
    drafts_are_prefixes = True  # its drafts at a small block size are the first of those at a larger one

    def __init__(self, model: Model) -> None:
        self.model = model

    def observe(self, context: Context) -> None:
        """Called after each chunk of the prompt and after each round."""

    def propose(self, context: Context, count: int) -> Iterable[int | Draft]:
        """Up to `count` tokens to follow `context.tokens`. A generator is closed once enough are drawn.

        They form a chain, unless they name parents. One deeper than `context.depth` is left out, and ends a chain.
        """
        raise NotImplementedError

    def routing(self, after: Path) -> Routing | None:
        """Its own experts, if it has any, in the row that made this round's draft after those."""
        return None

    def save_prefix(self, context: Context) -> Any:
        """What it needs to go on from here in another sequence, if it reuses prefixes."""
        return None

    def restore_prefix(self, saved: Any) -> None:
        """Takes up what `save_prefix` gave, which it must not change."""


@dataclass
class ExpertView:
    """What a policy can know of the experts while a round is drafted. The lists grow with each draft."""

    model: Model
    tokens: Sequence[int]  # as `Context.tokens`; the last has not been routed yet
    committed: Routing  # of the tokens before the last that are new since the last view; at first, the prompt's
    cached: NDArray[np.bool_] | None  # [layers that have experts, experts]: those in slots, if they are streamed
    drafts: list[int] = field(default_factory=list)
    drafters_routing: list[Routing | None] = field(default_factory=list)  # of the row that made each draft


class DepthPolicy:
    """Chooses how many drafts a round verifies. One is made for each sequence, from the most that it may have.

    With `tree_nodes`, a draft's confidence is its path's: the product of its own and its ancestors'.
    """

    reads_confidence = False  # on mlx, that costs a host read for each draft
    reads_routing = False  # it is shown `see` and each round's `routing`; it then reads confidences too
    outlasts_sequence = False  # one is kept with the model, and serves every sequence with the same settings
    least_extended = 0.0  # in a tree, a less confident draft need have no children

    def __init__(self, most: int) -> None:
        self.most = most

    def for_trees(self) -> "DepthPolicy":
        """The policy to use in its place with `tree_nodes`."""
        return self

    def see(self, experts: ExpertView) -> None:
        """Called before a round's first `depth`, if it reads routing."""

    def depth(self, confidences: Sequence[float]) -> int:
        """The drafts wanted, which may be 0. It is asked again after each draft, and may then drop that one."""
        return self.most

    def observe(self, finished: Round) -> None:
        """Called after each round."""

    @property
    def rests_next_round(self) -> bool:
        """Whether the round after this one will have no drafts, whatever this one brings. `mlx` then runs ahead."""
        return not self.most


class Targets:
    """What the target made of a block. Row 0 follows the last token, and row i the path to draft i - 1."""

    def __init__(self, sampler: Sampler, logits: Floats, drafts: Sequence[Draft]) -> None:
        self._sampler, self._logits = sampler, logits
        self._after = [(), *([drafts[index].token for index in path] for path in lineages(parents_of(drafts)))]
        self._known: dict[int, Distribution] = {}

    def __call__(self, row: int) -> Distribution:
        """The distribution that plain decoding would draw from. When greedy, it is certain of one token."""
        if row not in self._known:
            self._known[row] = self._sampler.distribution(self.logits(row), self._after[row])
        return self._known[row]

    def logits(self, row: int) -> Floats:
        """The model's own, before any setting. Do not change them."""
        logits: Floats = self._logits[row]
        if not np.isfinite(logits).all():
            raise NonFiniteLogits("model")
        return logits

    def soft(self, row: int) -> Distribution:
        """The same as calling it, except that when greedy it gives the distribution at temperature 1."""
        if self._sampler.settings.temperature:
            return self(row)
        ids, logits = self._sampler.candidates(self.logits(row), self._after[row])
        weights = softmax_weights(logits)
        return Distribution(ids, weights / weights.sum())


# From the drafts, the target's distributions and chance, to the tokens to emit: the accepted drafts and one more.
# Drafts always come with a distribution here.
Verifier = Callable[[Sequence[Draft], Targets, Randomness], list[int]]
