"""From what a user typed to an opened checkpoint, whatever its layout."""

import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mtp_kernels.errors import MtpError

from ..checkpoint import Checkpoint, HeadWeights
from ..head_kinds.assistant import FOLDER
from .drafter_folder import describes_drafter, open_drafter
from .fingerprint import refuse_other_target
from .gguf_names import choose_gguf, gguf_models, head_file_for, is_gguf
from .head_fit import judge_norms, parse_norms, parse_wiring, rewired, with_raw_norms
from .safetensors_layout import open_folder, open_head
from .towers import checked_mmproj, open_tower

if TYPE_CHECKING:
    from .hub import Purpose

Source = str | os.PathLike[str]
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<gguf>[^@]+))?(@(?P<revision>[\w./-]+))?")


def locate(source: Source, purpose: "Purpose" = "model", sketch_in: Path | None = None) -> Path:
    """A local folder or file. Anything that exists locally wins over a hub id."""
    text = os.fspath(source)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - this one leaves an unknown ~user alone
    if text and os.path.exists(path):  # noqa: PTH110 - and this one does not raise on a bad name
        if not path.is_dir():
            return path.parent if purpose != "head" and path.suffix in (".safetensors", ".json") else path
        names = [file.name for file in path.iterdir()]
        if gguf_models(names) and not any(name.endswith(".safetensors") for name in names):
            return path / choose_gguf(names, "", purpose == "head", str(path), "give the path of one")
        return path
    named = _HUB_ID.fullmatch(text)
    if not named or not isinstance(source, str) or named["repo"].endswith((".gguf", ".safetensors")):
        raise MtpError(f"{text!r} does not exist; give a folder, a GGUF file or a Hugging Face id such as owner/name")
    from .hub import HubId, fetch

    return fetch(HubId(named["repo"], named["revision"], named["gguf"] or ""), purpose, sketch_in)


def holds_drafter(source: Source) -> bool:
    """Whether a folder or a repository holds a head of another kind than MTP. This downloads at most a config."""
    text = os.fspath(source)
    named = _HUB_ID.fullmatch(text)
    if named and isinstance(source, str) and not os.path.exists(text):  # noqa: PTH110
        from .hub import HubId, fetch_config

        folder = None if named["gguf"] else fetch_config(HubId(named["repo"], named["revision"], ""))
        return folder is not None and describes_drafter(folder)
    if is_gguf(path := locate(source)):
        from .gguf_assistant import holds_assistant

        return holds_assistant(path)
    return describes_drafter(path)


def _separate_head(path: Path, checkpoint: Checkpoint) -> HeadWeights:
    if not is_gguf(path) and describes_drafter(path):
        return open_drafter(path, checkpoint.config)
    if checkpoint.config.recipe.has_assistant:
        if not is_gguf(path):
            raise MtpError(f"{path} is no assistant, DFlash or EAGLE-3 head; Gemma 4 can use no other, so give one")
        from .gguf_assistant import open_gguf_assistant

        return open_gguf_assistant(path, checkpoint.config)
    if not is_gguf(path):
        return open_head(path, checkpoint.config)
    if not checkpoint.config.recipe.holds_head:
        raise MtpError(f"{path} cannot be the head of a {checkpoint.config.architecture} model; use `mtp train-head`")
    from .gguf_layout import open_gguf_head

    return open_gguf_head(path, checkpoint.config)


def open_checkpoint(
    model: Source,
    head: Source | None = None,
    head_norms: str = "auto",
    head_wiring: str = "auto",
    sketch_in: Path | None = None,
    mmproj: Source | None = None,
    max_image_tokens: int | None = None,
) -> Checkpoint:
    """A trunk and its head. With `sketch_in`, a hub model's weights are not downloaded, and must not be used."""
    raw, wiring = parse_norms(head_norms), parse_wiring(head_wiring)
    path = locate(model, "model", sketch_in and sketch_in / "model")
    if path.is_dir():
        if describes_drafter(path):
            raise MtpError(f"{path} holds only a head; pass it as --head, and the model that it drafts for as --model")
        checkpoint = open_folder(path, with_head=head is None)
        if head is None and checkpoint.config.recipe.has_assistant and (path / FOLDER / "config.json").exists():
            head = path / FOLDER
    else:
        from .gguf_layout import open_gguf

        checkpoint = open_gguf(path, with_head=head is None)
        recipe = checkpoint.config.recipe
        if head is None and checkpoint.head is None and (recipe.holds_head or recipe.has_assistant):
            beside = head_file_for(checkpoint.path.name, [file.name for file in path.parent.iterdir()])
            head = path.with_name(beside) if beside else None
    tower, on_hub = checked_mmproj(path, mmproj), not os.path.lexists(model)
    checkpoint.open_vision = partial(open_tower, checkpoint.path, checkpoint.config, tower, max_image_tokens, on_hub)
    if tower and not sketch_in:
        checkpoint.vision = checkpoint.open_vision()  # one that was named is checked at once
    if head is not None:
        checkpoint.head = _separate_head(locate(head, "head", sketch_in and sketch_in / "head"), checkpoint)
    if checkpoint.head:
        sketched = bool(sketch_in and path.is_relative_to(sketch_in))
        checkpoint.warnings += checkpoint.head.warnings
        if checkpoint.head.target and not sketched:
            refuse_other_target(checkpoint.head.target, checkpoint, checkpoint.head.file.parent)
        if checkpoint.head.design:
            if raw:
                raise MtpError(f"{checkpoint.head.file} is no MTP head, and its norms are never raw; drop --head-norms")
            raw = frozenset()
        if raw is None:
            raw, warning = judge_norms(checkpoint, checkpoint.head, sketched)
            checkpoint.warnings += [warning] if warning else []
        checkpoint.head = with_raw_norms(checkpoint.head, raw)
        if wiring:
            checkpoint.head = rewired(checkpoint.head, wiring, checkpoint.config)
    return checkpoint
