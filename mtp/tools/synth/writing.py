"""What `mtp synth` does: from a real config to a stand-in's files."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Weight
from mtp_runtime.config import ModelConfig, Sight
from mtp_runtime.families import family_of
from mtp_runtime.files import creating, read_json, refuse_existing, write_json
from mtp_runtime.footprint import size_text
from mtp_runtime.read.config_json import parse_config
from mtp_runtime.write.assistant import adding_assistant, place_beside, write_assistant
from mtp_runtime.write.gguf_export import gguf_storage, in_gguf_form, write_file
from mtp_runtime.write.mlx_config import spelt_out
from mtp_runtime.write.mlx_folder import mlx_settings, mlx_storage, save_tokenizer, write_weights
from mtp_runtime.write.siblings import Progress
from mtp_runtime.write.tensors import Parameter, Planned, Storage, parameters

from .assistant import NARROWEST, assistant_width, planted_assistant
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
_ASSISTANT_BITS = {"q4_0": 4, "q4_k_m": 8, "affine4": 4, "mixed2": 4}
_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "f16": "fp16", "4bit": "affine4", "2bit": "mixed2", "q4_k": "q4_k_m"}
_SHAPES = {name: Path(__file__).with_name(f"{name}.json") for name in ("35b-a3b", "26b-a4b")}


def _resized_gemma(real: ModelConfig, layers: int | None, experts: int | None, origin: Path) -> dict[str, Any]:
    count = layers or len(real.recurrent)
    sights = (*(real.sight(layer % len(real.recurrent)) for layer in range(count - 1)), Sight())
    if not any(sight.window for sight in sights):
        raise MtpError("a stand-in for Gemma 4 needs a sliding layer and a global one; use more --layers")
    if real.width % NARROWEST or real.width == NARROWEST:
        raise MtpError(f"{origin}: a stand-in's assistant needs a hidden_size of 512, 768, 1024...; give one of those")
    shared = max(0, count - real.cached_layers) if real.shared_kv_layers else 0
    config = replace(real, recurrent=(False,) * count, sights=sights, shared_kv_layers=shared, tied=False)
    config = replace(config, moe=real.moe and replace(real.moe, experts=experts or real.moe.experts))
    return spelt_out({"model_type": real.architecture, "eos_token_id": real.vocabulary - 1}, config)


def _resized(path: Path | None, layers: int | None, experts: int | None) -> tuple[dict[str, Any], ModelConfig]:
    origin = _SHAPES["35b-a3b"] if path is None else path / "config.json" if path.is_dir() else path
    origin = origin if origin.exists() else _SHAPES.get(str(origin).lower(), origin)
    original = read_json(origin)
    real = parse_config(original, origin)
    if not family_of(real).nested or real.vocabulary < SMALLEST:
        raise MtpError(f"{origin} is not a Qwen3.5 or Gemma 4 config with {SMALLEST} tokens or more; give one that is")
    if experts and not (real.moe and experts >= real.moe.top_k):
        raise MtpError(
            f"--experts must be at least {real.moe.top_k}" if real.moe else "a dense model takes no --experts"
        )
    if real.recipe.has_assistant:
        return (settings := _resized_gemma(real, layers, experts, origin)), parse_config(settings, origin)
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
    is_wide = favoured and parameter.name.endswith(("v_proj", "in_proj_qkv", "down_proj"))
    if parameter.spec.shape[-1] % 256:  # llama.cpp's types for rows that are no whole number of K blocks
        return "Q8_0" if is_wide else "Q5_0"
    return "Q6_K" if is_wide else "Q4_K"


def _float_type(scheme: str) -> str:
    return "float16" if scheme == "fp16" else "bfloat16"


def _storage(parameter: Parameter, scheme: str, layout: str, layers: int) -> Storage:
    dtype = _float_type(scheme)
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
    beside = place_beside(target, layout) if config.recipe.has_assistant else None
    if beside:
        refuse_existing(beside)
    if overlap is not None:
        checked_overlap(config.moe, overlap)
    planned = [
        (parameter, _storage(parameter, scheme, layout, len(config.recurrent)))
        for parameter in parameters(config, has_head=not beside)
    ]
    size = sum(math.prod(parameter.spec.shape) for parameter, _ in planned) * bits / 8
    free = shutil.disk_usage(next(folder for folder in target.absolute().parents if folder.exists())).free
    if size > free:
        raise MtpError(
            f"{target} needs about {size_text(size)}, and {size_text(free)} is free; use fewer --layers or --experts"
        )
    planter, tokenizer = planter_for(config, acceptance, seed), stand_in_tokenizer(config.vocabulary, target)
    storages = {parameter.name: storage for parameter, storage in planned}
    read_width = assistant_width(config) if beside else None
    planter = replace(planter, overlap=overlap, embedding=storages["embed_tokens"], read_width=read_width)

    def pieces(parameter: Parameter, storage: Storage) -> Iterator[Weight]:
        if planter.is_noise(parameter):
            yield from planter.noise(parameter, storage)
        else:
            values = iter([planter.designed(parameter)])
            yield from map(storage.encode, in_gguf_form(config, parameter, values) if layout == "gguf" else values)

    def add(path: Path) -> None:
        assistant, dtype = planted_assistant(planter, storages["lm_head"], path), _float_type(scheme)
        write_assistant(assistant, path, layout, dtype, _ASSISTANT_BITS.get(scheme, 0), 64, tokenizer, progress)

    tensors = [Planned(parameter, storage, pieces(parameter, storage)) for parameter, storage in planned]
    with adding_assistant(target, layout, add if beside else None) as path:
        if layout == "gguf":
            write_file(path, config, tokenizer, tensors, True, progress)
        else:
            with creating(path) as folder:
                write_weights(folder, config, tensors, progress)
                write_json(folder / "config.json", mlx_settings(settings, config, tensors, synthetic=True))
                save_tokenizer(tokenizer, folder)
    files = target.rglob("*.*") if target.is_dir() else filter(None, [target, beside])
    written = sum(path.stat().st_size for path in files)
    shape = {
        "layers": len(config.recurrent),
        "experts": config.moe.experts if config.moe else 0,
        "expert_overlap": overlap,
    }
    return {"path": str(target), "synthetic": True, "format": layout, "quant": scheme, **shape, "bytes": written}
