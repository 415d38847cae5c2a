"""What `mtp convert` does with each mix of flags."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from mtp_kernels.errors import MtpError, MtpWarning
from mtp_kernels.weights import AFFINE_BITS, AFFINE_GROUPS, parts
from mtp_runtime.checkpoint import Checkpoint, HeadWeights
from mtp_runtime.files import refuse_existing
from mtp_runtime.head_kinds.assistant import AssistantDesign
from mtp_runtime.read.drafter_folder import open_drafter
from mtp_runtime.read.gguf_names import is_gguf
from mtp_runtime.read.opening import holds_drafter, locate, open_checkpoint
from mtp_runtime.tokenizer import Tokenizer, folder_tokenizer
from mtp_runtime.vision.config import NoVision
from mtp_runtime.write.assistant import adding_assistant, write_assistant
from mtp_runtime.write.drafter_folder import write_drafter
from mtp_runtime.write.mlx_folder import write_mlx
from mtp_runtime.write.siblings import Progress, write_sibling
from mtp_runtime.write.towers import adding_mmproj, check_describable

from ..model import parse_dtype, resolve


def _only_a_head(source: object) -> MtpError:
    return MtpError(f"{source} holds only a head, which stays in its own layout; give only --bits or --dtype")


def _one_of(flag: str, value: object, allowed: tuple[object, ...], layout: str = "") -> None:
    if value is not None and value not in allowed:
        raise MtpError(f"{flag} must be {' or '.join(map(str, allowed))}{layout and f' for {layout}'}, not {value}")


def _opened_drafter(source: Path) -> tuple[HeadWeights, Callable[[], Tokenizer | None]]:
    """The head, and what opens any tokenizer that it has."""
    if not is_gguf(source):
        return (head := open_drafter(source, None)), partial(folder_tokenizer, head.file.parent)
    from mtp_runtime.read.gguf_assistant import open_gguf_assistant
    from mtp_runtime.read.gguf_file import read_gguf
    from mtp_runtime.read.gguf_tokenizer import gguf_tokenizer

    return open_gguf_assistant(source, None), lambda: gguf_tokenizer(read_gguf(source).values, source)


def _convert_drafter(
    source: Path, target: Path, layout: str, dtype: str | None, bits: int | None, group: int | None, progress: Progress
) -> dict[str, Any]:
    head, open_tokenizer = _opened_drafter(source)
    for warning in head.warnings:
        warnings.warn(warning, MtpWarning, stacklevel=3)
    fc = parts(head.tensors["fc"])[0]
    stored = fc.data if fc.is_float else fc.biases  # FP8 and MLX's float modes have no type of their own
    dtype = dtype or ("bfloat16" if stored is None else stored.dtype.name)
    if isinstance(head.design, AssistantDesign):
        tokenizer = open_tokenizer() if layout == "gguf" else None
        write_assistant(head, target, layout, dtype, bits or 0, group or 64, tokenizer, progress)
    elif layout == "gguf":
        raise _only_a_head(source)
    else:
        write_drafter(head, target, dtype, bits or 0, group or 64, progress)
    return {"path": str(target), "format": layout, "dtype": dtype, "bits": bits, "has_head": True, "has_tower": False}


def _keeps_tower(checkpoint: Checkpoint, layout: str) -> bool:
    """Whether there is a vision tower to write. One that cannot be written does not stop the rest."""
    try:
        check_describable(checkpoint, layout)
    except NoVision:
        return False
    except MtpError as error:
        warnings.warn(f"the vision tower is left out: {error}", MtpWarning, stacklevel=3)
        return False
    return True


def convert(
    source: str,
    target: Path,
    *,
    dtype: str | None,
    bits: int | None,
    group: int | None,
    layout: str | None,
    head: str | None,
    head_norms: str,
    progress: Progress,
    mmproj: str | None = None,
) -> dict[str, Any]:
    """Converts a checkpoint, and returns a summary of what was written."""
    dtype = dtype and parse_dtype(dtype)
    layout = layout.lower() if layout else "gguf" if target.suffix.lower() == ".gguf" else None
    _one_of("--format", layout, ("mlx", "gguf"))
    _one_of("--bits", bits, (4, 8) if layout == "gguf" else AFFINE_BITS, layout or "mlx")
    _one_of("--group-size", group, (32,) if layout == "gguf" else AFFINE_GROUPS, layout or "mlx")
    if group and not bits:
        raise MtpError("--group-size applies only to quantizing; add --bits")
    refuse_existing(target)

    if holds_drafter(resolve(source)):
        if head or mmproj or head_norms != "auto" or not (dtype or bits or layout):
            raise _only_a_head(source)
        return _convert_drafter(locate(resolve(source), "head"), target, layout or "mlx", dtype, bits, group, progress)

    if layout is None and bits is None:
        if dtype != "float16" or head or mmproj or head_norms != "auto":
            raise MtpError("say what to write: --dtype float16 alone for a sibling, or --bits, or --format mlx|gguf")
        folder = locate(resolve(source), "everything")
        if not folder.is_dir():
            raise MtpError(f"{folder} has no sibling, as it is not a safetensors folder; add --format mlx|gguf")
        manifest = write_sibling(folder, target, progress)
        counts = {key: manifest[key] for key in ("cast_tensors", "underflowed", "rounded")}
        return {"path": str(target), "format": "sibling", "dtype": dtype, **counts}

    checkpoint = open_checkpoint(resolve(source), head and resolve(head), head_norms, mmproj=mmproj)
    assistant = checkpoint.head if checkpoint.head and isinstance(checkpoint.head.design, AssistantDesign) else None
    if assistant:  # it goes into a file of its own
        checkpoint.head = None
    if checkpoint.head and checkpoint.head.design:
        raise MtpError(f"a model cannot hold a {checkpoint.head.design.title} head; convert that folder on its own")
    if checkpoint.head and not checkpoint.config.recipe.holds_head:  # mlx-lm and llama.cpp would refuse the result
        raise MtpError(f"a {checkpoint.config.architecture} model cannot hold a head; give --head when you run it")
    checkpoint.refuse_guessed_norms()
    for warning in checkpoint.warnings:
        warnings.warn(warning, MtpWarning, stacklevel=2)
    if checkpoint.declares_head and not checkpoint.head:
        warnings.warn(
            f"{checkpoint.path} has no MTP head, so neither will {target}; add one with --head",
            MtpWarning,
            stacklevel=2,
        )
    layout = layout or "mlx"
    dtype, tower = dtype or checkpoint.dtype, _keeps_tower(checkpoint, layout)

    def add(path: Path) -> None:
        assert assistant
        write_assistant(assistant, path, layout, dtype, bits or 0, group or 64, checkpoint.tokenizer, progress)

    with adding_assistant(target, layout, add if assistant else None) as path:
        if layout == "gguf":
            from mtp_runtime.write.gguf_export import write_gguf

            with adding_mmproj(checkpoint.vision, path, dtype) if tower else nullcontext():
                write_gguf(checkpoint, path, dtype, bits or 0, progress)
        else:
            write_mlx(checkpoint, path, dtype, bits or 0, group or 64, progress, tower)
    return {
        "path": str(target),
        "format": layout,
        "dtype": dtype,
        "bits": bits,
        "has_head": bool(checkpoint.head or assistant),
        "has_tower": tower,
    }
