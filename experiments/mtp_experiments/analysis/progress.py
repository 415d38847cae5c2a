"""Speed and acceptance along an output."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Columns = dict[str, NDArray[Any]]
WINDOW = 1000  # tokens


def _totals(own: Columns) -> Iterator[tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]]:
    """For each trial that tells them: the tokens after the first, the seconds and the rounds, as they added up."""
    names = ("round_accepted", "round_s", "progress_tokens", "progress_s", "progress_rounds")
    for accepted, seconds, *served in zip(*(own[name] for name in names), strict=True):
        if len(seconds):
            yield np.cumsum([0, *(np.asarray(accepted) + 1)]), np.cumsum([0, *seconds]), np.arange(len(seconds) + 1)
        elif np.ndim(served[0]) and len(served[0]):
            yield served[0], served[1], served[2] if np.ndim(served[2]) else None


def longest(own: Columns) -> int:
    return max((int(tokens[-1]) for tokens, _, _ in _totals(own)), default=0)


def along(own: Columns, window: int) -> dict[str, list[float | None]]:
    """For each window of tokens: where its middle is, a sequence's tok/s, and the tokens a round."""
    edges = np.arange(0, longest(own) + window, window)
    tokens, seconds, counted, rounds = np.zeros((4, len(edges) - 1))
    for reached, times, passes in _totals(own):
        tokens += (inside := np.diff(np.minimum(edges, reached[-1])))
        seconds += np.diff(np.interp(edges, reached, times))
        if passes is not None:
            counted += inside
            rounds += np.diff(np.interp(edges, reached, passes))

    def ratios(tops: NDArray[Any], bottoms: NDArray[Any]) -> list[float | None]:
        return [float(top / bottom) if bottom > 0 else None for top, bottom in zip(tops, bottoms, strict=True)]

    middles = (edges[:-1] + np.minimum(edges[1:], longest(own))) / 2
    return {"token": middles.tolist(), "tok_s": ratios(tokens, seconds), "length": ratios(counted, rounds)}
