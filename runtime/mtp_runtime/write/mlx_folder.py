"""Writes a model as mlx-lm reads it, with the head kept as `language_model.mtp.*`."""

import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..checkpoint import Checkpoint
from ..config import ModelConfig
from ..files import creating, read_json, write_json
from ..read.safetensors_file import DTYPES, Entry
from ..read.safetensors_layout import INDEX
from ..schema import with_suffix
from ..tokenizer import TOKENIZER_FILES, VOCABULARY_FILES
from .safetensors_stream import write_safetensors
from .siblings import Progress
from .tensors import Planned, Slot, Storage, reencoded

FORMAT_VERSION = 1
_SHARD_BYTES = 5 * 2**30
_CODES = {dtype.name: code for code, dtype in DTYPES.items()}


def mlx_storage(slot: Slot, dtype: str, bits: int, group: int) -> Storage:
    """`bits` of 0 means floats. A matrix whose width is no multiple of `group` stays float too."""
    if not bits or not slot.is_matrix or slot.name == "fc" or slot.spec.shape[-1] % group:
        return Storage("float32" if slot.name.endswith("A_log") else dtype)
    return Storage(f"affine{8 if slot.is_gate else bits}", group, dtype)


def _module(config: ModelConfig, slot: Slot) -> str:
    inside = "mtp." if slot.of_head else "" if slot.name == "lm_head" else "model."
    return "language_model." * config.hybrid + inside + slot.name


def _entries(config: ModelConfig, tensor: Planned) -> dict[str, Entry]:
    module, storage, spec = _module(config, tensor.slot), tensor.storage, tensor.slot.spec
    if not storage.group:
        return {with_suffix(module): Entry(_CODES[storage.encoding], spec.shape + (1,) * (spec.kind == "conv"), 0)}
    *rows, columns = spec.shape
    per_group = Entry(_CODES[storage.scale_type], (*rows, columns // storage.group), 0)
    codes = Entry("U32", (*rows, columns * int(storage.encoding[-1]) // 32), 0)
    return {f"{module}.weight": codes, f"{module}.scales": per_group, f"{module}.biases": per_group}


def mlx_settings(
    original: Mapping[str, Any], config: ModelConfig, tensors: list[Planned], synthetic: bool
) -> dict[str, Any]:
    stale = ("quantization", "mlx_lm_extra_tensors", "mtplx_", "vision_config")
    settings = {key: value for key, value in original.items() if not key.startswith(stale)}
    settings |= {"model_type": config.architecture, "tie_word_embeddings": config.tied}
    if settings.get("text_config"):
        settings["text_config"] = settings["text_config"] | {"tie_word_embeddings": config.tied}
    if not config.hybrid:  # mlx-lm would ignore these models' `rope_parameters`, and use its defaults
        settings["rope_theta"] = config.rope_theta
        settings["rope_scaling"] = (
            (settings.get("rope_scaling") or settings.get("rope_parameters")) if config.rope_stretch else None
        )
    schemes = {
        _module(config, tensor.slot): {"group_size": tensor.storage.group, "bits": int(tensor.storage.encoding[-1])}
        for tensor in tensors
        if tensor.storage.group
    }
    if schemes:
        usual = min(schemes.values(), key=lambda scheme: scheme["bits"])
        overrides = {module: scheme for module, scheme in schemes.items() if scheme != usual}
        settings["quantization"] = settings["quantization_config"] = {**usual, "mode": "affine", **overrides}
    return settings | {"mtp_bench": {"format_version": FORMAT_VERSION, "head_norms": "shifted", "synthetic": synthetic}}


def write_weights(folder: Path, config: ModelConfig, tensors: list[Planned], progress: Progress) -> None:
    shards: list[list[Planned]] = [[]]
    filled = total = done = 0
    for tensor in tensors:
        size = sum(entry.nbytes for entry in _entries(config, tensor).values())
        if filled and filled + size > _SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled, total = filled + size, total + size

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

    folder.mkdir()
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        entries = {name: entry for tensor in shard for name, entry in _entries(config, tensor).items()}
        write_safetensors(folder / file, entries, {"format": "mlx"}, arrays(shard))
        places |= dict.fromkeys(entries, file)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def write_mlx(checkpoint: Checkpoint, target: Path, dtype: str, bits: int, group: int, progress: Progress) -> None:
    tensors = reencoded(checkpoint, partial(mlx_storage, dtype=dtype, bits=bits, group=group))
    settings = mlx_settings(
        read_json(checkpoint.path / "config.json"), checkpoint.config, tensors, checkpoint.synthetic
    )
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
        write_json(folder / "config.json", settings)
        for name in (*TOKENIZER_FILES, *VOCABULARY_FILES, "generation_config.json", "LICENSE"):
            if (checkpoint.path / name).exists():
                shutil.copyfile(checkpoint.path / name, folder / name)
