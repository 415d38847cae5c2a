"""Rows and caches for drafting from many positions at once, each draft seeing what it sees in decoding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from mtp_kernels.ops import AttentionSpec

from .examples import Example
from .questions import shared_length

Indices = NDArray[np.int64]


class _Span(NamedTuple):
    start: int
    end: int
    prefix: int  # how many of the batch's first rows come before it


class _Pass(NamedTuple):
    origins: Indices  # for each of its rows, the row of the batch that it is, or that its draft starts from
    steps: Indices  # and how far it lies beyond that

    def rows(self, start: int, end: int) -> "_Pass":
        return _Pass(self.origins[start:end], self.steps[start:end])


class HeadRows:
    """The head's rows for some examples, end to end, after one copy of the rows that they all begin with.

    Row i holds the hidden state at token i and token i + 1. It should give the hidden state at token i + 1.
    """

    def __init__(self, examples: Sequence[Example]) -> None:
        self.shared = max(0, shared_length([e.tokens[: e.answer_start].tolist() for e in examples]) - 1)
        pieces = [(examples[0], 0, self.shared), *((e, self.shared, len(e.tokens) - 1) for e in examples)]
        sizes = [end - start for _, start, end in pieces]
        ends = np.cumsum(sizes)
        self.spans = [_Span(int(e - n), int(e), p[1]) for e, n, p in zip(ends, sizes, pieces, strict=True)]
        self.positions = np.concatenate([np.arange(start, end) for _, start, end in pieces])
        self.room = np.repeat(ends, sizes) - np.arange(ends[-1])  # rows from each to the end of its span

        def rows(name: str, ahead: int) -> NDArray[Any]:
            return np.concatenate([getattr(e, name)[start + ahead : end + ahead] for e, start, end in pieces])

        self.hidden, self.following = rows("hidden", 0), rows("tokens", 1)
        self.taps = rows("taps", 0)
        self.answering = np.concatenate([np.arange(start, end) + 1 >= e.answer_start for e, start, end in pieces])
        self.wanted, self.top_ids, self.top_logits = rows("hidden", 1), rows("top_ids", 1), rows("top_logits", 1)


class DraftCache:
    """One layer's keys and values, for drafts from many rows at once.

    The first pass holds every row. Each later pass holds the next rows of each draft: a chain's link, or a block.
    """

    def __init__(self, spec: AttentionSpec, batch: HeadRows, starts: Indices) -> None:
        self.spec, self._batch, self._starts = spec, batch, starts
        self._passes: list[_Pass] = []
        self._stored: list[Tensor] = []  # for each pass, [2, KV heads, rows, size]

    def place(self, rows: int) -> Indices:
        """Begins a pass of that many rows, and returns their positions."""
        if self._passes:
            each, done = rows // len(self._starts), self._passes[-1].steps.max()
            new = _Pass(self._starts.repeat(each), np.tile(done + 1 + np.arange(each), len(self._starts)))
        else:
            new = _Pass(np.arange(rows), np.zeros(rows, np.int64))
        self._passes.append(new)
        return self._batch.positions[new.origins] + new.steps

    def append(self, k: Tensor, v: Tensor) -> None:
        self._stored.append(torch.stack([k, v]).transpose(1, 2))

    def _visible(self, queries: _Pass, keys: _Pass) -> NDArray[np.bool_]:
        origins, steps, positions = queries.origins[:, None], queries.steps[:, None], self._batch.positions
        own = (keys.origins == origins) & ((keys.steps <= steps) | (not self.spec.causal))
        visible = np.where(keys.steps == 0, keys.origins <= origins, own)
        if self.spec.window:
            visible &= abs(positions[origins] + steps - positions[keys.origins] - keys.steps) < self.spec.window
        return visible

    def attend(self, q: Tensor) -> Tensor:
        """Mixes values for the last pass's queries, which are [rows, heads, size]."""
        spans, ends = self._batch.spans, [0, *(span.end for span in self._batch.spans)]
        bounds = [np.searchsorted(each.origins, ends) for each in self._passes]
        # Split once: the gradient of each separate slice would be as large as the whole.
        pieces = [stored.split(np.diff(cuts).tolist(), 2) for stored, cuts in zip(self._stored, bounds, strict=True)]
        mixed = []
        for at, (span, queries) in enumerate(zip(spans, q.split(np.diff(bounds[-1]).tolist()), strict=True)):
            if len(queries):
                own = [each.rows(*cuts[at : at + 2]) for each, cuts in zip(self._passes, bounds, strict=True)]
                seen = _Pass(*map(np.concatenate, zip(self._passes[0].rows(0, span.prefix), *own, strict=True)))
                keys, values = torch.cat([pieces[0][0][:, :, : span.prefix], *(piece[at] for piece in pieces)], 2)
                visible = torch.as_tensor(self._visible(own[-1], seen), device=q.device)
                mixed.append(_grouped_attention(queries, keys, values, visible))
        return torch.cat(mixed)


def _grouped_attention(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """`keys` and `values` are [KV heads, length, size]. The heads that share one are treated as more rows."""
    rows, heads, size = q.shape
    folded, mask = q.transpose(0, 1).reshape(1, len(keys), -1, size), visible.repeat(heads // len(keys), 1)
    mixed = functional.scaled_dot_product_attention(folded, keys[None], values[None], attn_mask=mask)
    return mixed.reshape(heads, rows, size).transpose(0, 1)
