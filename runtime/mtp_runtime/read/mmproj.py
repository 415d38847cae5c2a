"""A vision tower in llama.cpp's form: a GGUF file of its own, beside the model's."""

import re
from pathlib import Path

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Weight

from ..config import ModelConfig
from ..keys import Keys
from ..schema import missing_tensor, wrong_shape
from ..vision.config import CHANNELS, Preprocessing, TowerConfig, Vision
from .gguf_file import GgufFile, read_gguf, refuse_undecodable
from .gguf_names import shortest
from .tower_folder import per_channel, pixel_count, table_side

PROJECTOR = "qwen3vl_merger"
PATCH_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")  # the convolution, split by frame
FORMAT_KEY = "mtp_bench.format_version"  # in the files that we write
RESAMPLE_KEY = "mtp_bench.resample"
_MODULES = {
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "norm1": "ln1",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "norm2": "ln2",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}


def mmproj_name(name: str) -> str:
    """What the file calls one of the tower's tensors."""
    module, _, part = name.rpartition(".")
    if in_block := re.fullmatch(r"blocks\.(\d+)\.(.+)", module):
        return f"v.blk.{in_block[1]}.{_MODULES[in_block[2]]}.{part}"
    return f"{_MODULES[module]}.{part}"


def _stored(file: GgufFile, name: str, shape: tuple[int, ...] | None = None) -> Weight:
    if name not in file.weights:
        raise missing_tensor(file.path, name)
    weight = file.weights[name]
    if shape and weight.shape != shape:
        raise wrong_shape(file.path, name, weight.shape, shape, of_head=False)
    refuse_undecodable(file.path, name, weight)
    return weight


def _tower_config(file: GgufFile, keys: Keys) -> TowerConfig:
    projector = keys.values.get("clip.projector_type") or keys.values.get("clip.vision.projector_type")
    if projector != PROJECTOR:
        kind = f"holds a {projector!s:.40} tower" if projector else "is no mmproj file"
        raise MtpError(f"{file.path} {kind}; give --mmproj the {PROJECTOR} file that came with the model")
    keys.choice("clip.use_gelu", True)
    keys.choice("clip.use_silu", False)
    return TowerConfig(
        blocks=keys.size("clip.vision.block_count", most=1024),
        width=keys.width("clip.vision.embedding_length"),
        heads=keys.size("clip.vision.attention.head_count"),
        mlp_width=keys.width("clip.vision.feed_forward_length"),
        out_width=keys.width("clip.vision.projection_dim"),
        patch=keys.size("clip.vision.patch_size", most=64),
        frames=len(PATCH_FRAMES),
        merge=keys.size("clip.vision.spatial_merge_size", 2, 8),
        table_side=table_side(keys, "v.position_embd", _stored(file, mmproj_name("pos_embed.weight")).shape[0]),
        eps=shortest(keys.number("clip.vision.attention.layer_norm_epsilon", TowerConfig.eps)),
    )


def _tensors(file: GgufFile, tower: TowerConfig) -> dict[str, Weight]:
    shapes, tensors = tower.shapes(), {}
    for name, shape in shapes.items():
        if mmproj_name(name) in PATCH_FRAMES:
            kernel = (tower.width, CHANNELS, tower.patch, tower.patch)
            frames = [_stored(file, frame, kernel) for frame in PATCH_FRAMES]
            alike = all(frame.is_float and frame.encoding == frames[0].encoding for frame in frames)
            tensors[name] = Weight.of(np.stack([f.data if alike else f.decode() for f in frames], 2).reshape(shape))
        else:
            tensors[name] = _stored(file, mmproj_name(name), shape)
    if unused := file.weights.keys() - {*map(mmproj_name, shapes), *PATCH_FRAMES}:
        raise MtpError(f"{file.path}: tensor {min(unused)!r:.80} is not supported; use this model's own mmproj file")
    return tensors


def open_mmproj(path: Path, config: ModelConfig, token: int, axes: tuple[int, ...]) -> Vision:
    file = read_gguf(path)
    keys, usual = Keys(file.values, path), Preprocessing()
    keys.choice(FORMAT_KEY, 1)
    tower = _tower_config(file, keys).checked(path, config.width)
    preprocessing = Preprocessing(
        least_pixels=pixel_count(keys, "clip.vision.image_min_pixels", usual.least_pixels),
        most_pixels=pixel_count(keys, "clip.vision.image_max_pixels", usual.most_pixels),
        mean=per_channel(keys, "clip.vision.image_mean", usual.mean),
        deviation=per_channel(keys, "clip.vision.image_std", usual.deviation, least=1e-6),
        resample=keys.size(RESAMPLE_KEY, usual.resample, most=5, least=0),
    )
    return Vision(path, tower, _tensors(file, tower), preprocessing, token, axes)
