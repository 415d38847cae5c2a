"""Qwen3's mixtures of experts, such as the 30B-A3B. They have no shared expert, and may have dense layers."""

from ..config import ModelConfig, Recipe
from ..keys import Keys
from . import parts
from .base import Family, Fields


class Qwen3Moe(Family):
    name, gguf_name = "qwen3_moe", "qwen3moe"
    recipe = Recipe(query_key_norms=True)

    def from_config(self, keys: Keys) -> Fields:
        normalized = keys.switch("norm_topk_prob", False)
        return parts.experts_from_config(keys, shared=False, normalized=normalized, dense_layers=True)

    def to_config(self, config: ModelConfig) -> Fields:
        return parts.experts_to_config(config, dense_layers=True)

    def from_gguf(self, keys: Keys) -> Fields:
        return parts.experts_from_gguf(keys, shared=False)

    def to_gguf(self, config: ModelConfig) -> Fields:
        return parts.experts_to_gguf(config)
