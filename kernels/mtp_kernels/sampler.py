"""The contract for sampling on a back end's own device, where the host need not wait for the logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Array = Any  # as in `ops`


class Filters(NamedTuple):
    """Which tokens may be drawn, and how likely they are. Ties at a cut are kept."""

    scale: float  # of the logits
    most: int  # tokens; 0 for any number
    share: float  # of their probability, which the likeliest of them must reach
    floor: float  # of a token's probability over the likeliest's


class Penalties(NamedTuple):
    divisor: float  # of a positive logit whose token has been seen; it multiplies a negative one
    once: float  # taken from the logit of a token in the answer
    each: float  # taken for each time that it is there


class Walk(Protocol):
    def __call__(self, target: Array, drafted: Array, drafts: Array, uniforms: Sequence[float]) -> Array:
        """Verifies a chain, from the target's weights and the drafter's, with one more uniform than drafts.

        It gives three numbers: the drafts accepted, the token after them, and the uniforms that it used.
        """


class DeviceSampler(Protocol):
    """Weights are float32 [rows, vocabulary], in proportion to probabilities. A row of broken logits gives token -1."""

    @property
    def rejection(self) -> Walk: ...

    @property
    def block(self) -> Walk: ...

    def penalized(
        self, logits: Array, penalties: Penalties, seen: NDArray[np.intp], answered: NDArray[np.int32], after: Array
    ) -> Array:
        """The logits with their penalties. `answered` counts each of the tokens `seen` in the answer.

        The last row also follows all the tokens of `after`, and each row before it, one fewer.
        """

    def widened(self, ids: Array | None, logits: Array, vocabulary: int) -> Array:
        """A row of logits for those ids, or else for the first tokens, as one for all. The rest are never drawn."""

    def best(self, logits: Array) -> Array: ...

    def weights(self, logits: Array, filters: Filters) -> Array: ...

    def spread(self, ids: NDArray[np.int32], probabilities: NDArray[np.floating], vocabulary: int) -> Array:
        """One row of weights, from the host."""

    def race(self, weights: Array, keys: Sequence[tuple[int, int]]) -> Array:
        """Each row's winner of an exponential race, whose noise is `draws.hashed_uniforms` with that row's keys."""

    def draw(self, weights: Array, uniform: float) -> Array:
        """One row's token, by inverting its cumulative weights."""
