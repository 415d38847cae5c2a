"""Which head a run trains: its kind and shape, and what it starts from."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import parts
from mtp_runtime.checkpoint import Checkpoint, HeadWeights
from mtp_runtime.files import read_json
from mtp_runtime.head_kinds.base import Design
from mtp_runtime.head_kinds.dflash import dflash_config
from mtp_runtime.head_kinds.eagle3 import eagle3_config
from mtp_runtime.keys import Keys
from mtp_runtime.read.drafter_folder import read_design
from mtp_runtime.read.opening import open_checkpoint
from mtp_runtime.schema import Spec, Tensors, head_schema
from mtp_runtime.write.drafter_folder import without_quantization
from mtp_runtime.write.mlx_config import shape_settings

from ..model import resolve
from .settings import KINDS, TrainingSettings

_LAYERS = {"eagle3": 1, "dflash": 2}
_MASK_CANDIDATES = 1024


@dataclass(frozen=True)
class Plan:
    target: Checkpoint  # without a head
    drafts: int
    start: HeadWeights | None = None
    design: Design | None = None  # these three are for the kinds that are not MTP
    settings: dict[str, Any] = field(default_factory=dict)  # its `config.json`
    frozen: Tensors = field(default_factory=dict)  # the tensors that it has and that are not trained
    dense_width: int = 0  # of an MTP head's MLP, if that stands in for experts

    @property
    def kind(self) -> str:
        return self.design.kind if self.design else "mtp"

    @property
    def taps(self) -> tuple[int, ...]:
        return self.design.taps if self.design else ()

    @property
    def schema(self) -> dict[str, Spec]:
        """The tensors that are trained."""
        if self.design:
            return self.design.schema()
        return head_schema(self.target.config, self.start.experts if self.start else 0, self.dense_width)


def _mask_token(target: Checkpoint) -> int:
    """The last token, which text hardly uses, unless its embedding is only padding: a row of zeros asks nothing."""
    first = max(0, target.config.vocabulary - _MASK_CANDIDATES)
    sizes = np.linalg.norm(parts(target.tensors["embed_tokens"])[0][first:].decode(), axis=1)
    return first + int(np.flatnonzero(sizes >= 0.1 * sizes.max())[-1])


def _new_settings(kind: str, target: Checkpoint, name: str, drafts: int, layers: int) -> dict[str, Any]:
    """The config of a new head, with attention of the target's shape.

    It reads an early, a middle and a late layer. Not the last: transformers gives that one only after the final norm.
    """
    config, depth = target.config, len(target.config.recurrent)
    late = max(0, depth - 2)
    taps = [min(1, late), (late + 1) // 2, late]
    sizes = shape_settings(config) | {
        "num_hidden_layers": layers,
        "intermediate_size": 2 * config.width,
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        "rope_theta": config.rope_theta,
    }
    if kind == "dflash":
        return dflash_config(sizes, taps, depth, drafts, _mask_token(target)) | {"dtype": target.dtype}
    return eagle3_config(sizes, taps, drafts, name) | {"dtype": target.dtype}


def _start(checkpoint: Checkpoint, settings: TrainingSettings) -> HeadWeights | None:
    """The head to fine-tune: the one that was given, or the model's own if it is of the kind that was asked for."""
    head = None if settings.fresh else checkpoint.head
    if head and settings.kind not in (None, head.kind):
        if settings.head:
            raise MtpError(f"{settings.head} is of the kind {head.kind}, not {settings.kind}; drop --head or --kind")
        return None
    if head and head.kind not in KINDS:
        raise MtpError(f"a {head.kind} head can be run but not trained; drop --head, and use --kind {'|'.join(KINDS)}")
    if head:
        checkpoint.refuse_guessed_norms()
    return head


def make_plan(settings: TrainingSettings) -> Plan:
    checkpoint = open_checkpoint(resolve(settings.model), settings.head and resolve(settings.head), settings.head_norms)
    start, target = _start(checkpoint, settings), replace(checkpoint, head=None, warnings=[])
    kind, drafts = start.kind if start else settings.kind or "mtp", settings.drafts
    if settings.layers and (start or kind == "mtp"):
        raise MtpError("--layers sets the depth of a new eagle3 or dflash head; drop it, or --head, or give --kind")
    if settings.dense_mlp and (start or kind != "mtp" or not target.config.moe):
        raise MtpError(
            "--dense-mlp replaces the experts of a new MTP head for a MoE; drop it, or start one with --fresh"
        )
    if kind == "mtp" and target.config.recipe.has_assistant:
        raise MtpError("an MTP head cannot be trained for Gemma 4, nor can its assistant; use --kind eagle3|dflash")
    if kind == "mtp":
        return Plan(target, drafts, start, dense_width=start.dense_width if start else settings.dense_mlp or 0)
    if start and start.design:
        if (trained := start.design.trained_drafts) not in (None, drafts):
            raise MtpError(f"{settings.head} keeps its blocks of {trained} drafts; give --drafts {trained}")
        frozen = {name: weight for name, weight in start.tensors.items() if name not in start.design.schema()}
        content = without_quantization(read_json(start.file.parent / "config.json"))
        return Plan(target, drafts, start, start.design, content, frozen)
    content = _new_settings(kind, target, settings.model, drafts, settings.layers or _LAYERS[kind])
    design, _ = read_design(Keys(content, Path(settings.out, "config.json")), len(target.config.recurrent))
    output = target.tensors["embed_tokens" if target.config.tied else "lm_head"]
    return Plan(target, drafts, None, design, content, {"lm_head": output} if kind == "eagle3" else {})
