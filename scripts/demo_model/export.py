"""Writes the trained weights in the official Hugging Face layout."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from .data import END_OF_TEXT, END_OF_TURN
from .trunk import SHAPE


def export(trunk: Any, head: torch.nn.Module, tokenizer: Any, folder: Path) -> None:
    tensors = {name.replace("model.", "model.language_model.", 1): w for name, w in trunk.state_dict().items()}
    tensors |= {f"mtp.{name}": w for name, w in head.state_dict().items()}
    save_file(
        {name: w.to(torch.bfloat16) for name, w in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )

    stops = tokenizer.convert_tokens_to_ids([END_OF_TURN, END_OF_TEXT])
    kept = ("layer_types", "linear_conv_kernel_dim", "rms_norm_eps", "hidden_act")
    text_config = {
        **SHAPE,
        **{key: getattr(trunk.config, key) for key in kept},
        "model_type": "qwen3_5_moe_text",
        "dtype": "bfloat16",
        "eos_token_id": stops[1],
        "full_attention_interval": 4,
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
    }
    config = {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "text_config": text_config,
        "tie_word_embeddings": False,
    }
    for name, content in (("config.json", config), ("generation_config.json", {"eos_token_id": stops})):
        (folder / name).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
