"""The head in torch, drafting chains from many positions at once, each draft seeing what it sees in decoding."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtp_kernels.ops import AttentionSpec
from mtp_runtime.config import ModelConfig
from mtp_runtime.layers import Decoder

from .examples import Example
from .questions import shared_length
from .states import grouped_attention
from .torch_ops import Live, TorchOps

Indices = NDArray[np.int64]


class _Span(NamedTuple):
    start: int
    end: int
    prefix: int  # how many of the batch's first rows come before it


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
        self.wanted, self.top_ids, self.top_logits = rows("hidden", 1), rows("top_ids", 1), rows("top_logits", 1)


class _ChainCache:
    """Keys and values for chains. The first pass holds every row. Each later pass holds one more link of each chain."""

    def __init__(self, spec: AttentionSpec, batch: HeadRows, starts: Indices, device: torch.device) -> None:
        self.spec, self._batch, self._starts, self._device = spec, batch, starts, device
        self._passes: list[Tensor] = []  # keys and values, [2, KV heads, rows, size]

    @property
    def _rows(self) -> Indices:
        return self._starts if self._passes else np.arange(len(self._batch.positions))

    def positions(self, rows: int) -> Tensor:
        return torch.as_tensor(self._batch.positions[self._rows] + len(self._passes), device=self._device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, mixed = self._rows, []
        self._passes.append(torch.cat([k, v]).transpose(1, 2))
        first, *links = self._passes
        bounds = np.searchsorted(rows, [0, *(span.end for span in self._batch.spans)])
        counts = np.diff(bounds).tolist()
        # Split once: the gradient of each separate slice would be as large as the whole.
        own = first.split([span.end - span.start for span in self._batch.spans], 2)
        chained = [link.split(counts, 2) for link in links]
        for at, (span, queries) in enumerate(zip(self._batch.spans, q.split(counts, 1), strict=True)):
            if counts[at]:
                keys, values = torch.cat([own[0][:, :, : span.prefix], own[at], *(c[at] for c in chained)], 2).chunk(2)
                earlier = np.arange(span.start - span.prefix, span.end) <= rows[bounds[at] : bounds[at + 1], None]
                visible = np.concatenate([earlier, *[np.eye(counts[at], dtype=bool)] * len(links)], 1)
                mixed.append(grouped_attention(queries, keys, values, torch.as_tensor(visible, device=self._device)))
        return torch.cat(mixed, 1)


class TorchHead:
    """A head to train. `weights` follow `head_schema`, with query and key rows in Hugging Face's order."""

    def __init__(
        self, ops: TorchOps, config: ModelConfig, weights: Mapping[str, Tensor], embedding: Tensor, lm_head: Tensor
    ) -> None:
        self.ops, self.config, self.weights, self.embedding, self.lm_head = ops, config, weights, embedding, lm_head

    def floats(self, values: NDArray[Any]) -> Tensor:
        return torch.tensor(values, device=self.ops.device).float()

    def inputs(self, hidden: Tensor, following: NDArray[Any]) -> Tensor:
        """What `fc` reads."""
        ops, eps = self.ops, self.config.eps
        embedded = ops.embed(self.embedding, ops.tokens(following))
        halves = ((embedded, "pre_fc_norm_embedding"), (hidden, "pre_fc_norm_hidden"))
        return torch.cat([ops.rms_norm(half, self.weights[norm], eps) for half, norm in halves], -1)

    def chains(self, batch: HeadRows, starts: Indices, drafts: int) -> Iterator[Tensor]:
        """Yields the output at every row, then at each further link of the chains from the ascending `starts`.

        Link d of the chain from row i stands in for row i + d, and is fed the token that the example has there: a
        draft counts only if those before it were right. Links beyond `batch.room` mean nothing.
        """
        live: dict[str, Any] = {name: Live("float32", w.shape[-1], w) for name, w in self.weights.items()}  # type: ignore[arg-type]
        decoder = Decoder(self.ops, self.config.of_head(), live)
        state = decoder.new_state()
        state.layers = [_ChainCache(state.layers[0].spec, batch, starts, self.ops.device)]
        hidden, following = self.floats(batch.hidden), batch.following
        for depth in range(drafts if len(starts) else 1):
            output = decoder(self.ops.linear(self.inputs(hidden, following), self.weights["fc"])[None], state).normed[0]
            yield output
            hidden = output if depth else output[self.ops.tokens(starts)]
            following = batch.following.take(starts + depth + 1, mode="clip")
