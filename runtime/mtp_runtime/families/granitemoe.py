"""Granite's mixtures of experts: Llama with four multipliers, and experts of which none is shared."""

from ..config import ModelConfig, MoeConfig, Multipliers, Recipe
from ..keys import Keys
from . import parts
from .base import Family, Fields

_BLOCK = "block_sparse_moe"
# The published names, then those that transformers and mlx-lm give the same tensors.
_OUR_NAMES = {
    f"{_BLOCK}.router.layer.": "mlp.gate.",
    f"{_BLOCK}.input_linear.": "mlp.experts.gate_up_proj.",
    f"{_BLOCK}.output_linear.": "mlp.experts.down_proj.",
    f"{_BLOCK}.router.": "mlp.gate.",
    f"{_BLOCK}.": "mlp.",
}
_CONFIG_KEYS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_GGUF_KEYS = ("embedding_scale", "attention.scale", "residual_scale", "logit_scale")


def _stored_multipliers(config: ModelConfig, names: tuple[str, ...]) -> Fields:
    """The multipliers under those names. Files hold what divides the logits."""
    by = config.multipliers
    return dict(
        zip(names, (by.embedding, by.scores or config.head_size**-0.5, by.residual, 1 / by.logits), strict=True)
    )


class GraniteMoe(Family):
    name = gguf_name = "granitemoe"
    recipe = Recipe(gguf_pairs_neighbours=True)
    gguf_rope_factors = True

    def from_config(self, keys: Keys) -> Fields:
        embedding, scores, residual, divisor = (keys.number(key, 1) for key in _CONFIG_KEYS)
        return super().from_config(keys) | {
            "moe": MoeConfig(keys.size("num_local_experts"), keys.size("num_experts_per_tok"), shared_width=0),
            "multipliers": Multipliers(embedding, scores, residual, 1 / divisor),
        }

    def to_config(self, config: ModelConfig) -> Fields:
        assert config.moe
        experts = {"num_local_experts": config.moe.experts, "num_experts_per_tok": config.moe.top_k}
        return super().to_config(config) | experts | _stored_multipliers(config, _CONFIG_KEYS)

    def from_gguf(self, keys: Keys) -> Fields:
        keys.choice("rope.scaling.finetuned", True)  # llama.cpp takes false to mean no RoPE at all
        embedding, scores, residual, divisor = (keys.number(k) if keys.values.get(k) else None for k in _GGUF_KEYS)
        multipliers = Multipliers(embedding or 1.0, scores, residual or 1.0, 1 / (divisor or 1))
        experts = parts.experts_from_gguf(keys, shared=False, width_key="feed_forward_length")
        return experts | {"multipliers": multipliers}

    def to_gguf(self, config: ModelConfig) -> Fields:
        return parts.experts_to_gguf(config, width_key="feed_forward_length") | _stored_multipliers(config, _GGUF_KEYS)

    def our_name(self, stored: str) -> str:
        return next((stored.replace(theirs, ours) for theirs, ours in _OUR_NAMES.items() if theirs in stored), stored)

    def mlx_name(self, ours: str) -> str:
        return ours.replace(".mlp.gate", f".{_BLOCK}.router.layer").replace(".mlp.", f".{_BLOCK}.")
