"""EAGLE-3: a layer that reads a token beside a mix of the target's layers. Layouts: SpecForge's, speculators'."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..config import ModelConfig, Sight
from ..families.llama import Llama
from ..keys import Keys
from ..schema import Spec
from .base import (
    LAYER_TYPES,
    NESTED_LAYERS,
    Design,
    default_taps,
    is_speculators,
    listed_taps,
    names_architecture,
    windows,
)

_TAPS = "eagle_aux_hidden_state_layer_ids"


def _taps(keys: Keys, depth: int) -> tuple[int, ...]:
    """One key has two meanings: in `eagle_config` it counts outputs, and at the top, inputs."""
    if _TAPS in keys.values:
        return listed_taps(keys, _TAPS, depth, counts_inputs=keys.section("eagle_config").get(_TAPS) is None)
    return default_taps(keys, _TAPS, depth, [1, depth // 2 - 1, depth - 4])


@dataclass(frozen=True, kw_only=True)
class Eagle3Design(Design):
    kind = "eagle3"
    title = "EAGLE-3"
    section_keys = f"{_TAPS} norm_before_residual norm_before_fc fc_norm norm_output"
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {
        "use_aux_hidden_state": (True,),
        "use_input_layernorm_in_first_layer": (True,),
        "use_last_layernorm": (True,),
        "use_mtp_layernorm": (False,),
        "parallel_drafting": (False,),
        "rope_is_neox_style": (True,),
        "is_causal": (True,),
        "target_layer_ids": (None, []),
        "spec_config": (None,),
    }

    norm_before_residual: bool  # the layer's residual starts from the normed features
    norm_before_fc: bool  # one norm over all the taps
    fc_norm: bool  # one for each
    norm_output: bool  # deeper drafts are fed the output after the final norm

    @classmethod
    def claims(cls, keys: Keys) -> bool:
        unnamed = "draft_vocab_size" in keys.values and keys.values.get("num_hidden_layers") == 1
        return unnamed or names_architecture(keys, "eagle3")

    @classmethod
    def layer_type(cls, keys: Keys) -> str:
        return str(Keys(keys.section(NESTED_LAYERS) or keys.values, keys.origin).choice("model_type", *LAYER_TYPES))

    @classmethod
    def fields(cls, keys: Keys, body: ModelConfig, depth: int) -> dict[str, Any]:
        if is_speculators(keys):
            keys.choice("eagle_config", None)
        flags = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
        return {
            "body": replace(body, sights=tuple(map(Sight, windows(keys, len(body.recurrent))))),
            "taps": _taps(keys, depth),
            **{flag: keys.switch(flag, False) for flag in flags},
        }

    def schema(self) -> dict[str, Spec]:
        specs, width = super().schema(), self.body.width
        for name in (f"layers.0.self_attn.{part}_proj" for part in "qkv"):
            specs[name] = Spec("matrix", (specs[name].shape[0], 2 * width))
        specs["layers.0.hidden_norm"] = Spec("norm", (width,))
        if self.norm_before_fc:
            specs["input_norm"] = Spec("norm", (len(self.taps) * width,))
        if self.fc_norm:
            specs |= {f"fc_norm.{index}": Spec("norm", (width,)) for index in range(len(self.taps))}
        return specs

    def stored_names(self, ours: str) -> list[str]:
        names = [ours, ours.replace("layers.0.", "midlayer.")]
        return names if self.speculators or len(self.body.recurrent) > 1 else names[::-1]


def eagle3_config(sizes: dict[str, Any], taps: list[int], drafts: int, target: str) -> dict[str, Any]:
    """A config in speculators' layout. Its readers disagree on the flags' defaults, so each is spelt out."""
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": Eagle3Design.kind,
        NESTED_LAYERS: {"model_type": Llama.name, **sizes},
        "draft_vocab_size": sizes["vocab_size"],
        _TAPS: [tap + 1 for tap in taps],
        **dict.fromkeys(("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"), False),
        "speculators_config": {
            "algorithm": Eagle3Design.kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
            "verifier": {"name_or_path": target, "architectures": []},
        },
    }
