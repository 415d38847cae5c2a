"""The target's state for a batch of sequences that all stand at the same position."""

import torch
from torch import Tensor
from torch.nn import functional

from mtp_kernels.ops import AttentionSpec, GatedDeltaSpec


def grouped_attention(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None) -> Tensor:
    """Attention with shared KV heads.

    `q` is [sequences, rows, heads, size]; the others are [sequences, KV heads, length, size] and [rows, length].
    The heads that share a KV head are treated as more rows, so that the cache is read once and never copied.
    """
    count, rows, heads, size = q.shape
    folded = q.transpose(1, 2).reshape(count, keys.shape[1], -1, size)
    mask = None if visible is None else visible.repeat(heads // keys.shape[1], 1)
    mixed = functional.scaled_dot_product_attention(folded, keys, values, attn_mask=mask)
    return mixed.reshape(count, heads, rows, size).transpose(1, 2)


class BatchCache:
    """Keys and values. It starts with one sequence, which `reserve` gives room for and `arrange` can copy."""

    def __init__(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> None:
        self.spec = spec
        self.length = 0
        self._count = 1
        self._store = torch.empty((2, 0, spec.kv_heads, 0, spec.size), device=device, dtype=dtype)

    def reserve(self, sequences: int, length: int) -> None:
        self._store = self._store.new_empty((2, sequences, self.spec.kv_heads, length, self.spec.size))

    def arrange(self, sources: list[int]) -> None:
        """Sequence i becomes what `sources[i]` was. A source must stay in its place or lie beyond the new end."""
        for place, source in enumerate(sources):
            if place != source:
                self._store[:, place, :, : self.length] = self._store[:, source, :, : self.length]
        self._count = len(sources)

    def truncate(self, length: int) -> None:
        self.length = length

    def contents(self) -> tuple[Tensor, Tensor]:
        keys, values = self._store[:, : self._count, :, : self.length]
        return keys, values

    def positions(self, rows: int) -> Tensor:
        return torch.arange(self.length, self.length + rows, device=self._store.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        start, rows = self.length, q.shape[1]
        self.length += rows
        keys, values = self.contents()
        keys[:, :, start:], values[:, :, start:] = k.transpose(1, 2), v.transpose(1, 2)
        visible = q.new_ones((rows, self.length), dtype=torch.bool).tril(start) if rows > 1 else None
        return grouped_attention(q, keys, values, visible)


class BatchRecurrence:
    """A Gated DeltaNet layer's memory and conv window. It only moves forward."""

    def __init__(self, spec: GatedDeltaSpec, device: torch.device) -> None:
        self.spec = spec
        self.conv, self.decay_rate, self.dt_bias, self.norm = (
            torch.tensor(values, device=device) for values in (spec.conv, spec.decay_rate, spec.dt_bias, spec.norm)
        )
        self.memory = torch.zeros((1, spec.value_heads, spec.key_size, spec.value_size), device=device)
        self.window = torch.zeros((1, spec.conv.shape[1] - 1, spec.conv.shape[0]), device=device)

    def arrange(self, sources: list[int]) -> None:
        self.memory, self.window = self.memory[sources], self.window[sources]

    def commit(self, rows: int) -> None:
        raise ValueError("a batch keeps no tape, so it cannot run speculative passes")

    def contents(self) -> tuple[Tensor, Tensor]:
        return self.memory, self.window
