"""From logits to the distribution that a token is drawn from, and the two sources of chance."""

import hashlib
import struct
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from mtp_kernels import draws
from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Array, Ids
from mtp_kernels.sampler import Filters, Penalties
from mtp_kernels.weights import Floats

from ..settings import SAMPLING, record_class, resolved
from .constraints import Constraints

_FEW = 4096  # tokens; any more are quicker to leave in place, with zeros between them, than to gather


@dataclass(frozen=True)
class Distribution:
    """Probabilities that add up to 1, for some token ids, which it puts in ascending order."""

    ids: Ids
    probabilities: NDArray[np.floating]

    def __post_init__(self) -> None:
        ids, probabilities = np.asarray(self.ids), np.asarray(self.probabilities)
        if ids.ndim != 1 or not ids.size or ids.shape != probabilities.shape:
            raise MtpError("a distribution needs a list of token ids, and a probability for each")
        if (ids[1:] < ids[:-1]).any():
            ids, probabilities = np.sort(ids), probabilities[np.argsort(ids)]
        object.__setattr__(self, "ids", ids)
        object.__setattr__(self, "probabilities", probabilities)

    @classmethod
    def certain(cls, token: int) -> "Distribution":
        return cls(np.array([token], np.int32), np.ones(1))

    def probability(self, token: int) -> float:
        return float(self.at(np.array([token], self.ids.dtype))[0])

    def at(self, ids: Ids) -> NDArray[np.floating]:
        if ids is self.ids:
            return self.probabilities
        places = np.minimum(np.searchsorted(self.ids, ids), len(self.ids) - 1)
        return np.where(self.ids[places] == ids, self.probabilities[places], 0)


@cache
def all_ids(count: int) -> Ids:
    ids = np.arange(count, dtype=np.int32)
    ids.flags.writeable = False
    return ids


@dataclass(frozen=True)
class Sampling(record_class(SAMPLING)):  # type: ignore[misc]
    """The sampling settings, applied in transformers' order: penalties, temperature, top-k, top-p, min-p.

    Ties at a cut are kept.
    """

    def __post_init__(self) -> None:
        resolved(SAMPLING, vars(self))

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def is_argmax(self) -> bool:
        return not self.temperature and not self.penalizes

    @property
    def filters(self) -> Filters:
        return Filters(1 / max(self.temperature, 1e-30), self.top_k, self.top_p, self.min_p)

    @property
    def penalties(self) -> Penalties:
        return Penalties(self.repetition_penalty, self.presence_penalty, self.frequency_penalty)

    def penalized(self, logits: Floats, seen: NDArray[np.bool_], answered: NDArray[np.int32]) -> Floats:
        """The logits with their penalties. `answered` counts each token in the answer."""
        logits, repeats = logits.copy(), np.flatnonzero(seen)
        before = logits[repeats]
        logits[repeats] = np.where(before > 0, before / self.repetition_penalty, before * self.repetition_penalty)
        given = repeats[answered[repeats] > 0]
        logits[given] -= (self.presence_penalty + self.frequency_penalty * answered[given]).astype(np.float32)
        return logits

    def distribution(self, ids: Ids, logits: Floats) -> Distribution:
        if not self.temperature:
            return Distribution.certain(ids[logits.argmax()])
        if 0 < self.top_k < len(ids):
            ids, logits = _at_least(np.partition(logits, -self.top_k)[-self.top_k], ids, logits)
        weights = softmax_weights(logits, self.temperature)
        if floor := max(self.min_p, draws.nucleus_floor(weights, self.top_p) if self.top_p < 1 else 0):
            kept = weights >= floor
            if np.count_nonzero(kept) > _FEW:
                weights *= kept
            else:
                ids, weights = _at_least(floor, ids, weights)
        weights /= weights.sum()
        return Distribution(ids, weights)


def softmax_weights(logits: Floats, temperature: float = 1) -> Floats:
    """The softmax, scaled so that its largest is 1."""
    return draws.softmax_weights(logits, 1 / max(temperature, 1e-30))


def _at_least(least: float, ids: Ids, values: Floats) -> tuple[Ids, Floats]:
    kept = np.flatnonzero(values >= least)
    return ids[kept], values[kept]


class Randomness(Protocol):
    shared: bool  # a draw's noise depends on its position alone

    def draw(self, distribution: Distribution, row: int) -> int:
        """A token for the place that follows `row` drafts of this round."""

    def uniform(self) -> float: ...


