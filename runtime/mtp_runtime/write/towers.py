"""Writes a vision tower: into an MLX folder, or as an mmproj file. It stays in floats, as other converters leave it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import FLOAT_TYPES

from ..checkpoint import Checkpoint
from ..files import creating, read_json, write_json
from ..read.safetensors_file import DTYPES, Entry
from ..read.safetensors_layout import INDEX
from ..read.tower_folder import PROCESSOR_FILES
from ..read.towers import PLACEHOLDER, mmproj_beside
from ..vision.config import CHANNELS, TowerConfig, Vision
from .safetensors_stream import write_safetensors
from .siblings import overflow_error

_SHARD = "model-vision.safetensors"
_CODES = {dtype.name: code for code, dtype in DTYPES.items()}
_MARKS = {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"}
_MARKS |= {"video_token_id": "<|video_pad|>"}


def check_describable(checkpoint: Checkpoint, layout: str) -> None:
    """Refuses a tower whose settings would be lost on the way to the other layout."""
    vision, tokenizer = checkpoint.vision, checkpoint.tokenizer
    tower, usual_axes = vision.tower, tuple(pair % 3 for pair in range(len(vision.axes)))
    lost = {"M-RoPE sections": vision.axes != usual_axes and (layout == "gguf" or checkpoint.format == "gguf")}
    if layout == "gguf":
        lost |= {"RoPE base": tower.rope_theta != TowerConfig.rope_theta, "temporal patch size": tower.frames != 2}
        lost |= {"placeholder token": not tokenizer or tokenizer.backend.token_to_id(PLACEHOLDER) != vision.token}
    else:
        lost |= {"norm epsilon": tower.eps != TowerConfig.eps}
    for setting in filter(lost.get, lost):
        raise MtpError(f"{layout} output cannot describe the {setting} of {vision.origin}")


def _values(vision: Vision, name: str, dtype: str) -> NDArray[Any]:
    values = vision.tensors[name].decode()
    if not np.isfinite(size := np.abs(values).max()):
        raise MtpError(f"{vision.origin}: the tower's {name} holds a NaN or an infinity; download it again")
    if dtype == "float16" and size >= 65520:
        raise overflow_error(vision.origin, name, size)
    tower, cast = vision.tower, values.astype(FLOAT_TYPES[dtype])
    return cast.reshape(-1, CHANNELS, tower.frames, tower.patch, tower.patch) if "patch_embed.proj.w" in name else cast


def _implied_settings(checkpoint: Checkpoint, folder: Path) -> dict[str, Any]:
    """What a GGUF source has no files for: it writes the processor's, and returns the config's."""
    vision, tokenizer = checkpoint.vision, checkpoint.tokenizer
    tower, scaling = vision.tower, vision.preprocessing
    patching = {"patch_size": tower.patch, "temporal_patch_size": tower.frames}
    processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": scaling.least_pixels, "longest_edge": scaling.most_pixels},
        "image_mean": scaling.mean,
        "image_std": scaling.deviation,
        "resample": scaling.resample,
        "merge_size": tower.merge,
    }
    write_json(folder / PROCESSOR_FILES[1], processor | patching)
    shape = {
        "model_type": checkpoint.config.architecture,
        "depth": tower.blocks,
        "hidden_size": tower.width,
        "num_heads": tower.heads,
        "intermediate_size": tower.mlp_width,
        "out_hidden_size": tower.out_width,
        "spatial_merge_size": tower.merge,
        "num_position_embeddings": tower.table_side**2,
        "deepstack_visual_indexes": [],
    }
    marks = {key: tokenizer and tokenizer.backend.token_to_id(text) for key, text in _MARKS.items()}
    known = {key: token for key, token in marks.items() if token is not None}
    return {"vision_config": shape | patching, "image_token_id": vision.token, **known}


def add_tower(checkpoint: Checkpoint, folder: Path, dtype: str) -> dict[str, Any]:
    """Adds the tower to an MLX folder that has its trunk, as mlx-vlm reads it. Returns the keys for its config."""
    vision, tower = checkpoint.vision, checkpoint.vision.tower
    shapes = tower.shapes() | {"patch_embed.proj.weight": (tower.width, tower.frames, *[tower.patch] * 2, CHANNELS)}
    entries = {f"vision_tower.{name}": Entry(_CODES[dtype], shape, 0) for name, shape in shapes.items()}
    arrays = (_values(vision, name, dtype) for name in shapes)
    channels_last = (np.moveaxis(array, 1, -1) if array.ndim == 5 else array for array in arrays)
    write_safetensors(folder / _SHARD, entries, {"format": "mlx"}, channels_last)
    index = read_json(folder / INDEX)
    index["metadata"]["total_size"] += sum(entry.nbytes for entry in entries.values())
    index["weight_map"] |= dict.fromkeys(entries, _SHARD)
    write_json(folder / INDEX, index)
    if not checkpoint.path.is_dir():
        return _implied_settings(checkpoint, folder)
    for name in (*PROCESSOR_FILES, "video_preprocessor_config.json"):  # other libraries' processors want the last
        if (checkpoint.path / name).exists():
            shutil.copyfile(checkpoint.path / name, folder / name)
    return {"vision_config": read_json(checkpoint.path / "config.json")["vision_config"]}


def _write_mmproj(vision: Vision, path: Path, dtype: str) -> None:
    import gguf

    from ..read.gguf_names import FLOAT_NAMES
    from ..read.mmproj import FORMAT_KEY, PATCH_FRAMES, PROJECTOR, RESAMPLE_KEY, mmproj_name

    tower, scaling, writer = vision.tower, vision.preprocessing, gguf.GGUFWriter(path, "clip")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_string("clip.projector_type", PROJECTOR)
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_uint32(FORMAT_KEY, 1)
    writer.add_uint32(RESAMPLE_KEY, scaling.resample)
    sizes = {
        "block_count": tower.blocks,
        "embedding_length": tower.width,
        "attention.head_count": tower.heads,
        "feed_forward_length": tower.mlp_width,
        "projection_dim": tower.out_width,
        "patch_size": tower.patch,
        "spatial_merge_size": tower.merge,
        "image_size": tower.table_side * tower.patch,
        "image_min_pixels": min(scaling.least_pixels, 2**31 - 1),
        "image_max_pixels": min(scaling.most_pixels, 2**31 - 1),
    }
    for key, size in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", tower.eps)
    writer.add_array("clip.vision.image_mean", list(scaling.mean))
    writer.add_array("clip.vision.image_std", list(scaling.deviation))
    for name, shape in tower.shapes().items():
        stored = dtype if len(shape) == 2 and "_embed" not in name else "float32"  # llama.cpp needs those so
        values, kind = _values(vision, name, stored), gguf.GGMLQuantizationType[FLOAT_NAMES[stored]]
        if values.ndim == 5:
            for frame, frame_name in enumerate(PATCH_FRAMES):
                writer.add_tensor(frame_name, np.ascontiguousarray(values[:, :, frame]))
        else:
            writer.add_tensor(mmproj_name(name), values.view(np.uint8), raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


@contextmanager
def adding_mmproj(vision: Vision, model: Path, dtype: str) -> Iterator[None]:
    """Surrounds the writing of a GGUF model. If that succeeds, its tower appears beside it."""
    with creating(mmproj_beside(model)) as path:
        _write_mmproj(vision, path, dtype)
        yield
