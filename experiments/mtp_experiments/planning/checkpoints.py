"""The checkpoints of a sweep's arms, and what their headers rule out."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from mtp import MtpError
from mtp.engine.request import (
    DEFAULT_BLOCK_SIZE,
    check_experts,
    check_tree,
    checked_block_size,
    chosen_drafter,
    needs_head,
)
from mtp.engine.vocabularies import check_draft_model
from mtp.model import resolve, resolve_savings
from mtp.settings import SAMPLING, only
from mtp.speculation.sampling import Sampling
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.footprint import weight_bytes
from mtp_runtime.read.opening import open_checkpoint

from .arms import SOURCES, Arm
from .outline import Outline

_HUB_ID = re.compile(r"(?P<id>(?P<repo>\w[\w.-]*/\w[\w.-]*)(?P<file>:[^@]+)?)(@(?P<revision>.+))?")


def _hub_id(source: str) -> re.Match[str] | None:
    is_file = os.path.lexists(resolve(source)) or source.endswith((".gguf", ".safetensors"))
    return None if is_file else _HUB_ID.fullmatch(source)


def _downloaded(named: re.Match[str]) -> str | None:
    """The folder of a safetensors model that is whole in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):
        config = (
            None if named["file"] else try_to_load_from_cache(named["repo"], "config.json", None, named["revision"])
        )
        names = [file.name for file in Path(config).parent.glob("*.safetensors")] if isinstance(config, str) else []
        shards = max((int(found[1]) for name in names if (found := re.search(r"-of-(\d+)", name))), default=1)
        return str(Path(str(config)).parent) if len(names) >= shards else None
    return None


class NotHere(Exception):
    """A hub id that is not in the cache, when nothing may be downloaded."""


class Checkpoints:
    """Opens each checkpoint once. It reads headers, and maps the weights without reading them."""

    def __init__(self, outline: Outline, downloads: bool = True) -> None:
        self._outline, self._downloads = outline, downloads
        self._opened: dict[tuple[Any, ...], Checkpoint] = {}
        self.commits: dict[str, str] = {}  # for each hub id that was opened, the id of its commit

    def _place(self, source: str) -> Any:
        source = self._outline.config.pin(source)
        if self._downloads or not (named := _hub_id(source)):
            return resolve(source)
        if folder := _downloaded(named):
            return folder
        raise NotHere(source)

    def _note_commit(self, source: str | None, path: Path) -> None:
        named, commit = _hub_id(source or ""), re.search(r"/snapshots/([0-9a-f]{40})(/|$)", path.as_posix())
        if source and named and commit:
            self.commits[source] = f"{named['id']}@{commit[1]}"

    def _open(
        self, model: str, head: str | None = None, norms: str = "auto", wiring: str = "auto", **seeing: Any
    ) -> Checkpoint:
        if (key := (model, head, norms, wiring, *filter(None, seeing.values()))) not in self._opened:
            places = (self._place(model), head and self._place(head))
            self._opened[key] = opened = open_checkpoint(*places, norms, wiring, **seeing)
            self._note_commit(model, opened.path)
            self._note_commit(head, opened.head.file if opened.head else Path())
        return self._opened[key]

    def __getitem__(self, arm: Arm) -> Checkpoint:
        """The arm's checkpoint; for a cast, the one that it is made from."""
        seeing = {"mmproj": arm.mmproj, "max_image_tokens": arm.max_image_tokens}
        return self._open(arm.model, arm.head, arm.head_norms, arm.head_wiring, **seeing)

    @property
    def digests(self) -> list[str]:
        return sorted({checkpoint.digest for checkpoint in self._opened.values()})

    def weights(self, arm: Arm) -> int:
        """The bytes that its weights take. It also checks the arm's KV type and expert cache against its model."""
        loaded = (self[arm], arm.backend, str(arm.dtype))
        return weight_bytes(*loaded, resolve_savings(*loaded, arm.kv_type, arm.expert_cache)[1])

    def settled(self, arm: Arm) -> Arm:
        """The arm with its dtype and block size, if its checkpoints fit it and each other."""
        drafter = self._outline.plugin("drafter", arm.drafter or "head")
        policy = self._outline.plugin("policy", arm.policy)
        chosen_drafter(vars(arm) | {"drafter": drafter})
        if arm.tree_nodes:
            check_tree(self._outline.plugin("verifier", arm.verifier), Sampling(**only(SAMPLING, vars(arm))))
        if self._outline.config.record and self._outline.is_lossy(arm):
            raise MtpError("a lossy arm's text depends on its drafts, so it cannot be replayed; drop record")
        checkpoint = self[arm]
        check_experts(checkpoint, vars(arm) | {"record_routing": self._outline.config.record_routing}, drafter, policy)
        if arm.cast and (checkpoint.format == "gguf" or checkpoint.dtype != "bfloat16"):
            raise MtpError(
                f"{checkpoint.path} is not a BF16 safetensors model, so it has no FP16 sibling; drop --derive-sibling"
            )
        if arm.draft_model:
            check_draft_model(checkpoint, small := self._open(arm.draft_model, arm.draft_head))
            if "head" in (arm.draft_drafter or "").lower() and not small.head:
                raise MtpError(f"the draft model {small.path} has no MTP head; give one in draft_head")
        wanted = arm.block_size or (
            DEFAULT_BLOCK_SIZE if arm.tree_nodes else None
        )  # so that a tree with no drafter is refused
        size = checked_block_size(checkpoint, wanted, needs_head(drafter))
        return arm.changed(dtype=arm.dtype or checkpoint.dtype, block_size=size)


def pinned(arm: Arm, pins: dict[str, str]) -> Arm:
    """The arm, with the sources to open in place of its own."""
    return arm.changed(**{key: pins[source] for key in SOURCES if (source := getattr(arm, key)) in pins})


def check_what_is_here(outline: Outline) -> list[str]:
    """Checks every arm whose files are on this machine. Returns the hub ids that are not."""
    checkpoints, absent = Checkpoints(outline, downloads=False), list[str]()
    for arm in (arm for arm in outline.asked if not arm.server):
        try:
            checkpoints.weights(checkpoints.settled(arm))
        except NotHere as missing:
            absent.append(str(missing))
        except MtpError as error:
            raise MtpError(f"in the arm {arm.label}, {error}") if arm.label else error from None
    return list(dict.fromkeys(absent))
