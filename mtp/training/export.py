"""Writes a head in the layout that other engines read for its kind, with a record of its target."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mtp_kernels.weights import FLOAT_TYPES, Floats, Weight
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.config import ModelConfig
from mtp_runtime.families import family_of
from mtp_runtime.read.fingerprint import fingerprint
from mtp_runtime.schema import with_suffix
from mtp_runtime.write.drafter_folder import stored_arrays
from mtp_runtime.write.mlx_config import shape_settings

from .plan import Plan
from .storage import FORMAT_VERSION, save_arrays, save_json


def _shape(config: ModelConfig) -> dict[str, Any]:
    """The target's shape as `config.json` has it. It is made anew, since a GGUF target has none to copy."""
    family = family_of(config)
    own = family.to_config(config)
    rope: dict[str, Any] = {
        **({"rope_type": "yarn", **asdict(config.yarn)} if config.yarn else {"rope_type": "default"}),
        "rope_theta": config.rope_theta,
        "partial_rotary_factor": config.rotated / config.head_size,
        **own.pop("rope_parameters", {}),
    }
    return {
        "model_type": config.architecture + "_text" * family.nested,
        **shape_settings(config),
        "attention_bias": "o" in config.biased,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": rope,
        **own,
    }


def _record(target: Checkpoint, name: str) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "target": {"name": name, "samples": fingerprint(target)}}


def write_head(folder: Path, weights: Mapping[str, Floats], target: Checkpoint, name: str, drafts: int) -> None:
    """Writes an MTP head in the target's float type. The config goes first, so that the weights never lack it."""
    settings = _shape(target.config)
    if drafter_type := family_of(target.config).drafter_type:
        settings = {"model_type": drafter_type, "text_config": settings, "block_size": drafts + 1}
    save_json(folder / "config.json", settings | {"mtp_bench": _record(target, name) | {"head_norms": "shifted"}})
    arrays = {with_suffix(module): values.astype(FLOAT_TYPES[target.dtype]) for module, values in weights.items()}
    save_arrays(folder / "model.safetensors", arrays, {})


def write_tapped_head(folder: Path, weights: Mapping[str, Floats], plan: Plan, target: Checkpoint, name: str) -> None:
    """As `write_head`, for an EAGLE-3 or DFlash head."""
    assert plan.design
    tensors = plan.frozen | {module: Weight.of(values) for module, values in weights.items()}
    arrays = stored_arrays(plan.design, tensors, folder, target.dtype)
    save_json(folder / "config.json", plan.settings | {"mtp_bench": _record(target, name)})
    save_arrays(folder / "model.safetensors", arrays, {}, "pt")
