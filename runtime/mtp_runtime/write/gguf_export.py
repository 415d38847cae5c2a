"""Writes a model as GGUF, head included."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Floats

from ..checkpoint import Checkpoint, Wiring
from ..config import ModelConfig
from ..families import family_of
from ..families.gemma4 import ASSISTANT_IN_GGUF
from ..files import creating
from ..read.gguf_names import FLOAT_NAMES, ROPE_FACTORS, SYNTHETIC_KEY, tensor_name
from ..tokenizer import Tokenizer
from .gguf_metadata import add_defaults, add_shape, add_tokenizer, rope_factors
from .gguf_order import reordered
from .siblings import Progress
from .tensors import Parameter, Planned, Storage, reencoded

QUANTIZED_TYPES = {4: "Q4_0", 8: "Q8_0"}  # by bits


def in_gguf_form(config: ModelConfig, parameter: Parameter, pieces: Iterator[Floats]) -> Iterator[Floats]:
    for values in reordered(config, parameter.name, pieces, to_gguf=True):
        yield -np.exp(values) if parameter.name.endswith("A_log") else values


def gguf_storage(parameter: Parameter, dtype: str, packed: str | None) -> Storage:
    if not parameter.is_matrix or parameter.is_gate:
        return Storage("float32")
    fits = packed and parameter.spec.shape[-1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[packed]][0] == 0
    return Storage(packed if packed and fits else dtype)


def write_file(
    target: Path,
    config: ModelConfig,
    tokenizer: Tokenizer | None,
    tensors: list[Planned],
    synthetic: bool,
    progress: Progress,
    source: Checkpoint | None = None,
    more_keys: Mapping[str, int] = {},
) -> None:
    """Writes the tensors and what describes them, with the stop tokens and sampling defaults of any `source`."""
    stretch = rope_factors(config)
    with creating(target) as path:
        writer = gguf.GGUFWriter(path, family_of(config).gguf_name if config.cached_layers else ASSISTANT_IN_GGUF)
        writer.add_name(target.stem)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        if synthetic:
            writer.add_bool(SYNTHETIC_KEY, True)
        add_shape(writer, config, has_head=any(tensor.parameter.of_head for tensor in tensors))
        for key, value in more_keys.items():
            writer.add_uint32(f"{writer.arch}.{key}", value)
        add_tokenizer(writer, tokenizer, config.vocabulary)
        if source:
            add_defaults(writer, source)

        in_weights, total, done = np.dtype(np.float32), 0, 0  # tells the writer that shapes do not count bytes
        for parameter, encoding in ((tensor.parameter, tensor.storage.encoding) for tensor in tensors):
            shape = parameter.spec.shape[1:] if parameter.name.endswith("shared_expert_gate") else parameter.spec.shape
            kind = gguf.GGMLQuantizationType[FLOAT_NAMES.get(encoding, encoding)]
            weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            size = math.prod(shape) // weights * block_bytes
            writer.add_tensor_info(
                tensor_name(config, parameter.name, parameter.of_head), shape, in_weights, size, kind
            )
            total += size
        if stretch.size:
            writer.add_tensor_info(ROPE_FACTORS, stretch.shape, in_weights, stretch.nbytes)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()

        with path.open("ab") as file:  # the writer would need each tensor whole
            for tensor in tensors:
                writer.write_padding(file, file.tell())
                for piece in tensor.pieces:
                    done += file.write(np.ascontiguousarray(piece.data).view(np.uint8).data)
                    progress(done, total)
            writer.write_padding(file, file.tell())
            file.write(stretch.tobytes())
            writer.write_padding(file, file.tell())


def write_gguf(checkpoint: Checkpoint, target: Path, dtype: str, bits: int, progress: Progress) -> None:
    """Writes a checkpoint as one file. `bits` of 0 writes floats."""
    if checkpoint.head and checkpoint.head.wiring != Wiring():
        raise MtpError(f"GGUF cannot describe a head that is wired {checkpoint.head.wiring}; use --format mlx")
    if checkpoint.head and (moe := checkpoint.config.moe) and checkpoint.head.experts != moe.experts:
        counts = f"a head with {checkpoint.head.experts} experts on a trunk with {moe.experts}"
        raise MtpError(f"one GGUF file cannot describe {counts}; use --format mlx")
    choose = partial(gguf_storage, dtype=dtype, packed=QUANTIZED_TYPES.get(bits))
    joined = [group for group in family_of(checkpoint.config).joined(checkpoint.config) if not group.split_in_gguf]
    tensors = reencoded(checkpoint, choose, joined, partial(in_gguf_form, checkpoint.config))
    write_file(target, checkpoint.config, checkpoint.tokenizer, tensors, checkpoint.synthetic, progress, checkpoint)
