"""What a kind's file says, and the keys that all kinds share."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from ..config import ModelConfig
from ..families.llama import Llama
from ..families.qwen3 import Qwen3
from ..keys import Keys
from ..schema import Spec, layer_schema

LAYER_TYPES = (Llama.name, Qwen3.name)
NESTED_LAYERS = "transformer_layer_config"  # where the speculators layout keeps the sizes
SECTIONS = ("dflash_config", "eagle_config")
MOST_TAPS = 64
# A design reads these itself, or they are not about its layers.
_NOT_THE_BODYS = ("layer_types", "use_sliding_window", "is_causal", "final_logit_softcapping", "auto_map", "mtp_bench")


def flattened(top: Keys) -> Keys:
    """A config's keys at one level, wherever its layout nests them."""
    values = Keys(top.section(NESTED_LAYERS), top.origin).values | top.values
    for section in SECTIONS:
        values |= Keys(top.section(section), top.origin).values
    return Keys(values, top.origin)


def is_speculators(keys: Keys) -> bool:
    return "speculators_model_type" in keys.values


def names_architecture(keys: Keys, part: str) -> bool:
    return part in str(keys.values.get("architectures")).lower()


def listed_taps(keys: Keys, key: str, depth: int, counts_inputs: bool) -> tuple[int, ...]:
    """The layers whose outputs a key lists. With `counts_inputs`, its number i means the input of layer i."""
    listed, first = keys.values.get(key), int(counts_inputs)
    valid = isinstance(listed, list) and all(type(n) is int and first <= n < depth + first for n in listed)
    if not (valid and listed and len(listed) <= MOST_TAPS):
        raise keys.refuse(key, f"a list of this model's layers, from {first} to {depth + first - 1}")
    return tuple(number - first for number in listed)


def default_taps(keys: Keys, key: str, depth: int, taps: list[int]) -> tuple[int, ...]:
    """The taps that a config without that key means."""
    if not all(0 <= tap < depth for tap in taps):
        raise keys.refuse(key, f"given, as a model of {depth} layers is too shallow for the default")
    return tuple(taps)


def windows(keys: Keys, layers: int) -> list[int]:
    """Each layer's sliding window, or 0."""
    full, sliding = "full_attention", "sliding_attention"
    first = 0 if keys.switch("use_swa", False) else layers
    if first and keys.switch("use_sliding_window", False):
        first = keys.size("max_window_layers", 28, least=0)
    types = keys.values.get("layer_types") or [sliding if layer >= first else full for layer in range(layers)]
    if not isinstance(types, list) or len(types) != layers or any(kind not in (full, sliding) for kind in types):
        raise keys.refuse("layer_types", f"a list of {layers} layers, each {full} or {sliding}")
    key = "swa_window_size" if "swa_window_size" in keys.values else "sliding_window"
    return [keys.size(key, most=2**31 - 1) if kind == sliding else 0 for kind in types]


@dataclass(frozen=True, kw_only=True)
class Design:
    """A head that reads some of its target's layers, as its config describes it."""

    kind: ClassVar[str]
    title: ClassVar[str]
    section_keys: ClassVar[str]  # all that its SECTIONS may hold; any other key there is warned of
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {}  # keys that would change the maths, and their supported values
    unread: ClassVar[tuple[str, ...]] = ("verifier_lm_head.", "verifier_norm.")  # stored modules that drafts never need

    body: ModelConfig  # its own layers
    taps: tuple[int, ...]  # the target's layers whose outputs it reads, from 0
    draft_vocabulary: int  # if smaller than the target's, it has its own `lm_head`, and `d2t`
    speculators: bool  # it is in that library's layout

    @classmethod
    def claims(cls, keys: Keys) -> bool:
        """Whether a config that does not name its kind is of this one."""
        raise NotImplementedError

    @classmethod
    def layer_type(cls, keys: Keys) -> str:
        """The family whose layers it has."""
        raise NotImplementedError

    @classmethod
    def target_sizes(cls, top: Keys) -> dict[str, int]:
        """The width and the vocabulary of the model that it is for."""
        keys = flattened(top)
        return {"width": keys.size("hidden_size", most=2**24), "vocabulary": keys.size("vocab_size", most=2**24)}

    @classmethod
    def body_settings(cls, top: Keys) -> dict[str, Any]:
        """A config for its layers, as if they were a model's."""
        keys = flattened(top)
        layers = {key: value for key, value in keys.values.items() if key not in _NOT_THE_BODYS}
        return {"max_position_embeddings": 2**31 - 1} | layers | {"model_type": cls.layer_type(keys)}

    @classmethod
    def fields(cls, keys: Keys, body: ModelConfig, depth: int) -> dict[str, Any]:
        """The fields that are this kind's own, `taps` among them. `depth` is the target's count of layers."""
        raise NotImplementedError

    @classmethod
    def from_config(cls, keys: Keys, body: ModelConfig, depth: int) -> Self:
        for key, values in cls.fixed.items():
            keys.choice(key, *values)
        keys.choice("target_hidden_size", body.width)
        size = keys.size("draft_vocab_size", body.vocabulary, most=body.vocabulary)
        shared: dict[str, Any] = {"body": body, "draft_vocabulary": size, "speculators": is_speculators(keys)}
        return cls(**shared | cls.fields(keys, body, depth))

    def misfit(self, trunk: ModelConfig) -> str | None:
        """Why it cannot draft for that model, though their widths and vocabularies agree."""
        return None

    @property
    def trained_drafts(self) -> int | None:
        """The drafts of the block that it was trained on, if it drafts in blocks."""
        return None

    def schema(self) -> dict[str, Spec]:
        """The tensors that it must have, beside any `tables`."""
        width = self.body.width
        specs = {"fc": Spec("matrix", (width, len(self.taps) * width)), "norm": Spec("norm", (width,))}
        for index in range(len(self.body.recurrent)):
            specs |= layer_schema(self.body, index)
        return specs

    def tables(self) -> dict[str, Spec]:
        """The tensors that it may have in place of its target's."""
        rows = {"embed_tokens": self.body.vocabulary, "lm_head": self.draft_vocabulary}
        return {name: Spec("matrix", (count, self.body.width)) for name, count in rows.items()}

    def stored_names(self, ours: str) -> list[str]:
        """What files may call a module. The first is what its layout writes."""
        return [ours]
