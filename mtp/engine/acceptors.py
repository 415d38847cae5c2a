"""A round's accepting step: from the target's scores to the tokens to emit, on the device or on the host."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Array
from mtp_kernels.weights import Floats
from mtp_runtime.layers import Hidden
from mtp_runtime.target import Target

from ..speculation.contracts import Draft, NonFiniteLogits, Targets, Verifier, parents_of
from ..speculation.paths import chain, longest_path, path_to
from ..speculation.sampling import Distribution, Sampler, softmax_weights
from ..speculation.verifiers import declared

_SCORED_AT_ONCE = 32  # rows of a prompt; each has a logit for every token
NO_TREES = "this verifier judges only chains; use coupled or rejection, or declare yours with takes_trees=True"


class Verdict(NamedTuple):
    """The outcome of a block. On a lazy back end, nothing has been read until `read` is called."""

    read: Callable[[], tuple[list[int], list[int]]]  # the drafts, and the tokens to emit
    choices: Array | None = None  # the target's tokens, if they are on the device and final


class Scores(NamedTuple):
    """What `lm_head` gave for some rows. Only what the pass's acceptors read is there."""

    choices: Array  # each row's best token, on the device; -1 where a logit is not finite
    logits: Any  # on the host
    on_device: Array | None = None  # the logits there

    def rows(self, rows: slice) -> "Scores":
        return Scores(*(None if each is None else each[rows] for each in self))


class Acceptor(Protocol):
    reads_choices: bool
    reads_logits: bool

    def __call__(self, scores: Scores, block: Array, drafts: Sequence[Draft]) -> Verdict:
        """Starts on a block. `block` is the last token and the drafts; `scores` has a row for each."""


def _reads_on_device(acceptor: Acceptor) -> bool:
    return bool(getattr(acceptor, "reads_on_device", False))  # only those that do need say so


def score(target: Target, hidden: Hidden, acceptors: Sequence[Acceptor]) -> Scores:
    """Scores the rows with one read of `lm_head`, for all those acceptors."""
    ops, reads_logits = target.ops, any(acceptor.reads_logits for acceptor in acceptors)
    if ops.sampler and any(map(_reads_on_device, acceptors)):
        held = target.device_logits(hidden)
        choices = ops.sampler.best(held) if any(acceptor.reads_choices for acceptor in acceptors) else None
        return Scores(choices, ops.read_floats(held) if reads_logits else None, held)
    if not reads_logits:
        return Scores(target.greedy(hidden), None)
    logits = target.logits(hidden)
    if not any(acceptor.reads_choices for acceptor in acceptors):
        return Scores(None, logits)
    return Scores(ops.tokens(np.where(np.isfinite(logits).all(-1), logits.argmax(-1), -1).tolist()), logits)


def matching(drafts: Sequence[int], choices: Sequence[int], parents: Sequence[int] = ()) -> list[int]:
    """The rows' choices, along the drafts that are the choice before them. By default the drafts are a chain."""
    parents = parents or chain(len(drafts))
    path = longest_path(parents, lambda index, depth: drafts[index] == choices[parents[index] + 1])
    return [choices[index + 1] for index in (-1, *path)]


class ArgmaxAcceptor:
    """Accepts the drafts that are the target's best tokens, which stay on the device."""

    reads_choices, reads_logits = True, False

    def __init__(self, target: Target) -> None:
        self._target = target

    def __call__(self, scores: Scores, block: Array, drafts: Sequence[Draft]) -> Verdict:
        ops, choices = self._target.ops, scores.choices
        outcome = ops.join([block[1:], choices]) if drafts else choices  # so that one host read has both
        ops.start(outcome)

        def read() -> tuple[list[int], list[int]]:
            ids = ops.read_tokens(outcome)
            drafted = ids[: len(drafts)]
            return drafted, matching(drafted, ids[len(drafts) :], parents_of(drafts))

        return Verdict(read, choices)


class SamplingAcceptor:
    """Reads the logits, and leaves the choice to a verifier."""

    reads_choices, reads_logits = False, True

    def __init__(self, target: Target, sampler: Sampler, verify: Verifier) -> None:
        self._target = target
        self._sampler = sampler
        self._verify = verify

    def __call__(self, scores: Scores, block: Array, drafts: Sequence[Draft]) -> Verdict:
        logits, drafted = scores.logits, self._target.ops.read_tokens(block)[1:]

        def read() -> tuple[list[int], list[int]]:
            whole = [
                Draft(token, draft.confidence, draft.distribution or Distribution.certain(token), draft.parent)
                for token, draft in zip(drafted, drafts, strict=True)
            ]
            if any(draft.parent is not None for draft in drafts) and not declared(self._verify, "takes_trees"):
                raise MtpError(NO_TREES)
            target = Targets(self._sampler, logits, whole)
            tokens = [int(token) for token in self._verify(whole, target, self._sampler.random)]
            accepted = path_to(tokens[:-1], drafted, parents_of(drafts))
            if len(accepted) != len(tokens) - 1 or not 0 <= tokens[-1] < logits.shape[1]:
                raise MtpError(f"the verifier returned {tokens}; it must return the accepted drafts and one more token")
            return drafted, tokens

        return Verdict(read)


class Logprobs(NamedTuple):
    """A token's log probability and its rivals', in the model's own distribution, before any sampling setting."""

    token: int
    logprob: float
    top: list[tuple[int, float]]

    @classmethod
    def of(cls, token: int, logits: Floats, top: int) -> "Logprobs":
        total = float(logits.max()) + float(np.log(softmax_weights(logits).sum(dtype=np.float64)))
        count = min(top, len(logits))
        best = sorted(np.argpartition(-logits, count - 1)[:count].tolist(), key=lambda t: (-logits[t], t))
        return cls(token, float(logits[token]) - total, [(other, float(logits[other]) - total) for other in best])


def prompt_logprobs(target: Target, hidden: Hidden, following: Sequence[int], top: int) -> Iterator[Logprobs]:
    """Those of the tokens that follow some rows of a prompt."""
    for start in range(0, len(following), _SCORED_AT_ONCE):
        tokens = following[start : start + _SCORED_AT_ONCE]
        logits = target.logits(hidden.rows(slice(start, start + len(tokens))))
        if not np.isfinite(logits).all():
            raise NonFiniteLogits("model")
        yield from (Logprobs.of(token, row, top) for token, row in zip(tokens, logits, strict=True))


class LogprobAcceptor:
    """Another acceptor, noting the log probability of each token that it emits, and of the best few."""

    reads_logits = True

    def __init__(self, acceptor: Acceptor, top: int, notes: list[Logprobs]) -> None:
        self.reads_choices, self.reads_on_device = acceptor.reads_choices, _reads_on_device(acceptor)
        self._acceptor, self._top, self._notes = acceptor, top, notes

    def __call__(self, scores: Scores, block: Array, drafts: Sequence[Draft]) -> Verdict:
        verdict = self._acceptor(scores, block, drafts)

        def read() -> tuple[list[int], list[int]]:
            drafted, tokens = verdict.read()
            for token, index in zip(tokens, (-1, *path_to(tokens[:-1], drafted, parents_of(drafts))), strict=False):
                if token >= 0:
                    self._notes.append(Logprobs.of(token, scores.logits[index + 1], self._top))
            return drafted, tokens

        return Verdict(read)
