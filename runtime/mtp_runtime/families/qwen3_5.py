"""Qwen3.5 and Qwen3.6, dense and with experts: hybrids of Gated DeltaNet and gated attention, with an MTP head."""

from ..config import ModelConfig, Recipe
from ..keys import Keys
from . import parts
from .base import Family, Fields


def _rope_sections(config: ModelConfig) -> list[int]:
    """M-RoPE's pairs for each axis. For text, any three sections that cover the pairs act alike."""
    return [(config.rotated // 2 + 2 - axis) // 3 for axis in range(3)]


class Qwen35(Family):
    name, gguf_name = "qwen3_5", "qwen35"
    recipe = Recipe(
        query_key_norms=True, gated_attention=True, raw_norms=True, holds_head=True, gguf_tiles_value_heads=True
    )
    default_rope_theta, default_rotated_share = None, 0.25
    nested, drafter_type = True, "qwen3_5_mtp"
    takes_images = True
    gguf_tensors = {"post_attention_layernorm": "post_attention_norm"}
    has_experts = False

    def claims(self, model_type: str, keys: Keys) -> bool:
        is_drafter = model_type == self.drafter_type and bool(keys.values.get("num_experts")) == self.has_experts
        return is_drafter or model_type == self.name

    def from_config(self, keys: Keys) -> Fields:
        if not self.has_experts:
            return parts.gated_delta_from_config(keys) | super().from_config(keys)
        keys.choice("norm_topk_prob", True)
        experts = parts.experts_from_config(keys, shared=True, normalized=True, dense_layers=False)
        return parts.gated_delta_from_config(keys) | experts

    def to_config(self, config: ModelConfig) -> Fields:
        mlp = parts.experts_to_config(config, dense_layers=False) if self.has_experts else super().to_config(config)
        rope = {"rope_parameters": {"mrope_section": _rope_sections(config)}}
        return parts.gated_delta_to_config(config) | mlp | rope

    def claims_gguf(self, architecture: str, keys: Keys) -> bool:
        """Whether the file is this family's. Some say 3.6 for 3.5, or give a mixture the dense model's name."""
        name = architecture.replace("qwen36", "qwen35")
        return (f"{name}moe" if name == "qwen35" and keys.values.get("expert_count") else name) == self.gguf_name

    def from_gguf(self, keys: Keys) -> Fields:
        mlp = parts.experts_from_gguf(keys, shared=True) if self.has_experts else super().from_gguf(keys)
        return parts.gated_delta_from_gguf(keys) | mlp

    def to_gguf(self, config: ModelConfig) -> Fields:
        mlp = parts.experts_to_gguf(config) if self.has_experts else super().to_gguf(config)
        return parts.gated_delta_to_gguf(config) | mlp | {"rope.dimension_sections": [*_rope_sections(config), 0]}


class Qwen35Moe(Qwen35):
    name, gguf_name = "qwen3_5_moe", "qwen35moe"
    has_experts = True
