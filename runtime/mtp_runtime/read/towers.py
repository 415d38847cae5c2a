"""Finds a model's vision tower, whatever its layout."""

import os
import re
from pathlib import Path

from mtp_kernels.errors import MtpError

from ..config import ModelConfig
from ..families import family_of
from ..vision.config import NoVision, Vision
from .gguf_names import split_parts
from .tower_folder import open_folder_tower, rope_axes

PLACEHOLDER = "<|image_pad|>"
_SNAPSHOT = re.compile(r".*/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})")


def mmproj_beside(model: Path) -> Path:
    """Where a GGUF model's tower is written, and found without being named."""
    whole = re.sub(r"-\d{5}-of-\d{5}(?=\.gguf$)", "", model.name) if split_parts(model.name)[1:] else model.name
    return model.with_name(f"mmproj-{whole}")


def _gguf_tower(model: Path, config: ModelConfig, mmproj: Path | None) -> Vision:
    from .gguf_config import model_keys
    from .gguf_file import read_gguf
    from .mmproj import open_mmproj

    if not (mmproj := mmproj or mmproj_beside(model)).exists():
        near = sorted(file.name for file in model.parent.iterdir() if "mmproj" in file.name.lower())
        such = f", such as {near[0]:.100} beside it" if near else ""
        raise NoVision(f"{model} has no vision tower; leave out the images, or give its mmproj file as --mmproj{such}")
    file = read_gguf(model)
    tokens = file.values.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, list) or PLACEHOLDER not in tokens[: config.vocabulary]:
        raise MtpError(f"{model} has no token {PLACEHOLDER}, so it cannot take images; convert it again")
    keys = model_keys(file)
    names = ("rope.dimension_sections", "rope.mrope_section", "mrope_sections")  # llama.cpp's, then Ollama's
    axes = rope_axes(keys, next(filter(keys.values.get, names), names[0]), config)
    return open_mmproj(mmproj, config, tokens.index(PLACEHOLDER), axes)


def checked_mmproj(model: Path, mmproj: str | os.PathLike[str] | None) -> Path | None:
    """The file that `--mmproj` names."""
    if mmproj is None:
        return None
    if model.is_dir():
        raise MtpError(f"--mmproj is for GGUF models, and a folder such as {model} holds its own tower; drop it")
    if not os.path.isfile(path := os.path.expanduser(mmproj)):  # noqa: PTH111, PTH113 - these take any name
        raise MtpError(f"{os.fspath(mmproj)!r:.200} is no file; give --mmproj the path of an mmproj GGUF file")
    return Path(path)


def open_tower(model: Path, config: ModelConfig, mmproj: Path | None, most_tokens: int | None, on_hub: bool) -> Vision:
    """The model's tower. If the model was named `on_hub`, the files that only images need are downloaded now."""

    def download(names: list[str]) -> None:
        if names and on_hub and (snapshot := _SNAPSHOT.fullmatch(model.as_posix())):
            from .hub import HubId, fetch_more

            fetch_more(HubId(f"{snapshot['owner']}/{snapshot['name']}", snapshot["commit"], ""), names)

    if not family_of(config).takes_images:
        raise NoVision(f"{model} is a {config.architecture} model, which is given only text here; leave out the images")
    vision = open_folder_tower(model, config, download) if model.is_dir() else _gguf_tower(model, config, mmproj)
    return vision.within(most_tokens)
