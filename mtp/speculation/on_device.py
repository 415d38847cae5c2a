"""A sequence's sampling on its back end's device, with the host's settings and chance."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.ops import Array, Ids, Ops

from ..predictors import as_tokens
from .sampling import Distribution, Sampler, SharedNoise


class DeviceDistribution(Distribution):
    """A row of weights on the device. They are read only if its ids or probabilities are asked for."""

    weights: Array
    _ops: Ops

    def __init__(self, ops: Ops, weights: Array) -> None:
        vars(self).update(_ops=ops, weights=weights)  # a distribution is frozen

    @cached_property
    def _row(self) -> NDArray[np.floating]:
        return np.asarray(self._ops.read_floats(self.weights)[0])

    @cached_property
    def ids(self) -> Ids:
        return np.flatnonzero(self._row).astype(np.int32)

    @cached_property
    def probabilities(self) -> NDArray[np.floating]:
        return np.asarray(self._row[self.ids] / self._row.sum())


class DeviceSampling:
    """It takes rows of logits, of which the last follows all the drafts in `after`, and each before it one fewer."""

    def __init__(self, ops: Ops, sampler: Sampler) -> None:
        assert ops.sampler and not sampler.constraints
        self._ops, self._sampler, self.steps = ops, sampler, ops.sampler

    def _unknown(self, after: Sequence[Any]) -> list[Any]:
        """The tokens that the sampler has not been told of."""
        return [*after] if self._sampler.ahead is None else [self._sampler.ahead, *after]

    def _penalized(self, logits: Array, after: Sequence[Any]) -> Array:
        ops, sampler = self._ops, self._sampler
        if not sampler.settings.penalizes:
            return logits
        tokens = ops.join(as_tokens(ops, self._unknown(after)) or [ops.tokens([])])
        return self.steps.penalized(logits, sampler.settings.penalties, *sampler.repeats(), tokens)

    def weights(self, logits: Array, after: Sequence[Any]) -> Array:
        return self.steps.weights(self._penalized(logits, after), self._sampler.settings.filters)

    def weights_of(self, distribution: Distribution) -> Array:
        if isinstance(distribution, DeviceDistribution):
            return distribution.weights
        return self.steps.spread(distribution.ids, distribution.probabilities, self._sampler.vocabulary)

    def draw(self, logits: Array, after: Sequence[Any]) -> tuple[Array, Distribution | None]:
        """Each row's token, and what the first was drawn from, if by chance. Without shared noise it takes one row."""
        if not self._sampler.settings.temperature:
            return self.steps.best(self._penalized(logits, after)), None
        weights, random = self.weights(logits, after), self._sampler.random
        if isinstance(random, SharedNoise):
            end = random.position + len(self._unknown(after)) + 1
            tokens = self.steps.race(weights, list(map(random.keys, range(end - len(logits), end))))
        else:
            tokens = self.steps.draw(weights, random.uniform())
        return tokens, DeviceDistribution(self._ops, weights)
