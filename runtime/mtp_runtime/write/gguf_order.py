"""The tensors whose rows or columns GGUF orders differently from Hugging Face and MLX."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.weights import Floats

from ..config import ModelConfig


def _order(config: ModelConfig, name: str) -> tuple[int, NDArray[np.intp]] | None:
    """An axis that GGUF orders differently, and where each of its entries comes from."""
    module = name.removesuffix(".bias").rpartition(".")[2]
    if config.recipe.gguf_pairs_neighbours and module in ("q_proj", "k_proj"):
        count = config.heads if module == "q_proj" else config.kv_heads
        return 0, np.arange(count * config.head_size).reshape(count, 2, -1).swapaxes(1, 2).ravel()
    gdn = config.gated_delta
    if gdn is None or not config.recipe.gguf_tiles_value_heads or ".linear_attn." not in name or module == "norm":
        return None
    heads = np.arange(gdn.value_heads).reshape(gdn.key_heads, -1).T.ravel()
    values = np.arange(gdn.value_width).reshape(gdn.value_heads, -1)[heads].ravel()
    if module in ("in_proj_qkv", "conv1d"):
        return 0, np.concatenate([np.arange(2 * gdn.key_width), 2 * gdn.key_width + values])
    return {"in_proj_z": (0, values), "out_proj": (1, values)}.get(module, (0, heads))


def reordered(config: ModelConfig, name: str, pieces: Iterator[Floats], to_gguf: bool) -> Iterator[Floats]:
    """A tensor's runs of rows, put into GGUF's order or taken out of it."""
    if found := _order(config, name):
        axis, order = found
        yield np.concatenate(list(pieces)).take(order if to_gguf else order.argsort(), axis)
    else:
        yield from pieces
