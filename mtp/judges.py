"""From a verification pass to the tokens that it emits: on the device for argmax, else on the host."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Array
from mtp_runtime.layers import Hidden
from mtp_runtime.target import Target

from .sampling import Distribution, Sampler
from .speculation import Draft, NonFiniteLogits, Verifier


class Verdict(NamedTuple):
    """On a lazy back end, nothing has been read until `read` is called."""

    read: Callable[[], tuple[list[int], list[int]]]  # the drafts, and the tokens to emit
    choices: Array | None = None  # the target's tokens, if they are on the device and final


class Judge(Protocol):
    def __call__(self, hidden: Hidden, block: Array, drafts: Sequence[Draft]) -> Verdict:
        """`block` is the last token and the drafts; `hidden` has a row for each."""


def matching(drafts: Sequence[int], choices: Sequence[int]) -> list[int]:
    """The choices up to the first that is not its draft."""
    accepted = next((i for i, draft in enumerate(drafts) if draft != choices[i]), len(drafts))
    return list(choices[: accepted + 1])


class ArgmaxJudge:
    def __init__(self, target: Target) -> None:
        self._target = target

    def __call__(self, hidden: Hidden, block: Array, drafts: Sequence[Draft]) -> Verdict:
        ops, choices = self._target.ops, self._target.greedy(hidden)
        outcome = ops.join([block[1:], choices]) if drafts else choices  # so that one host read has both
        ops.start(outcome)

        def read() -> tuple[list[int], list[int]]:
            ids = ops.read_tokens(outcome)
            drafted = ids[: len(drafts)]
            return drafted, matching(drafted, ids[len(drafts) :])

        return Verdict(read, choices)


class SamplingJudge:
    def __init__(self, target: Target, sampler: Sampler, verify: Verifier) -> None:
        self._target = target
        self._sampler = sampler
        self._verify = verify

    def __call__(self, hidden: Hidden, block: Array, drafts: Sequence[Draft]) -> Verdict:
        logits, drafted = self._target.logits(hidden), self._target.ops.read_tokens(block)[1:]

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