class Stream:
    """Independent draws. How many a round takes depends on its drafts, so the text does too."""

    shared = False

    def __init__(self, seed: int) -> None:
        self.position = 0  # in the sequence, of the round's first new token
        self._generator = np.random.default_rng(seed)
        self._coming: deque[float] = deque()

    def uniform(self) -> float:
        return self._coming.popleft() if self._coming else self._generator.random()

    def coming(self, count: int) -> list[float]:
        """What `uniform` will give next, for a device that learns only later how many it needs."""
        self._coming += self._generator.random(max(0, count - len(self._coming))).tolist()
        return list(self._coming)[:count]

    def draw(self, distribution: Distribution, row: int) -> int:
        totals = np.cumsum(distribution.probabilities, dtype=np.float64)
        return int(distribution.ids[np.searchsorted(totals, self.uniform() * totals[-1], "right")])


class SharedNoise(Stream):
    """An exponential race (the Gumbel-max trick), whose noise is a hash of the seed, position and token id."""

    shared = True

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._seed = seed

    def keys(self, position: int) -> tuple[int, int]:
        return struct.unpack("<2I", hashlib.blake2b(b"%d %d" % (self._seed, position), digest_size=8).digest())

    def _uniforms(self, ids: Ids, position: int) -> Floats:
        return draws.hashed_uniforms(ids.astype(np.int32, copy=False), *self.keys(position))

    def draw(self, distribution: Distribution, row: int) -> int:
        ids, probabilities = distribution.ids, distribution.probabilities
        if len(ids) == 1:
            return int(ids[0])
        uniforms = self._uniforms(ids, self.position + row)

        def scores(places: Any) -> Any:
            # -log(1 - u) keeps all 32 bits where the noise is small, which is where a rare token wins.
            return probabilities[places] / -np.log1p(-uniforms[places])

        bounds = probabilities / uniforms  # the noise is never less than u, so few tokens can beat the leader
        contenders = np.flatnonzero(bounds >= 0.999 * scores(bounds.argmax()))
        return int(ids[contenders[scores(contenders).argmax()]])


class Sampler:
    """One sequence's settings, chance, penalized tokens and constraints."""

    def __init__(self, settings: Sampling, random: Stream, vocabulary: int) -> None:
        self.settings = settings
        self.random = random
        self.constraints: Constraints | None = None
        self.ahead: Array | None = None  # the next token, if a pass is queued on it while it is still on the device
        self.vocabulary = vocabulary
        self._seen = np.zeros(vocabulary if settings.penalizes else 0, bool)
        self._answered = np.zeros(len(self._seen), np.int32)

    @property
    def is_argmax(self) -> bool:
        return self.settings.is_argmax and not self.constraints

    def advance(self, tokens: Sequence[int], answer: bool = True) -> None:
        self.random.position += len(tokens)
        self.ahead = None
        if self.constraints and answer:
            self.constraints.advance(tokens)
        if self.settings.penalizes:
            self._seen[list(tokens)] = True
            np.add.at(self._answered, list(tokens), answer)

    def repeats(self) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
        """The tokens that have been seen, and how often each is in the answer."""
        seen = np.flatnonzero(self._seen)
        return seen, self._answered[seen]

    def penalized(self, logits: Floats, after: Sequence[int], ids: Ids | None = None) -> Floats:
        """The logits with their penalties, as if the drafts in `after` had been emitted."""
        if not self.settings.penalizes:
            return logits
        seen, answered = self._seen.copy(), self._answered.copy()
        drafts = [np.asarray(token).item() for token in after]  # one may be on the device
        seen[drafts] = True
        np.add.at(answered, drafts, 1)
        return self.settings.penalized(logits, *((seen, answered) if ids is None else (seen[ids], answered[ids])))

    def candidates(self, logits: Floats, after: Sequence[int], ids: Ids | None = None) -> tuple[Ids, Floats]:
        """The ids that may follow the drafts in `after`, and their logits with bias and penalties."""
        listed = all_ids(self.vocabulary) if ids is None else ids
        if not self.constraints:
            return listed, self.penalized(logits, after, ids)
        places = slice(None) if ids is None else ids
        logits = self.penalized(logits + self.constraints.added[places], after, ids)
        if (mask := self.constraints.permitted(after)) is None:
            return listed, logits
        if (kept := mask[places] & np.isfinite(logits)).any():
            return listed[kept], logits[kept]
        listed = all_ids(self.vocabulary)[mask]  # a drafter's shortlist has none of them, so it must guess
        return listed, self.constraints.added[listed]

    def distribution(self, logits: Floats, after: Sequence[int]) -> Distribution:
        return self.settings.distribution(*self.candidates(logits, after))
