"""From a verification pass to the tokens that it emits: on the device for argmax, else on the host."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Array
from mtp_runtime.layers import Hidden
from mtp_runtime.target import Target

from .sampling import Distribution, Sampler, softmax_weights
from .speculation import Draft, NonFiniteLogits, Verifier


class Verdict(NamedTuple):
    """On a lazy back end, nothing has been read until `read` is called."""

    read: Callable[[], tuple[list[int], list[int]]]  # the drafts, and the tokens to emit
    choices: Array | None = None  # the target's tokens, if they are on the device and final


class Scores(NamedTuple):
    """What `lm_head` gave for some rows. Only what the pass's judges read is there."""

    choices: Array  # each row's best token, on the device; -1 where a logit is not finite
    logits: Any  # on the host

    def rows(self, rows: slice) -> "Scores":
        return Scores(*(None if each is None else each[rows] for each in self))


class Judge(Protocol):
    reads_choices: bool
    reads_logits: bool

    def __call__(self, scores: Scores, block: Array, drafts: Sequence[Draft]) -> Verdict:
        """`block` is the last token and the drafts; `scores` has a row for each."""


def score(target: Target, hidden: Hidden, judges: Sequence[Judge]) -> Scores:
    """One read of `lm_head` for all of them."""
    if not any(judge.reads_logits for judge in judges):
        return Scores(target.greedy(hidden), None)
    logits = target.logits(hidden)
    if not any(judge.reads_choices for judge in judges):
        return Scores(None, logits)
    return Scores(target.ops.tokens(np.where(np.isfinite(logits).all(-1), logits.argmax(-1), -1).tolist()), logits)


def matching(drafts: Sequence[int], choices: Sequence[int]) -> list[int]:
    """The choices up to the first that is not its draft."""
    accepted = next((i for i, draft in enumerate(drafts) if draft != choices[i]), len(drafts))
    return list(choices[: accepted + 1])


class ArgmaxJudge:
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
            return drafted, matching(drafted, ids[len(drafts) :])

        return Verdict(read, choices)


class SamplingJudge:
    reads_choices, reads_logits = False, True

    def __init__(self, target: Target, sampler: Sampler, verify: Verifier) -> None:
        self._target = target
        self._sampler = sampler
        self._verify = verify

    def __call__(self, scores: Scores, block: Array, drafts: Sequence[Draft]) -> Verdict:
        logits, drafted = scores.logits, self._target.ops.read_tokens(block)[1:]

        @functools.cache
        def target(row: int) -> Distribution:
            if not np.isfinite(logits[row]).all():
                raise NonFiniteLogits("model")
            return self._sampler.distribution(logits[row], drafted[:row])

        def read() -> tuple[list[int], list[int]]:
            whole = [
                Draft(token, draft.confidence, draft.distribution or Distribution.certain(token))
                for token, draft in zip(drafted, drafts, strict=True)
            ]
            tokens = [int(token) for token in self._verify(whole, target, self._sampler.random)]
            if not tokens or tokens[:-1] != drafted[: len(tokens) - 1] or not 0 <= tokens[-1] < logits.shape[1]:
                raise MtpError(f"the verifier returned {tokens}; it must return the accepted drafts and one more token")
            return drafted, tokens

        return Verdict(read)


class Logprobs(NamedTuple):
    """Of the model's own distribution, before any sampling setting."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class LogprobJudge:
    """Another judge, noting the log probability of each token that it emits, and of the best few."""

    reads_logits = True

    def __init__(self, judge: Judge, top: int, notes: list[Logprobs]) -> None:
        self.reads_choices = judge.reads_choices
        self._judge, self._top, self._notes = judge, top, notes

    def __call__(self, scores: Scores, block: Array, drafts: Sequence[Draft]) -> Verdict:
        verdict = self._judge(scores, block, drafts)

        def read() -> tuple[list[int], list[int]]:
            drafted, tokens = verdict.read()
            for token, logits in zip(tokens, scores.logits, strict=False):
                if token >= 0:
                    total = float(logits.max() + np.log(softmax_weights(logits).sum(dtype=np.float64)))
                    count = min(self._top, len(logits))
                    best = sorted(np.argpartition(-logits, count - 1)[:count].tolist(), key=lambda t: (-logits[t], t))
                    top = [(other, float(logits[other]) - total) for other in best]
                    self._notes.append(Logprobs(token, float(logits[token]) - total, top))
            return drafted, tokens

        return Verdict(read)
