"""Writes Gemma 4's assistant, as a folder or as llama.cpp reads it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mtp_kernels.errors import MtpWarning

from ..checkpoint import HeadWeights
from ..families.gemma4 import ASSISTANT_TYPES
from ..files import creating
from ..head_kinds.assistant import CENTROIDS, FOLDER, ORDERING, AssistantDesign
from ..tokenizer import Tokenizer
from .drafter_folder import write_drafter
from .mlx_config import spelt_out
from .siblings import Progress
from .tensors import Parameter, Planned, checked_values


def place_beside(model: Path, layout: str) -> Path:
    """Where the assistant of that model is found without `--head`."""
    return model.with_name(f"mtp-{model.name}") if layout == "gguf" else model / FOLDER


@contextmanager
def adding_assistant(model: Path, layout: str, write: Callable[[Path], None] | None) -> Iterator[Path]:
    """Yields the path to write a model to. It appears only with its assistant, if there is one to `write`."""
    if write is None:
        yield model
    elif layout == "gguf":
        with creating(place_beside(model, layout)) as path:
            write(path)
            yield model
    else:
        with creating(model) as folder:
            yield folder
            write(place_beside(folder, layout))


def _settings(design: AssistantDesign) -> dict[str, Any]:
    settings = {
        "model_type": ASSISTANT_TYPES[0],
        "architectures": ["Gemma4AssistantForCausalLM"],
        "backbone_hidden_size": design.target_width,
        "tie_word_embeddings": True,
        "use_ordered_embeddings": bool(design.clusters),
        "text_config": spelt_out({}, design.body)["text_config"],
    }
    clusters = {"num_centroids": design.clusters, "centroid_intermediate_top_k": design.kept_clusters}
    return settings | (clusters if design.clusters else {})


def write_assistant(
    head: HeadWeights,
    target: Path,
    layout: str,
    dtype: str,
    bits: int,
    group: int,
    tokenizer: Tokenizer | None,
    progress: Progress,
) -> None:
    """`bits` of 0 writes floats. llama.cpp needs the tokenizer, to compare it with the target's."""
    design, tensors = head.design, []
    assert isinstance(design, AssistantDesign)
    if layout != "gguf":
        return write_drafter(head, target, dtype, bits, group, progress, _settings(design))
    from .gguf_export import QUANTIZED_TYPES, gguf_storage, write_file

    if design.clusters:
        notice = f"GGUF has no place for the clusters of {head.file.parent}, so the assistant will score every token"
        warnings.warn(notice, MtpWarning, stacklevel=2)
    for name, spec in design.schema().items():
        if name not in (CENTROIDS, ORDERING):
            storage = gguf_storage(parameter := Parameter(name, False, spec), dtype, QUANTIZED_TYPES.get(bits))
            values = checked_values(head.tensors[name], storage, head.file, name)
            tensors.append(Planned(parameter, storage, map(storage.encode, values)))
    keys = {"embedding_length_out": design.target_width, "nextn_predict_layers": len(design.body.recurrent)}
    write_file(target, design.body, tokenizer, tensors, False, progress, more_keys=keys)
