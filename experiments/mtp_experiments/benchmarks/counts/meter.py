"""Counts what an engine asks of MLX. MLX has no hook for that, so its entry points are wrapped while it is measured."""

import io
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

_READS = ("item", "tolist", "__bool__", "__int__", "__float__")
_VIEWS = {"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims", "Slice", "Transpose"}


class Reading(NamedTuple):
    nodes: int
    stalls: int  # reads that wait with nothing queued behind them, so that the device is then idle
    host_s: float  # this thread's processor time, outside MLX's evaluation


def unevaluated(arrays: list[Any]) -> list[str]:
    """The operations that those arrays still need."""
    mx.export_to_dot(text := io.StringIO(), *arrays)
    return re.findall(r'label ="([^"]*)", shape=rectangle', text.getvalue())


class Meter:
    def __init__(self) -> None:
        self._nodes = self._stalls = 0
        self._evaluating_s = 0.0
        self._last_queued: list[Any] = []

    def read(self) -> Reading:
        return Reading(self._nodes, self._stalls, time.thread_time() - self._evaluating_s)

    def _count(self, arrays: list[Any], waits: bool) -> None:
        nodes = unevaluated(arrays)
        self._nodes += len(nodes)
        computes = not _VIEWS.issuperset(nodes)
        if not waits:
            self._last_queued = arrays + ([] if computes else self._last_queued)
        elif computes or any(nodes or array is last for array in arrays for last in self._last_queued):
            self._stalls += 1
            self._last_queued = []

    def _wrapped(self, call: Callable[..., Any], waits: bool, counts: bool) -> Callable[..., Any]:
        def metered(*given: Any, **named: Any) -> Any:
            began = time.thread_time()
            arrays = [leaf for _, leaf in tree_flatten(given) if isinstance(leaf, mx.array)]
            if not arrays:
                return call(*given, **named)
            if counts:
                self._count(arrays, waits)
            result = call(*given, **named)
            self._evaluating_s += time.thread_time() - began
            return result

        return metered

    @contextmanager
    def attached(self, counts: bool = True) -> Iterator[None]:
        """Without `counts` it only keeps the time, which walking each graph would disturb."""
        waiting = [(mx, "eval"), (np, "array"), (np, "asarray"), *((mx.array, name) for name in _READS)]
        with ExitStack() as stack:
            for owner, name in [(mx, "async_eval"), *waiting]:
                wrapped = self._wrapped(getattr(owner, name), name != "async_eval", counts)
                stack.enter_context(patch.object(owner, name, wrapped))
            yield
