"""Writes a checkpoint as mlx-lm reads it, with the head kept as `language_model.mtp.*`."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.weights import FLOAT_TYPES

from ..checkpoint import Checkpoint
from ..files import creating, read_json, write_json
from ..read.safetensors_file import DTYPES, Entry
from ..read.safetensors_layout import INDEX
from ..schema import with_suffix
from ..tokenizer import TOKENIZER_FILES, VOCABULARY_FILES
from .affine import quantize_affine
from .safetensors_stream import write_safetensors
from .siblings import Progress
from .tensors import Source, sources

FORMAT_VERSION = 1
_SHARD_BYTES = 5 * 2**30


@dataclass(frozen=True)
class _Module:
    source: Source
    name: str
    dtype: str
    bits: int  # 0 leaves it float
    group: int

    def entries(self) -> dict[str, Entry]:
        code = next(code for code, dtype in DTYPES.items() if dtype.name == self.dtype)
        *rows, columns = shape = self.source.spec.shape
        if not self.bits:
            return {with_suffix(self.name): Entry(code, (*shape, 1) if self.source.spec.kind == "conv" else shape, 0)}
        per_group = Entry(code, (*rows, columns // self.group), 0)
        codes = Entry("U32", (*rows, columns * self.bits // 32), 0)
        return {f"{self.name}.weight": codes, f"{self.name}.scales": per_group, f"{self.name}.biases": per_group}

    def pieces(self) -> Iterator[NDArray[Any]]:
        scales, biases = [], []
        for values in self.source.pieces(self.dtype):
            if not self.bits:
                yield values.astype(FLOAT_TYPES[self.dtype])
                continue
            packed = quantize_affine(values, self.bits, self.group, self.dtype)
            scales.append(packed.scales)
            biases.append(packed.biases)
            yield packed.data
        yield from map(np.asarray, scales + biases)


def _plan(source: Source, hybrid: bool, dtype: str, bits: int, group: int) -> _Module:
    inside = "mtp." if source.of_head else "" if source.name == "lm_head" else "model."
    if not source.is_matrix or source.name == "fc" or source.spec.shape[-1] % group:
        bits = 0
    name = "language_model." * hybrid + inside + source.name
    return _Module(
        source, name, "float32" if name.endswith("A_log") else dtype, 8 if bits and source.is_gate else bits, group
    )


def _config(checkpoint: Checkpoint, modules: list[_Module], bits: int, group: int) -> dict[str, Any]:
    stale = ("quantization", "mlx_lm_extra_tensors", "mtplx_", "mtp_bench", "vision_config")
    config = {
        key: value for key, value in read_json(checkpoint.path / "config.json").items() if not key.startswith(stale)
    }
    config |= {"model_type": checkpoint.config.architecture, "tie_word_embeddings": checkpoint.config.tied}
    if config.get("text_config"):
        config["text_config"]["tie_word_embeddings"] = checkpoint.config.tied
    if bits:
        overrides = {m.name: {"group_size": group, "bits": m.bits} for m in modules if m.bits not in (0, bits)}
        config["quantization"] = {"group_size": group, "bits": bits, "mode": "affine", **overrides}
        config["quantization_config"] = config["quantization"]
    if head := checkpoint.head:
        config["mtp_bench"] = {"format_version": FORMAT_VERSION, "head_norms": "shifted"}
        if head.wiring.pre_norm or head.wiring.hidden_first:
            config["mtplx_mtp_contract"] = {
                **dict.fromkeys(
                    ("base_hidden_variant", "hidden_variant"), "pre_norm" if head.wiring.pre_norm else "post_norm"
                ),
                "concat_order": "hidden_embedding" if head.wiring.hidden_first else "embedding_hidden",
            }
    return config


def write_mlx(checkpoint: Checkpoint, target: Path, dtype: str, bits: int, group: int, progress: Progress) -> None:
    """`bits` of 0 writes floats. A matrix whose width is no multiple of `group` stays float."""
    modules = [_plan(source, checkpoint.config.hybrid, dtype, bits, group) for source in sources(checkpoint)]
    shards: list[list[_Module]] = [[]]
    filled = total = 0
    for module in modules:
        size = sum(entry.nbytes for entry in module.entries().values())
        if filled and filled + size > _SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(module)
        filled, total = filled + size, total + size
    done = 0

    def pieces(shard: list[_Module]) -> Iterator[NDArray[Any]]:
        nonlocal done
        for module in shard:
            for piece in module.pieces():
                done += piece.nbytes
                progress(done, total)
                yield piece

    with creating(target) as folder:
        folder.mkdir()
        places: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
            entries = {name: entry for module in shard for name, entry in module.entries().items()}
            write_safetensors(folder / file, entries, {"format": "mlx"}, pieces(shard))
            places |= dict.fromkeys(entries, file)
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
        write_json(folder / "config.json", _config(checkpoint, modules, bits, group))
        for name in (*TOKENIZER_FILES, *VOCABULARY_FILES, "generation_config.json", "LICENSE"):
            if (checkpoint.path / name).exists():
                shutil.copyfile(checkpoint.path / name, folder / name)
