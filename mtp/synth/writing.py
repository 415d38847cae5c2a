"""What `mtp synth` does: from a real config to a stand-in's files."""

import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Weight
from mtp_runtime.config import ModelConfig, parse_config
from mtp_runtime.files import creating, read_json, refuse_existing, write_json
from mtp_runtime.footprint import size_text
from mtp_runtime.write.gguf_export import gguf_storage, in_gguf_form, write_file
from mtp_runtime.write.mlx_folder import mlx_settings, mlx_storage, write_weights
from mtp_runtime.write.siblings import Progress
from mtp_runtime.write.tensors import Planned, Slot, Storage, slots

from .planting import planter_for
from .vocabulary import SMALLEST, save_tokenizer, stand_in_tokenizer

# Each scheme's layouts, and roughly its bits per weight.
SCHEMES = {
    "bf16": (("mlx", "gguf"), 16),
    "fp16": (("mlx", "gguf"), 16),
    "q4_0": (("gguf",), 4.6),
    "q4_k_m": (("gguf",), 5),
    "affine4": (("mlx",), 4.6),
    "mixed2": (("mlx",), 3),
}
_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "f16": "fp16", "4bit": "affine4", "2bit": "mixed2", "q4_k": "q4_k_m"}
_35B_A3B = {
    "model_type": "qwen3_5_moe",
    "text_config": {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "full_attention_interval": 4,
        "max_position_embeddings": 262144,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
        },
    },
}


def _resized(path: Path | None, layers: int | None, experts: int | None) -> tuple[dict[str, Any], ModelConfig]:
    origin = Path("the 35B-A3B's config") if path is None else path / "config.json" if path.is_dir() else path
    original: dict[str, Any] = _35B_A3B if path is None else read_json(origin)
    real = parse_config(original, origin)
    if not real.hybrid or real.vocabulary < SMALLEST:
        raise MtpError(f"{origin} is not a Qwen3.5 config with {SMALLEST} tokens or more; give one that is")
    if experts and not (real.moe and experts >= real.moe.top_k):
        raise MtpError(
            f"--experts must be at least {real.moe.top_k}" if real.moe else "a dense model takes no --experts"
        )
    kinds = [real.recurrent[layer % len(real.recurrent)] for layer in range(layers or len(real.recurrent))]
    if all(kinds):
        raise MtpError(f"--layers {len(kinds)} leaves no attention layer, which other engines need; use 4 or more")
    # A tied lm_head would always choose the token that it was given. The bytes per token are the same.
    changes = {
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": real.vocabulary - 1,
    }
    text = (
        (original.get("text_config") or original)
        | changes
        | {"mtp_num_hidden_layers": 1, "num_hidden_layers": len(kinds)}
    )
    text |= {"layer_types": ["linear_attention" if kind else "full_attention" for kind in kinds]}
    text = {key: value for key, value in text.items() if not key.startswith("quantization")}
    settings = {"model_type": real.architecture, "text_config": text | ({"num_experts": experts} if experts else {})}
    return settings, parse_config(settings, origin)


def _k_quant(slot: Slot, layers: int) -> str:
    """As in Q4_K_M: six bits for the output, and for the values and `down` of half the layers."""
    if not slot.name.startswith("layers."):
        return "Q6_K" if slot.name == "lm_head" else "Q4_K"
    layer, edge = int(slot.name.split(".")[1]), layers // 8
    favoured = not edge <= layer < 7 * layers // 8 or (layer - edge) % 3 == 2
    return "Q6_K" if favoured and slot.name.endswith(("v_proj", "in_proj_qkv", "down_proj")) else "Q4_K"


def _storage(slot: Slot, scheme: str, layout: str, layers: int) -> Storage:
    dtype = "float16" if scheme == "fp16" else "bfloat16"
    if layout == "gguf":
        packed = {"q4_0": "Q4_0", "q4_k_m": _k_quant(slot, layers)}.get(scheme)
        return gguf_storage(slot, "float16" if packed else dtype, "Q8_0" if packed and slot.name == "fc" else packed)
    bits = 4 if scheme == "affine4" else 0
    if scheme == "mixed2":  # as oQ2 does, it spends its bits on what every token reads
        bits = {"switch_mlp": 2, "mlp": 2, "shared_expert": 8, "linear_attn": 5, "self_attn": 6}.get(
            ["", *slot.name.split(".")][-2], 4
        )
    return mlx_storage(slot, dtype, bits, 64)


def write_stand_in(
    target: Path,
    *,
    config_path: Path | None,
    layers: int | None,
    experts: int | None,
    scheme: str | None,
    layout: str | None,
    acceptance: float,
    seed: int,
    progress: Progress,
) -> dict[str, Any]:
    """Returns a summary of what was written."""
    layout = layout.lower() if layout else "gguf" if target.suffix.lower() == ".gguf" else None
    scheme = (scheme or ("q4_0" if layout == "gguf" else "affine4")).lower()
    scheme = _ALIASES.get(scheme, scheme)
    if scheme not in SCHEMES:
        raise MtpError(f"unknown --quant {scheme!r}; use one of {', '.join(SCHEMES)}")
    layouts, bits = SCHEMES[scheme]
    layout = layout or layouts[0]
    if layout not in layouts:
        raise MtpError(
            f"{scheme} cannot be written as {layout}; use --format {' or '.join(layouts)}, or another --quant"
        )
    if not 0.05 <= acceptance <= 0.99:
        raise MtpError(f"--acceptance must be from 0.05 to 0.99, not {acceptance}")
    refuse_existing(target)
    settings, config = _resized(config_path, layers, experts)
    planned = [(slot, _storage(slot, scheme, layout, len(config.recurrent))) for slot in slots(config, has_head=True)]
    size = sum(math.prod(slot.spec.shape) for slot, _ in planned) * bits / 8
    free = shutil.disk_usage(next(folder for folder in target.absolute().parents if folder.exists())).free
    if size > free:
        raise MtpError(
            f"{target} needs about {size_text(size)}, and {size_text(free)} is free; use fewer --layers or --experts"
        )
    planter, tokenizer = planter_for(config, acceptance, seed), stand_in_tokenizer(config.vocabulary, target)

    def pieces(slot: Slot, storage: Storage) -> Iterator[Weight]:
        if planter.is_noise(slot):
            yield from planter.noise(slot, storage)
        else:
            values = iter([planter.designed(slot)])
            yield from map(storage.encode, in_gguf_form(config, slot, values) if layout == "gguf" else values)

    tensors = [Planned(slot, storage, pieces(slot, storage)) for slot, storage in planned]
    if layout == "gguf":
        write_file(target, config, tokenizer, tensors, True, progress)
    else:
        with creating(target) as folder:
            write_weights(folder, config, tensors, progress)
            write_json(folder / "config.json", mlx_settings(settings, config, tensors, synthetic=True))
            save_tokenizer(tokenizer, folder)
    written = sum(path.stat().st_size for path in (target.iterdir() if target.is_dir() else [target]))
    shape = {"layers": len(config.recurrent), "experts": config.moe.experts if config.moe else 0}
    return {"path": str(target), "synthetic": True, "format": layout, "quant": scheme, **shape, "bytes": written}
