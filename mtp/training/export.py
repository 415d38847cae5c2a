"""Writes a head as a drafter folder: mlx-vlm's layout, with a record of its target."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mtp_kernels.weights import FLOAT_TYPES, Floats
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.config import ModelConfig
from mtp_runtime.read.fingerprint import fingerprint
from mtp_runtime.schema import with_suffix

from .storage import FORMAT_VERSION, save_arrays, save_json


def _shape(config: ModelConfig) -> dict[str, Any]:
    """From the parsed config, since a GGUF target has no `config.json` to copy."""
    rope: dict[str, Any] = {
        "rope_type": "default",
        "rope_theta": config.rope_theta,
        "partial_rotary_factor": config.rotated / config.head_size,
    }
    shape: dict[str, Any] = {
        "model_type": config.architecture + "_text" * config.hybrid,
        "vocab_size": config.vocabulary,
        "hidden_size": config.width,
        "num_hidden_layers": len(config.recurrent),
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "moe_intermediate_size" if config.moe else "intermediate_size": config.mlp_width,
        "attention_bias": "o" in config.biased,
        "rms_norm_eps": config.eps,
        "max_position_embeddings": config.context,
        "tie_word_embeddings": config.tied,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": rope,
    }
    if gdn := config.gated_delta:
        rope["mrope_section"] = [(config.rotated // 2 + 2 - axis) // 3 for axis in range(3)]  # all alike for text
        shape |= {
            "linear_num_key_heads": gdn.key_heads,
            "linear_num_value_heads": gdn.value_heads,
            "linear_key_head_dim": gdn.key_size,
            "linear_value_head_dim": gdn.value_size,
            "linear_conv_kernel_dim": gdn.taps,
        }
    if moe := config.moe:
        shape |= {
            "num_experts": moe.experts,
            "num_experts_per_tok": moe.top_k,
            "shared_expert_intermediate_size": moe.shared_width,
        }
    return shape


def write_head(folder: Path, weights: Mapping[str, Floats], target: Checkpoint, name: str, drafts: int) -> None:
    """In the target's float type. The config goes first, so that the weights never lack it."""
    settings = _shape(target.config)
    if target.config.hybrid:
        settings = {"model_type": "qwen3_5_mtp", "text_config": settings, "block_size": drafts + 1}
    record = {"name": name, "samples": fingerprint(target)}
    settings["mtp_bench"] = {"format_version": FORMAT_VERSION, "head_norms": "shifted", "target": record}
    save_json(folder / "config.json", settings)
    arrays = {with_suffix(module): values.astype(FLOAT_TYPES[target.dtype]) for module, values in weights.items()}
    save_arrays(folder / "model.safetensors", arrays, {})
