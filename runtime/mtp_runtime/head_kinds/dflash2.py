"""DFlash 2: DFlash with convolutions along the block, and a selector that ties each draft to the one before."""

from dataclasses import dataclass
from typing import Any

from ..config import ModelConfig
from ..keys import Keys
from ..schema import Spec
from .base import is_speculators, names_architecture
from .dflash import DFlashDesign

CONVOLUTIONS = ("attention_conv", "mlp_conv")
_SPECULATORS_DEFAULTS = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}


@dataclass(frozen=True, kw_only=True)
class DFlash2Design(DFlashDesign):
    kind = "dflash2"
    title = "DFlash 2"
    section_keys = " ".join([DFlashDesign.section_keys, *_SPECULATORS_DEFAULTS])
    speculators_windows_look_ahead = True

    conv_size: int
    conv_group: int  # channels that share the part of a kernel that depends on the input
    selector_rank: int
    candidates: int  # of each row's best tokens, which the selector chooses from

    @classmethod
    def claims(cls, keys: Keys) -> bool:
        return names_architecture(keys, "dflash2") or (DFlashDesign.claims(keys) and "selector_rank" in keys.values)

    @classmethod
    def fields(cls, keys: Keys, body: ModelConfig, depth: int) -> dict[str, Any]:
        keys = Keys((_SPECULATORS_DEFAULTS if is_speculators(keys) else {}) | keys.values, keys.origin)
        keys.choice("draft_vocab_size", body.vocabulary)
        if body.width % keys.width("conv_group_size"):
            raise keys.refuse("conv_group_size", f"a divisor of the width, {body.width}")
        return super().fields(keys, body, depth) | {
            "conv_size": keys.size("conv_kernel_size", most=64),
            "conv_group": keys.width("conv_group_size"),
            "selector_rank": keys.width("selector_rank"),
            "candidates": keys.size("selector_top_k", most=body.vocabulary),
        }

    def schema(self) -> dict[str, Spec]:
        specs, width, rank = super().schema(), self.body.width, self.selector_rank
        dynamic = 2 * self.conv_size * width // self.conv_group
        for index in range(len(self.body.recurrent)):
            for conv in CONVOLUTIONS:
                specs[f"layers.{index}.{conv}.base_kernel"] = Spec("vector", (2, self.conv_size, width))
                specs[f"layers.{index}.{conv}.kernel_projection"] = Spec("matrix", (dynamic, width))
        return specs | {
            "candidate_selector.hidden_projection": Spec("matrix", (rank, width)),
            "candidate_selector.predecessor_codebook": Spec("matrix", (self.body.vocabulary, rank)),
            "candidate_selector.successor_codebook": Spec("matrix", (self.body.vocabulary, rank)),
        }
