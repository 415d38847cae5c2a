"""Writes a model as mlx-lm reads it, with the head kept where mlx-lm passes over it."""

import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..checkpoint import Checkpoint
from ..config import ModelConfig
from ..families import family_of
from ..files import creating, read_json, write_json
from ..read.safetensors_file import DTYPES, Entry
from ..read.safetensors_layout import INDEX, SIDECAR
from ..schema import with_suffix
from ..tokenizer import TOKENIZER_FILES, VOCABULARY_FILES, Tokenizer
from .mlx_config import from_gguf, generation_settings, spelt_out, with_nested_yarn, yarn_section
from .safetensors_stream import write_safetensors
from .siblings import Progress
from .tensors import Parameter, Planned, Storage, reencoded
from .towers import add_tower

FORMAT_VERSION = 1
_SHARD_BYTES = 5 * 2**30
_CODES = {dtype.name: code for code, dtype in DTYPES.items()}


def mlx_storage(parameter: Parameter, dtype: str, bits: int, group: int) -> Storage:
    """How to store a tensor. `bits` of 0 means floats, as does a width that is no multiple of `group`."""
    if not bits or not parameter.is_matrix or parameter.name == "fc" or parameter.spec.shape[-1] % group:
        return Storage("float32" if parameter.name.endswith("A_log") else dtype)
    return Storage(f"affine{8 if parameter.is_gate else bits}", group, dtype)


def _module(config: ModelConfig, parameter: Parameter) -> str:
    inside = "mtp." if parameter.of_head else "" if parameter.name == "lm_head" else "model."
    family = family_of(config)
    return "language_model." * family.nested + inside + family.mlx_name(parameter.name)


def _in_sidecar(config: ModelConfig, tensor: Planned) -> bool:
    """Whether a tensor needs a file apart. mlx-lm drops a head's tensors only from a nested model."""
    return tensor.parameter.of_head and not family_of(config).nested


