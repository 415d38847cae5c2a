"""Writes a checkpoint as GGUF, head included."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Floats

from ..checkpoint import Checkpoint, Wiring
from ..config import ModelConfig
from ..files import creating
from ..read.gguf_names import ARCHITECTURE_NAMES, tensor_name
from .gguf_metadata import add_shape, add_tokenizer
from .siblings import Progress
from .tensors import Source, sources

QUANTIZED_TYPES = {4: "Q4_0", 8: "Q8_0"}  # by bits
FLOAT_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def _order(config: ModelConfig, name: str) -> tuple[int, NDArray[np.intp]] | None:
    """An axis that GGUF orders differently, and where each of its entries comes from."""
    module = name.removesuffix(".bias").rpartition(".")[2]
    if config.architecture == "llama" and module in ("q_proj", "k_proj"):  # RoPE's partners become neighbours
        count = config.heads if module == "q_proj" else config.kv_heads
        return 0, np.arange(count * config.head_size).reshape(count, 2, -1).swapaxes(1, 2).ravel()
    gdn = config.gated_delta
    if gdn is None or ".linear_attn." not in name or module == "norm":
        return None
    heads = np.arange(gdn.value_heads).reshape(gdn.key_heads, -1).T.ravel()
    values = np.arange(gdn.value_width).reshape(gdn.value_heads, -1)[heads].ravel()
    if module in ("in_proj_qkv", "conv1d"):
        return 0, np.concatenate([np.arange(2 * gdn.key_width), 2 * gdn.key_width + values])
    return {"in_proj_z": (0, values), "out_proj": (1, values)}.get(module, (0, heads))


def _type(source: Source, dtype: str, bits: int) -> GGMLQuantizationType:
    if not source.is_matrix or source.is_gate:
        return GGMLQuantizationType.F32
    packs = bits and source.spec.shape[-1] % 32 == 0
    return GGMLQuantizationType[QUANTIZED_TYPES[bits] if packs else FLOAT_NAMES[dtype]]


def _encoded(config: ModelConfig, source: Source, kind: GGMLQuantizationType) -> NDArray[Any]:
    pieces: Any = source.pieces("float16" if kind == GGMLQuantizationType.F16 else "float32")
    if order := _order(config, source.name):
        values: Floats = np.concatenate(list(pieces)).take(order[1], order[0])
        pieces = [-np.exp(values) if source.name.endswith("A_log") else values]
    return np.concatenate([gguf.quantize(piece, kind) for piece in pieces])


def write_gguf(checkpoint: Checkpoint, target: Path, dtype: str, bits: int, progress: Progress) -> None:
    """`bits` of 0 writes floats. One tensor is in memory at a time."""
    config, head = checkpoint.config, checkpoint.head
    if head and head.wiring != Wiring():
        raise MtpError(f"GGUF cannot describe a head that is wired {head.wiring}; use --format mlx")
    if config.rope_stretch and config.architecture != "llama":
        raise MtpError(f"GGUF cannot describe RoPE scaling for {config.architecture} here; use --format mlx")
    planned = [(source, _type(source, dtype, bits)) for source in sources(checkpoint)]
    with creating(target) as path:
        writer = gguf.GGUFWriter(path, ARCHITECTURE_NAMES[config.architecture])
        writer.add_name(target.stem)
        main_type = QUANTIZED_TYPES[bits] if bits else FLOAT_NAMES[dtype]
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if main_type == "F32" else f"MOSTLY_{main_type}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        add_shape(writer, config, has_head=head is not None)
        add_tokenizer(writer, checkpoint.tokenizer, config.vocabulary)

        described = np.dtype(np.float32)  # tells the writer that shapes count weights, not bytes
        for source, kind in planned:
            shape = source.spec.shape[1:] if source.name.endswith("shared_expert_gate") else source.spec.shape
            weights, size = gguf.GGML_QUANT_SIZES[kind]
            name = tensor_name(config, source.name, source.of_head)
            writer.add_tensor_info(name, shape, described, math.prod(shape) // weights * size, kind)
        stretch = np.array(config.rope_stretch, np.float32)
        if stretch.size:
            writer.add_tensor_info("rope_freqs.weight", stretch.shape, described, stretch.nbytes)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for done, (source, kind) in enumerate(planned, 1):
                writer.write_tensor_data(_encoded(config, source, kind))
                progress(done, len(planned))
            if stretch.size:
                writer.write_tensor_data(stretch)
        finally:
            writer.close()
