"""A GGUF file's metadata as a model's shape."""

import re

import numpy as np

from ..config import ModelConfig
from ..families import families, family_in_gguf
from ..families.base import Fields
from ..keys import Keys
from ..rope import yarn, yarn_gain
from ..schema import Spec
from .gguf_file import GgufFile
from .gguf_names import ROPE_FACTORS
from .gguf_tensors import GgufTensors

# What this module reads, beside a family's own keys.
SHARED_KEYS = re.compile(
    r"block_count|nextn_predict_layers|context_length|embedding_length|vocab_size|ssm\.v_head_reordered"
    r"|attention\.(head_count(_kv)?|key_length|value_length|layer_norm_rms_epsilon|recurrent_layers)"
    r"|rope\.(freq_base|dimension_count|scale_linear)"
    r"|rope\.scaling\.(type|factor|original_context_length|attn_factor|yarn_(attn_factor|beta_fast|beta_slow|truncate))"
)
_PER_LAYER = (
    *("attention.head_count", "attention.head_count_kv", "feed_forward_length"),
    *("expert_used_count", "expert_feed_forward_length"),
)


def model_keys(file: GgufFile) -> Keys:
    """The metadata, with the architecture's name taken off its own keys, and one size for a list of the layers'."""
    architecture = str(file.values.get("general.architecture"))
    values = {key.removeprefix(f"{architecture}."): value for key, value in file.values.items()}
    if isinstance(listed := values.get("attention.head_count_kv"), list) and 0 in listed:  # Ollama's GDN layers
        values.setdefault("attention.recurrent_layers", [not heads for heads in listed])
    keys = Keys(values, file.path)
    own = [key for family in families().values() if family.claims_gguf(architecture, keys) for key in family.gguf_lists]
    for key in _PER_LAYER:
        if isinstance(listed := values.get(key), list) and key not in own:
            if len(sizes := set(listed) - {0}) > 1:
                raise keys.refuse(key, "the same in every layer, as nothing else is supported")
            keys.values[key] = min(sizes, default=0)
    return keys


def _recurrent_layers(keys: Keys, hybrid: bool) -> tuple[bool, ...]:
    blocks = keys.size("block_count", most=1024)
    count = blocks - keys.size("nextn_predict_layers", 0, least=0, most=blocks - 1)
    listed = keys.values.get("attention.recurrent_layers")
    if listed is None:
        interval = keys.size("full_attention_interval", 4) if hybrid else 1
        return tuple((layer + 1) % interval != 0 for layer in range(count))
    if not isinstance(listed, list) or len(listed) < count or (any(listed) and not hybrid):
        raise keys.refuse("attention.recurrent_layers", f"a list with {'an entry' if hybrid else 0} for each block")
    return tuple(map(bool, listed[:count]))


def _rope_scaling(file: GgufFile, keys: Keys, rotated: int, with_factors: bool) -> Fields:
    def optional(key: str) -> float | None:
        return keys.number(f"rope.{key}") if keys.values.get(f"rope.{key}") else None

    # As in llama.cpp, a factor with no type is linear. Ollama copies a config's words for no scaling.
    kind = keys.choice("rope.scaling.type", "linear", "yarn", "none", "default", "mrope")
    factor = optional("scaling.factor") or optional("scale_linear") or 1.0
    stretch = np.full(rotated // 2, factor if kind == "linear" else 1.0)
    if with_factors and ROPE_FACTORS in file.weights:
        stretch *= GgufTensors(file).read(ROPE_FACTORS, Spec("vector", stretch.shape)).data
    context, gain = keys.size("context_length", most=2**31 - 1), optional("scaling.attn_factor") or 1
    fields: Fields = {"context": context, "rope_stretch": tuple(stretch.tolist()) if (stretch != 1).any() else ()}
    if kind != "yarn":
        return fields | {"yarn": None if gain == 1 else yarn(1.0, context, attention_factor=gain)}
    original = keys.size("rope.scaling.original_context_length", context, most=2**31 - 1, least=0) or context
    gain *= optional("scaling.yarn_attn_factor") or yarn_gain(factor)  # the converter's name for `attention_factor`
    betas = optional("scaling.yarn_beta_fast"), optional("scaling.yarn_beta_slow")
    return fields | {
        "yarn": yarn(factor, original, *betas, gain, keys.switch("rope.scaling.yarn_truncate", True)),
        "context": min(max(context, int(original * factor)), 2**31 - 1),
    }


def _biased(file: GgufFile) -> tuple[str, ...]:
    found = {name.split(".", 2)[-1] for name in file.weights if name.startswith("blk.")}
    inputs = any(f"attn_{name}.bias" in found for name in ("q", "k", "v", "qkv"))
    return tuple("qkvo" if "attn_output.bias" in found else "qkv" if inputs else "")


def gguf_config(file: GgufFile) -> ModelConfig:
    keys = model_keys(file)
    keys.choice("general.type", "model")
    family = family_in_gguf(str(file.values.get("general.architecture")), keys)
    own = family.from_gguf(keys) | family.from_gguf_tensors(keys, file.weights)
    keys = family.plain_gguf_keys(keys)
    width, heads = keys.width("embedding_length"), keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", width // heads)
    keys.choice("attention.value_length", head_size)
    rotated = keys.size("rope.dimension_count", head_size)
    can_tile = family.recipe.gguf_tiles_value_heads
    tiled = keys.choice("ssm.v_head_reordered", *((True, False) if can_tile else (False,)))

    tokens, table = keys.values.get("tokenizer.ggml.tokens"), file.weights.get("token_embd.weight")
    vocabulary = table.shape[0] if table else len(tokens) if isinstance(tokens, list) else None
    return ModelConfig(
        architecture=family.name,
        recipe=family.recipe,
        vocabulary=keys.size("vocab_size", vocabulary, most=2**24),
        width=width,
        recurrent=_recurrent_layers(keys, hybrid="gated_delta" in own),
        heads=heads,
        kv_heads=keys.size("attention.head_count_kv", heads),
        head_size=head_size,
        eps=keys.number("attention.layer_norm_rms_epsilon"),
        tied="output.weight" not in file.weights,
        rope_theta=keys.number("rope.freq_base", 1e4),
        rotated=rotated,
        biased=_biased(file),
        gguf_order=bool(tiled) or not can_tile,
        **_rope_scaling(file, keys, rotated, with_factors="global_attention" not in own),
        **own,
    ).checked(file.path)
