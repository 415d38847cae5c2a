"""Small 4-bit stand-ins that a command makes for its own measurements."""

import tempfile
from pathlib import Path
from typing import Any

from mtp_runtime.files import read_json, write_json

from .writing import write_stand_in

# The 35B-A3B's layers, so narrow that MLX's CPU device can run them. Graphs have the same nodes at any width.
NARROW: dict[str, Any] = {
    "vocab_size": 2048,
    "hidden_size": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_experts": 16,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
}


def write_small(target: Path, **changes: Any) -> Path:
    """Writes the 35B-A3B in MLX's 4-bit layout, with those changes to its config."""
    config = read_json(Path(__file__).with_name("35b-a3b.json"))
    with tempfile.TemporaryDirectory() as scratch:
        write_json(path := Path(scratch, "config.json"), config | {"text_config": config["text_config"] | changes})
        write_stand_in(
            target,
            config_path=path,
            layers=None,
            experts=None,
            scheme="affine4",
            layout="mlx",
            acceptance=0.74,
            seed=0,
            progress=lambda *_: None,
        )
    return target
