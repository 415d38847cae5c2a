"""The vision tower, written over a back end's operations: from an image's pixels to a row for each of its tokens."""

from collections.abc import Generator, Sequence

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.grids import COLUMN, ROW, Grid
from mtp_kernels.ops import Array, AttentionSpec, Ops
from mtp_kernels.weights import Floats

from ..watch import WatchedFile
from .config import CHANNELS, Vision


def patches(vision: Vision, pixels: NDArray[np.uint8]) -> Floats:
    """[rows, columns, values]: the normalized pixels of each patch, once for each frame."""
    side, frames, settings = vision.tower.patch, vision.tower.frames, vision.preprocessing
    mean, deviation = np.array([settings.mean, settings.deviation], np.float32)
    values: Floats = (pixels / np.float32(255) - mean) / deviation
    cut = values.reshape(len(pixels) // side, side, -1, side, CHANNELS, 1).transpose(0, 2, 4, 5, 1, 3)
    return np.repeat(cut, frames, axis=3).reshape(*cut.shape[:2], -1)


def _stretched(table: Floats, count: int, axis: int) -> Floats:
    """The table with that many entries along an axis, by linear interpolation that keeps its first and last."""
    places = np.linspace(0, table.shape[axis] - 1, count)
    below = places.astype(int)
    share = (places - below).astype(np.float32).reshape(-1, *[1] * (table.ndim - 1 - axis))
    return np.asarray(table.take(below, axis) * (1 - share) + table.take(below + 1, axis, mode="clip") * share)


class _Linear:
    def __init__(self, ops: Ops, vision: Vision, name: str, rows: slice = slice(None)) -> None:
        self._ops = ops
        self._weight = ops.matrix(vision.tensors[f"{name}.weight"][rows])
        self._bias = ops.activations(vision.tensors[f"{name}.bias"].decode()[None, rows])

    def __call__(self, x: Array) -> Array:
        return self._ops.biased_linear(x, self._weight, self._bias)


class _Norm:
    def __init__(self, ops: Ops, vision: Vision, name: str) -> None:
        self._ops, self._eps = ops, vision.tower.eps
        self._gamma, self._beta = (ops.gamma(vision.tensors[f"{name}.{part}"].decode()) for part in ("weight", "bias"))

    def __call__(self, x: Array) -> Array:
        return self._ops.layer_norm(x, self._gamma, self._beta, self._eps)


class _Block:
    def __init__(self, ops: Ops, vision: Vision, prefix: str) -> None:
        config, self._ops = vision.tower, ops
        thirds = (slice(third * config.width, (third + 1) * config.width) for third in range(3))
        self._inputs = [_Linear(ops, vision, f"{prefix}.attn.qkv", rows) for rows in thirds]
        self._output = _Linear(ops, vision, f"{prefix}.attn.proj")
        self._up, self._down = (_Linear(ops, vision, f"{prefix}.mlp.linear_fc{number}") for number in (1, 2))
        self._attention_norm, self._mlp_norm = (_Norm(ops, vision, f"{prefix}.norm{number}") for number in (1, 2))

        # Half of the rotated pairs follow a patch's row, and the other half its column, at the same speeds.
        size = config.width // config.heads
        speeds = 1 / np.float32(config.rope_theta) ** (np.arange(size // 4, dtype=np.float32) / (size // 4))
        self._axes = [ROW] * len(speeds) + [COLUMN] * len(speeds)
        spec = AttentionSpec(
            heads=config.heads,
            kv_heads=config.heads,
            size=size,
            gated=False,
            interleaved=False,
            eps=config.eps,
            query_norm=None,
            key_norm=None,
            frequencies=np.tile(speeds, 2),
            causal=False,
        )
        self._attention = ops.attention_layer(spec)

    def __call__(self, x: Array, grid: Grid) -> Array:
        ops, normed = self._ops, self._attention_norm(x)
        q, k, v = (linear(normed) for linear in self._inputs)
        x = ops.add(x, self._output(ops.grid_attention(self._attention, grid, self._axes, q=q, k=k, v=v)))
        return ops.add(x, self._down(ops.gelu(self._up(self._mlp_norm(x)))))


class Tower:
    def __init__(self, ops: Ops, vision: Vision, files: Sequence[WatchedFile] = ()) -> None:
        self.ops, self.vision = ops, vision
        self._files = files  # those that it goes on reading
        self._embedding = _Linear(ops, vision, "patch_embed.proj")
        self._positions = vision.tensors["pos_embed.weight"].decode().reshape(*[vision.tower.table_side] * 2, -1)
        self._blocks = [_Block(ops, vision, f"blocks.{index}") for index in range(vision.tower.blocks)]
        self._norm = _Norm(ops, vision, "merger.norm")
        self._up, self._down = (_Linear(ops, vision, f"merger.linear_fc{number}") for number in (1, 2))

    def _check_files(self) -> None:
        for file in self._files:
            file.check()

    def encode(self, pixels: NDArray[np.uint8]) -> Generator[None, None, Array]:
        """Returns [tokens, the trunk's width]. It yields after each block, so that its caller can stop or share."""
        ops, merge, cut = self.ops, self.vision.tower.merge, patches(self.vision, pixels)
        rows, columns, _ = cut.shape
        self._check_files()
        positions = _stretched(_stretched(self._positions, rows, 0), columns, 1).reshape(rows * columns, -1)
        x = ops.add(self._embedding(ops.activations(cut.reshape(rows * columns, -1))), ops.activations(positions))
        del cut, positions
        for block in self._blocks:
            x = block(x, Grid(0, rows, columns))
            ops.finish([x])
            yield
        by_token = np.arange(rows * columns).reshape(-1, merge, columns // merge, merge).swapaxes(1, 2)
        merged = self._norm(x)[ops.tokens(by_token.ravel().tolist())].reshape(rows * columns // merge**2, -1)
        result = self._down(ops.gelu(self._up(merged), exact=True))
        ops.finish([result])
        self._check_files()
        return result
