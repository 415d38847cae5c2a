"""Qwen3-Next: the maths of Qwen3.5's mixtures, with a flat config and joined Gated DeltaNet projections."""

import numpy as np
from numpy.typing import NDArray

from ..config import ModelConfig, Recipe
from ..keys import Keys
from . import parts
from .base import Family, Fields, Joined


def _interleaved(groups: int, *widths: int) -> list[NDArray[np.intp]]:
    """The rows of each part, in a matrix made of `groups` runs that each hold that many rows of every part."""
    rows = np.arange(groups * sum(widths)).reshape(groups, -1)
    return [part.ravel() for part in np.split(rows, np.cumsum(widths[:-1]), axis=1)]


class Qwen3Next(Family):
    name, gguf_name = "qwen3_next", "qwen3next"
    recipe = Recipe(query_key_norms=True, gated_attention=True, raw_norms=True, holds_head=True)
    default_head_size, default_rotated_share = 256, 0.25
    gguf_tensors = {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_ba": "ssm_ba",
    }

    def from_config(self, keys: Keys) -> Fields:
        normalized = keys.switch("norm_topk_prob", True)
        experts = parts.experts_from_config(keys, shared=True, normalized=normalized, dense_layers=True)
        return parts.gated_delta_from_config(keys) | experts

    def to_config(self, config: ModelConfig) -> Fields:
        return parts.gated_delta_to_config(config) | parts.experts_to_config(config, dense_layers=True)

    def from_gguf(self, keys: Keys) -> Fields:
        return parts.gated_delta_from_gguf(keys) | parts.experts_from_gguf(keys, shared=True)

    def to_gguf(self, config: ModelConfig) -> Fields:
        return parts.gated_delta_to_gguf(config) | parts.experts_to_gguf(config)

    def joined(self, config: ModelConfig) -> list[Joined]:
        """Both matrices have a run of rows for each key head."""
        gdn = config.gated_delta
        assert gdn
        ratio = gdn.value_heads // gdn.key_heads
        *qkv, z = _interleaved(gdn.key_heads, *[gdn.key_size] * 2, *[ratio * gdn.value_size] * 2)
        b, a = _interleaved(gdn.key_heads, ratio, ratio)
        inputs = {"linear_attn.in_proj_qkv": np.concatenate(qkv), "linear_attn.in_proj_z": z}
        return [
            Joined("linear_attn.in_proj_qkvz", inputs, split_in_gguf=True),
            Joined("linear_attn.in_proj_ba", {"linear_attn.in_proj_b": b, "linear_attn.in_proj_a": a}),
        ]
