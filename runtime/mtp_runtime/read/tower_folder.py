"""The vision tower of a Hugging Face or MLX folder."""

import math
import warnings
from collections.abc import Callable
from pathlib import Path

from mtp_kernels.errors import MtpError, MtpWarning
from mtp_kernels.weights import Weight

from ..config import ModelConfig
from ..files import read_json
from ..keys import Keys
from ..vision.config import CHANNELS, NoVision, Preprocessing, TowerConfig, Vision, interleaved_axes
from .config_json import fp8_block, text_keys
from .safetensors_file import map_tensors
from .safetensors_layout import listing, shard_names
from .safetensors_names import TensorFiles, bare_name, is_vision
from .safetensors_weights import read_matrix

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_USUAL_SECTIONS = [11, 11, 10]  # this and the defaults below are transformers'
_USUAL_TOKEN = 248056
_MOST_PIXELS = 2**40


def rope_axes(keys: Keys, key: str, config: ModelConfig) -> tuple[int, ...]:
    sections = keys.values.get(key, _USUAL_SECTIONS)
    if not (isinstance(sections, list) and len(sections) in (3, 4) and all(type(n) is int for n in sections)):
        raise keys.refuse(key, "a list of three whole numbers")
    return interleaved_axes(sections, config.rotated // 2)


def per_channel(keys: Keys, key: str, default: tuple[float, ...], least: float = -1e6) -> tuple[float, ...]:
    given = keys.values.get(key, list(default))
    values = given if isinstance(given, list) else [given] * CHANNELS
    if len(values) != CHANNELS or not all(isinstance(n, int | float) and least <= n <= 1e6 for n in values):
        raise keys.refuse(key, f"three {'positive ' * (least > 0)}numbers")
    return tuple(map(float, values))


def pixel_count(keys: Keys, key: str, default: int) -> int:
    return keys.size(key, default, _MOST_PIXELS)


def table_side(keys: Keys, key: str, entries: int) -> int:
    if math.isqrt(entries) ** 2 != entries:
        raise MtpError(f"{keys.origin}: {key} has {entries} positions, which is no square; restore the original")
    return math.isqrt(entries)


def _tower_config(keys: Keys) -> TowerConfig:
    keys.choice("hidden_act", "gelu_pytorch_tanh", "gelu_new")
    keys.choice("in_channels", CHANNELS)
    keys.choice("deepstack_visual_indexes", [])
    rope = Keys(keys.section("rope_parameters"), keys.origin)
    rope.choice("rope_type", "axial", "default")
    return TowerConfig(
        blocks=keys.size("depth", 27, 1024),
        width=keys.width("hidden_size", 1152),
        heads=keys.size("num_heads", keys.values.get("num_attention_heads", 16)),
        mlp_width=keys.width("intermediate_size", 4304),
        out_width=keys.width("out_hidden_size", 3584),
        patch=keys.size("patch_size", 16, 64),
        frames=keys.size("temporal_patch_size", 2, 8),
        merge=keys.size("spatial_merge_size", 2, 8),
        table_side=table_side(keys, "num_position_embeddings", keys.width("num_position_embeddings", 2304)),
        rope_theta=rope.number("rope_theta", TowerConfig.rope_theta),
    )


def _preprocessing(folder: Path, tower: TowerConfig) -> Preprocessing:
    whole, own = (Keys(read_json(folder / name, optional=True), folder / name) for name in PROCESSOR_FILES)
    keys = Keys(whole.section("image_processor"), whole.origin) if "image_processor" in whole.values else own
    usual = Preprocessing()
    if not keys.values:
        notice = f"{folder} has no {own.origin.name}, so images are scaled and normalized by the defaults"
        warnings.warn(notice, MtpWarning, stacklevel=2)
    for key, value in {"patch_size": tower.patch, "temporal_patch_size": tower.frames}.items():
        keys.choice(key, value)
    keys.choice("merge_size", tower.merge)
    for step in ("do_resize", "do_rescale", "do_normalize", "do_convert_rgb"):
        keys.choice(step, True)
    if not math.isclose(keys.number("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-6):
        raise keys.refuse("rescale_factor", "1/255, as nothing else is supported")
    size = Keys(keys.section("size"), keys.origin)
    least = pixel_count(size, "shortest_edge", pixel_count(size, "min_pixels", usual.least_pixels))
    most = pixel_count(size, "longest_edge", pixel_count(size, "max_pixels", usual.most_pixels))
    return Preprocessing(
        least_pixels=pixel_count(keys, "min_pixels", least),
        most_pixels=pixel_count(keys, "max_pixels", most),
        mean=per_channel(keys, "image_mean", usual.mean),
        deviation=per_channel(keys, "image_std", usual.deviation, least=1e-6),
        resample=keys.size("resample", usual.resample, most=5, least=0),
    )


def _patch_weight(source: TensorFiles, name: str, tower: TowerConfig) -> Weight:
    """The convolution as a matrix. MLX stores its channels last."""
    stored, kernel = source.floats(name), (tower.frames, tower.patch, tower.patch)
    first, last = (tower.width, CHANNELS, *kernel), (tower.width, *kernel, CHANNELS)
    source.expect(name, first, last, tower.shapes()[name])
    return Weight.of((stored.transpose(0, 4, 1, 2, 3) if stored.shape == last else stored).reshape(tower.width, -1))


def _tensors(source: TensorFiles, tower: TowerConfig) -> dict[str, Weight]:
    tensors = {}
    for name, shape in tower.shapes().items():
        if name == "patch_embed.proj.weight":
            tensors[name] = _patch_weight(source, name, tower)
        elif len(shape) == 2:
            tensors[name] = read_matrix(source, name.removesuffix(".weight"), shape)
        else:
            tensors[name] = Weight.of(source.floats(name))
            source.expect(name, shape)
    source.refuse_unused(lambda name: True, "vision")
    return tensors


def open_folder_tower(folder: Path, config: ModelConfig, download: Callable[[list[str]], None]) -> Vision:
    """The folder's tower. `download` is told of the files that it needs and lacks."""
    top = Keys(read_json(folder / "config.json"), folder / "config.json")
    absent = NoVision(f"{folder} has no vision tower; leave out the images, or use a copy of the model that kept it")
    if not top.section("vision_config"):
        raise absent
    files = shard_names(folder, present := listing(folder), is_vision)
    download(
        [name for name in files if name not in present] + ([] if present & {*PROCESSOR_FILES} else [*PROCESSOR_FILES])
    )
    source = TensorFiles(folder, config, fp8_block(top))
    for file in files:
        for name, array in map_tensors(folder / file).items():
            if is_vision(name):
                ours = bare_name(name).partition(".")[2]
                source.arrays[ours], source.places[ours] = array, (folder / file, name)
    if not source.arrays:
        raise absent
    tower = _tower_config(Keys(top.section("vision_config"), top.origin)).checked(top.origin, config.width)
    text = text_keys(top)
    rope = Keys(text.section("rope_parameters") | text.section("rope_scaling"), top.origin)
    rope.choice("mrope_interleaved", True)
    token = top.size("image_token_id", _USUAL_TOKEN, most=config.vocabulary - 1, least=0)
    axes = rope_axes(rope, "mrope_section", config)
    return Vision(folder, tower, _tensors(source, tower), _preprocessing(folder, tower), token, axes)