def _entries(config: ModelConfig, tensor: Planned) -> dict[str, Entry]:
    module, storage, spec = _module(config, tensor.parameter), tensor.storage, tensor.parameter.spec
    if not storage.group:
        return {with_suffix(module): Entry(_CODES[storage.encoding], spec.shape + (1,) * (spec.kind == "conv"), 0)}
    *rows, columns = spec.shape
    per_group = Entry(_CODES[storage.scale_type], (*rows, columns // storage.group), 0)
    codes = Entry("U32", (*rows, columns * int(storage.encoding[-1]) // 32), 0)
    return {f"{module}.weight": codes, f"{module}.scales": per_group, f"{module}.biases": per_group}


def mlx_settings(
    original: Mapping[str, Any], config: ModelConfig, tensors: list[Planned], synthetic: bool
) -> dict[str, Any]:
    stale = ("quantization", "quantize_activations", "mlx_lm_extra_tensors", "mtplx_", "vision_config")
    settings = {key: value for key, value in original.items() if not key.startswith(stale)}
    settings |= {"model_type": config.architecture, "tie_word_embeddings": config.tied}
    if settings.get("text_config"):
        text = {key: value for key, value in settings["text_config"].items() if not key.startswith(stale)}
        settings["text_config"] = text | {"tie_word_embeddings": config.tied}
    if not (family := family_of(config)).nested:  # mlx-lm knows neither their `rope_parameters` nor their defaults
        settings |= family.to_config(config) | {"head_dim": config.head_size, "attention_bias": "o" in config.biased}
        settings |= {"partial_rotary_factor": config.rotated / config.head_size} if config.gated_delta else {}
        settings["rope_theta"] = config.rope_theta
        stretch = (settings.get("rope_scaling") or settings.get("rope_parameters")) if config.rope_stretch else None
        settings["rope_scaling"] = yarn_section(config.yarn) if config.yarn else stretch
    elif config.global_attention:  # mlx-lm has other defaults for these, and lacks transformers' newer keys
        settings = spelt_out(settings, config)
    elif config.yarn:
        settings = with_nested_yarn(settings, config)
    schemes = {
        _module(config, tensor.parameter): {
            "group_size": tensor.storage.group,
            "bits": int(tensor.storage.encoding[-1]),
        }
        for tensor in tensors
        if tensor.storage.group
    }
    if schemes:
        usual = min(schemes.values(), key=lambda scheme: scheme["bits"])
        overrides = {module: scheme for module, scheme in schemes.items() if scheme != usual}
        settings["quantization"] = settings["quantization_config"] = {**usual, "mode": "affine", **overrides}
    ours = {"format_version": FORMAT_VERSION, "head_norms": "shifted", "synthetic": synthetic}
    ours |= {"head_file": SIDECAR} if any(_in_sidecar(config, tensor) for tensor in tensors) else {}
    return settings | {"mtp_bench": ours}


def write_weights(folder: Path, config: ModelConfig, tensors: list[Planned], progress: Progress) -> None:
    shards: list[list[Planned]] = [[]]
    beside: list[Planned] = []
    filled = total = done = 0
    for tensor in tensors:
        size = sum(entry.nbytes for entry in _entries(config, tensor).values())
        total += size
        if _in_sidecar(config, tensor):
            beside.append(tensor)
            continue
        if filled and filled + size > _SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += size

    def arrays(shard: list[Planned]) -> Iterator[NDArray[Any]]:
        nonlocal done
        for tensor in shard:
            scales, biases = [], []
            for piece in tensor.pieces:
                scales.append(piece.scales)
                biases.append(piece.biases)
                done += piece.nbytes
                progress(done, total)
                yield piece.data
            yield from (array for array in scales + biases if array is not None)

    def write(file: str, shard: list[Planned]) -> dict[str, str]:
        entries = {name: entry for tensor in shard for name, entry in _entries(config, tensor).items()}
        write_safetensors(folder / file, entries, {"format": "mlx"}, arrays(shard))
        return dict.fromkeys(entries, file)

    folder.mkdir()
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        places |= write(file, shard)
    if beside:
        write(SIDECAR, beside)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    (folder / "tokenizer.json").write_text(tokenizer.backend.to_str(), encoding="utf-8")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tokenizer.stored_templates}
    write_json(folder / "tokenizer_config.json", settings | tokenizer.special)


def _write_companions(checkpoint: Checkpoint, folder: Path) -> None:
    """The tokenizer, the template and the generation config."""
    if checkpoint.path.is_dir():
        for name in (*TOKENIZER_FILES, *VOCABULARY_FILES, "generation_config.json", "LICENSE"):
            if (checkpoint.path / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(checkpoint.path / name, folder / name)
        return
    write_json(folder / "generation_config.json", generation_settings(checkpoint))
    if checkpoint.tokenizer:
        save_tokenizer(checkpoint.tokenizer, folder)


def write_mlx(
    checkpoint: Checkpoint, target: Path, dtype: str, bits: int, group: int, progress: Progress, tower: bool = False
) -> None:
    if checkpoint.path.is_dir():
        original = read_json(checkpoint.path / "config.json")
    else:
        checkpoint, original = from_gguf(checkpoint)
    joined = family_of(checkpoint.config).joined(checkpoint.config)
    tensors = reencoded(checkpoint, partial(mlx_storage, dtype=dtype, bits=bits, group=group), joined)
    settings = mlx_settings(original, checkpoint.config, tensors, checkpoint.synthetic)
    if (head := checkpoint.head) and (head.wiring.pre_norm or head.wiring.hidden_first):
        hidden = "pre_norm" if head.wiring.pre_norm else "post_norm"
        order = "hidden_embedding" if head.wiring.hidden_first else "embedding_hidden"
        settings["mtplx_mtp_contract"] = {
            "base_hidden_variant": hidden,
            "hidden_variant": hidden,
            "concat_order": order,
        }
    with creating(target) as folder:
        write_weights(folder, checkpoint.config, tensors, progress)
        write_json(folder / "config.json", settings | (add_tower(checkpoint, folder, dtype) if tower else {}))
        _write_companions(checkpoint, folder)
