"""DFlash: Qwen3 layers that fill in a block of mask tokens at once. Layouts: z-lab's, SpecForge's, speculators'."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..config import ModelConfig, Sight
from ..families.qwen3 import Qwen3
from ..keys import Keys
from ..schema import Spec
from .base import LAYER_TYPES, Design, default_taps, is_speculators, listed_taps, names_architecture, windows


def _taps(keys: Keys, layers: int, depth: int) -> tuple[int, ...]:
    if "target_layer_ids" in keys.values and not is_speculators(keys):
        return listed_taps(keys, "target_layer_ids", depth, counts_inputs=False)
    if "aux_hidden_state_layer_ids" in keys.values or is_speculators(keys):
        return listed_taps(keys, "aux_hidden_state_layer_ids", depth, counts_inputs=True)
    spread = [round(1 + step * (depth - 4) / (layers - 1)) for step in range(layers)] if layers > 1 else [depth // 2]
    return default_taps(keys, "target_layer_ids", depth, spread)


@dataclass(frozen=True, kw_only=True)
class DFlashDesign(Design):
    kind = "dflash"
    title = "DFlash"
    section_keys = """target_layer_ids num_target_layers mask_token_id block_size sample_from_anchor causal is_causal
        use_swa swa_window_size input_embedding_scale output_multiplier final_logit_softcapping
        runtime_block_size block_size_policy dflash_initial_block_size prefer_requested_block_size"""
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {
        "projector_type": (None,),
        "attention_sink_bias": (False,),
        "draft_window_size": (None, 0),
        "shift_label": (False,),
        "pure_draft_prefix_len": (0,),
        "use_aux_hidden_state": (True,),
        "spec_config": (None,),
    }
    speculators_windows_look_ahead: ClassVar[bool] = False  # that layout's default for `sliding_window_non_causal`

    mask_token: int
    block: int  # the rows of the pass that it was trained on
    from_anchor: bool  # the anchor's row drafts too, so row j gives draft j + 1, not draft j
    embedding_scale: float
    logit_scale: float
    logit_cap: float  # 0 for none

    @classmethod
    def claims(cls, keys: Keys) -> bool:
        return "dflash_config" in keys.values or names_architecture(keys, "dflash")

    @classmethod
    def layer_type(cls, keys: Keys) -> str:
        if not is_speculators(keys):  # that library takes only the sizes from the type that it names
            keys.choice("model_type", *LAYER_TYPES[::-1])
        return Qwen3.name

    @classmethod
    def drafts_from_anchor(cls, keys: Keys) -> bool:
        return keys.switch("sample_from_anchor", False)

    @classmethod
    def _sights(cls, keys: Keys, layers: int) -> tuple[Sight, ...]:
        """A full layer sees its whole block and a sliding one is causal, unless a key says otherwise."""
        looks_ahead = keys.switch(
            "sliding_window_non_causal", is_speculators(keys) and cls.speculators_windows_look_ahead
        )
        ruling = next((key for key in ("causal", "dflash_query_causal", "is_causal") if key in keys.values), None)
        return tuple(
            Sight(window, keys.switch(ruling, False) if ruling else bool(window) and not looks_ahead)
            for window in windows(keys, layers)
        )

    @classmethod
    def fields(cls, keys: Keys, body: ModelConfig, depth: int) -> dict[str, Any]:
        if keys.size("num_target_layers", depth) != depth:
            raise keys.refuse("num_target_layers", f"{depth}, this model's, or it is the head of another model")
        layers, from_anchor = len(body.recurrent), cls.drafts_from_anchor(keys)
        if not keys.switch("rope_is_neox_style", True):  # RoPE's partners are neighbours, as GGUF has Llama's
            body = replace(body, gguf_order=True, recipe=replace(body.recipe, gguf_pairs_neighbours=True))
        return {
            "body": replace(body, sights=cls._sights(keys, layers)),
            "taps": _taps(keys, layers, depth),
            "mask_token": keys.size("mask_token_id", most=body.vocabulary - 1, least=0),
            "block": keys.size("block_size", 8 if is_speculators(keys) else 16, least=2 - from_anchor),
            "from_anchor": from_anchor,
            "embedding_scale": keys.number("input_embedding_scale", 1),
            "logit_scale": keys.number("output_multiplier", 1),
            "logit_cap": keys.number("final_logit_softcapping") if keys.values.get("final_logit_softcapping") else 0,
        }

    @property
    def trained_drafts(self) -> int:
        return self.block - (not self.from_anchor)

    def schema(self) -> dict[str, Spec]:
        return super().schema() | {"hidden_norm": Spec("norm", (self.body.width,))}


def dflash_config(sizes: dict[str, Any], taps: list[int], depth: int, drafts: int, mask_token: int) -> dict[str, Any]:
    """A config in z-lab's layout. Its readers look for the block size in either of two places."""
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": Qwen3.name,
        **sizes,
        "layer_types": ["full_attention"] * sizes["num_hidden_layers"],
        "num_target_layers": depth,
        "block_size": drafts + 1,
        "dflash_config": {"target_layer_ids": taps, "mask_token_id": mask_token, "block_size": drafts + 1},
    }
