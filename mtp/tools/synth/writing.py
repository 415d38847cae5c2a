"""What `mtp synth` does: from a real config to a stand-in's files."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Weight
from mtp_runtime.config import ModelConfig
from mtp_runtime.families import family_of
from mtp_runtime.files import creating, read_json, refuse_existing, write_json
from mtp_runtime.footprint import size_text
from mtp_runtime.read.config_json import parse_config
from mtp_runtime.write.gguf_export import gguf_storage, in_gguf_form, write_file
from mtp_runtime.write.mlx_folder import mlx_settings, mlx_storage, save_tokenizer, write_weights
from mtp_runtime.write.siblings import Progress
from mtp_runtime.write.tensors import Parameter, Planned, Storage, parameters

from .planting import planter_for
from .routing import checked_overlap
from .vocabulary import SMALLEST, stand_in_tokenizer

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
_DEFAULT_CONFIG = Path(__file__).with_name("35b-a3b.json")


def _resized(path: Path | None, layers: int | None, experts: int | None) -> tuple[dict[str, Any], ModelConfig]:
    origin = _DEFAULT_CONFIG if path is None else path / "config.json" if path.is_dir() else path
    original = read_json(origin)
    real = parse_config(original, origin)
    if not (real.recipe.holds_head and family_of(real).nested) or real.vocabulary < SMALLEST:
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


def _k_quant(parameter: Parameter, layers: int) -> str:
    """A tensor's type, as in Q4_K_M: six bits for the output, and for the values and `down` of half the layers."""
    if not parameter.name.startswith("layers."):
        return "Q6_K" if parameter.name == "lm_head" else "Q4_K"
    layer, edge = int(parameter.name.split(".")[1]), layers // 8
    favoured = not edge <= layer < 7 * layers // 8 or (layer - edge) % 3 == 2
    return "Q6_K" if favoured and parameter.name.endswith(("v_proj", "in_proj_qkv", "down_proj")) else "Q4_K"


def _storage(parameter: Parameter, scheme: str, layout: str, layers: int) -> Storage:
    dtype = "float16" if scheme == "fp16" else "bfloat16"
    if layout == "gguf":
        packed = {"q4_0": "Q4_0", "q4_k_m": _k_quant(parameter, layers)}.get(scheme)
        return gguf_storage(
            parameter, "float16" if packed else dtype, "Q8_0" if packed and parameter.name == "fc" else packed
        )
    bits = 4 if scheme == "affine4" else 0
    if scheme == "mixed2":  # as oQ2 does, it spends its bits on what every token reads
        bits = {"switch_mlp": 2, "mlp": 2, "shared_expert": 8, "linear_attn": 5, "self_attn": 6}.get(
            ["", *parameter.name.split(".")][-2], 4
        )
    return mlx_storage(parameter, dtype, bits, 64)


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
    overlap: float | None = None,
) -> dict[str, Any]:
    """Writes a stand-in, and returns a summary of what was written."""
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
    if overlap is not None:
        checked_overlap(config.moe, overlap)
    planned = [
        (parameter, _storage(parameter, scheme, layout, len(config.recurrent)))
        for parameter in parameters(config, has_head=True)
    ]
    size = sum(math.prod(parameter.spec.shape) for parameter, _ in planned) * bits / 8
    free = shutil.disk_usage(next(folder for folder in target.absolute().parents if folder.exists())).free
    if size > free:
        raise MtpError(
            f"{target} needs about {size_text(size)}, and {size_text(free)} is free; use fewer --layers or --experts"
        )
    planter, tokenizer = planter_for(config, acceptance, seed), stand_in_tokenizer(config.vocabulary, target)
    embedding = next(storage for parameter, storage in planned if parameter.name == "embed_tokens")
    planter = replace(planter, overlap=overlap, embedding=embedding)

    def pieces(parameter: Parameter, storage: Storage) -> Iterator[Weight]:
        if planter.is_noise(parameter):
            yield from planter.noise(parameter, storage)
        else:
            values = iter([planter.designed(parameter)])
            yield from map(storage.encode, in_gguf_form(config, parameter, values) if layout == "gguf" else values)

    tensors = [Planned(parameter, storage, pieces(parameter, storage)) for parameter, storage in planned]
    if layout == "gguf":
        write_file(target, config, tokenizer, tensors, True, progress)
    else:
        with creating(target) as folder:
            write_weights(folder, config, tensors, progress)
            write_json(folder / "config.json", mlx_settings(settings, config, tensors, synthetic=True))
            save_tokenizer(tokenizer, folder)
    written = sum(path.stat().st_size for path in (target.iterdir() if target.is_dir() else [target]))
    shape = {
        "layers": len(config.recurrent),
        "experts": config.moe.experts if config.moe else 0,
        "expert_overlap": overlap,
    }
    return {"path": str(target), "synthetic": True, "format": layout, "quant": scheme, **shape, "bytes": written}
