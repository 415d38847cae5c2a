"""The three roles in a round: drafter, verifier and depth policy. Researchers subclass these."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Ops
from mtp_kernels.weights import Floats
from mtp_runtime.layers import Hidden

from ..model import Model
from ..predictors import Prediction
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

    @property
    def accepted(self) -> int:
        return len(self.tokens) - 1


class Draft(NamedTuple):
    """A guess at the next token."""

    token: int  # `Context.choose` may leave it on the device; pass that on as it is
    # From 0 to 1. Under sampling it must not depend on which token was drawn, as a policy may drop the draft for it.
    confidence: float = 1.0
    distribution: Distribution | None = None  # what it was drawn from; None if no chance was involved


class DeviceDraft(Draft):
    """A draft whose token is a back end's array of one, which nothing reads before the verification."""


class Context:
    """What a drafter sees of its sequence."""

    def __init__(self, ops: Ops, vocabulary: int, sampler: Sampler, reads_confidence: bool) -> None:
        self.tokens: list[int] = []  # the prompt and the answer so far; read it, never change it
        self.vocabulary = vocabulary
        self.prefilling = True  # the rows that are being observed are the prompt's
        self.rows = Hidden(None, None)  # the newly committed ones, on the device, for a `Predictor`
        self._ops = ops
        self._sampler = sampler
        self._only_argmax = sampler.is_argmax and not reads_confidence  # so no logits need be read

    def hidden(self, layer: int | None = None) -> Floats:
        """The target's newly committed rows. The last one led to `tokens[-1]`.

        By default they are what `lm_head` reads; for one of the drafter's `layers`, the residual stream after it.
        """
        if layer is not None and layer not in self.rows.taps:
            raise MtpError(f"the drafter asked for layer {layer}; list it in the drafter's `layers`")
        return self._ops.read_floats(self.rows.normed if layer is None else self.rows.taps[layer].residual)

    def sample(self, logits: ArrayLike, after: Sequence[int] = (), ids: ArrayLike | None = None) -> Draft:
        """Chooses a draft as the target would: with the request's settings, constraints and, if coupled, its noise.

        Args:
            logits: One for each token, or for each of `ids`, which ascend.
            after: This round's earlier drafts.
        """
        sampler, known = self._sampler, None if ids is None else np.asarray(ids, np.int32)
        scores, candidates = np.asarray(logits, np.float32), all_ids(self.vocabulary) if known is None else known
        if scores.shape != candidates.shape or not scores.size or (known is not None and (np.diff(known) <= 0).any()):
            raise MtpError(f"a drafter must give {len(candidates)} logits in one row, for ids that ascend")
        if not np.isfinite(scores.max()):
            raise NonFiniteLogits("head")
        candidates, scores = sampler.candidates(scores, after, known)
        distribution = sampler.settings.distribution(candidates, scores)
        if not sampler.settings.temperature:
            return Draft(int(distribution.ids[0]), 1 / float(softmax_weights(scores).sum()))
        token = sampler.random.draw(distribution, len(after))
        return Draft(token, float(distribution.probabilities.max()), distribution)

    def choose(self, prediction: Prediction, after: Sequence[int] = ()) -> Draft:
        """As `sample`, from a `Predictor`. A greedy draft whose confidence nobody reads stays on the device."""
        if self._only_argmax:
            return DeviceDraft(prediction.best())
        ids, logits = prediction.logits()
        return self.sample(logits, after, ids)


class Drafter:
    """Guesses the next tokens. One is made for each sequence, from the model."""

    layers: Sequence[int] = ()  # the target's layers whose output `context.hidden(layer)` should give
    needs_head = False  # a model without an MTP head is then refused
    takes_draft_model = False  # it is made as `Drafter(model, draft_model)`
    reuses_prefixes = False  # it need not observe the tokens of a prefix that it is restored to

    def __init__(self, model: Model) -> None:
        self.model = model

    def observe(self, context: Context) -> None:
        """Called after each chunk of the prompt and after each round."""

    def propose(self, context: Context, count: int) -> Iterable[int | Draft]:
        """Up to `count` tokens to follow `context.tokens`. A generator is closed once enough are drawn."""
        raise NotImplementedError

    def save_prefix(self, context: Context) -> Any:
        """What it needs to go on from here in another sequence, if it reuses prefixes."""
        return None

    def restore_prefix(self, saved: Any) -> None:
        """Takes up what `save_prefix` gave, which it must not change."""


class DepthPolicy:
    """Chooses how many drafts a round verifies. One is made for each sequence, from the block size's drafts."""

    reads_confidence = False  # on mlx, that costs a host read for each draft
    outlasts_sequence = False  # one is kept with the model, and serves every sequence with the same settings

    def __init__(self, most: int) -> None:
        self.most = most

    def depth(self, confidences: Sequence[float]) -> int:
        """The drafts wanted, which may be 0. It is asked again after each draft, and may then drop that one."""
        return self.most

    def observe(self, finished: Round) -> None:
        """Called after each round."""

    @property
    def rests_next_round(self) -> bool:
        """Whether the round after this one will have no drafts, whatever this one brings. `mlx` then runs ahead."""
        return not self.most


# From the drafts, the target's distribution after each number of them, and chance, to the tokens to emit:
# the accepted drafts and one more. Drafts always come with a distribution here.
Verifier = Callable[[Sequence[Draft], Callable[[int], Distribution], Randomness], list[int]]
