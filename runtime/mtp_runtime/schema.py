"""The tensors that a config calls for, under the names and conventions used inside mtp-bench.

Names are MLX's, without a prefix or `.weight`. Whatever the file did: norms hold gamma, not
gamma - 1; the conv is [channels, taps]; and all that is not a matrix is float32.
"""

from pathlib import Path
from typing import Literal, NamedTuple

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Floats, Stack, Weight

from .config import ModelConfig

Tensors = dict[str, Stack]
# How the names end that have no `.weight` in a file.
_BARE = (
    "A_log",
    "bias",
    "ssm_a",
    "base_kernel",
    "_codebook",
    ".scale",
    "per_expert_scale",
    "layer_scalar",
    "_ordering",
)


class Spec(NamedTuple):
    kind: Literal["matrix", "experts", "norm", "conv", "vector", "ids"]  # "norm": one that may be stored minus 1
    shape: tuple[int, ...]


def _mlp(prefix: str, width: int, inner: int, experts: int = 0) -> dict[str, Spec]:
    shapes = {"gate_proj": (inner, width), "up_proj": (inner, width), "down_proj": (width, inner)}
    return {
        f"{prefix}.{name}": Spec("experts", (experts, *shape)) if experts else Spec("matrix", shape)
        for name, shape in shapes.items()
    }


def _attention(c: ModelConfig, index: int) -> dict[str, Spec]:
    own, inputs = c.of_layer(index), c.projections(index)
    queries, keys = own.heads * own.head_size, own.kv_heads * own.head_size
    rows = {"q": queries * (2 if c.recipe.gated_attention else 1), "k": keys, "v": keys, "o": c.width}
    specs = {f"self_attn.{n}_proj": Spec("matrix", (rows[n], queries if n == "o" else c.width)) for n in f"{inputs}o"}
    specs |= {f"self_attn.{name}_proj.bias": Spec("vector", (rows[name],)) for name in c.biased}
    if c.recipe.query_key_norms:
        specs |= {f"self_attn.{name}_norm": Spec("norm", (own.head_size,)) for name in inputs[:2]}
    return specs


def _sandwich(c: ModelConfig, index: int) -> dict[str, Spec]:
    """What a sandwiched layer has beyond the usual."""
    norms, specs = ["pre_feedforward_layernorm", "post_feedforward_layernorm"], dict[str, Spec]()
    if c.moe:
        norms += ["post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"]
        specs |= _mlp("mlp", c.width, c.dense_width(index))
        specs["router.scale"] = Spec("vector", (c.width,))
        specs["router.per_expert_scale"] = Spec("vector", (c.moe.experts,))
    if c.layer_input_width:
        norms.append("post_per_layer_input_norm")
        specs["per_layer_input_gate"] = Spec("matrix", (c.layer_input_width, c.width))
        specs["per_layer_projection"] = Spec("matrix", (c.width, c.layer_input_width))
    return specs | dict.fromkeys(norms, Spec("norm", (c.width,))) | {"layer_scalar": Spec("vector", (1,))}


def layer_schema(c: ModelConfig, index: int) -> dict[str, Spec]:
    specs = {"input_layernorm": Spec("norm", (c.width,)), "post_attention_layernorm": Spec("norm", (c.width,))}
    if c.recurrent[index] and (gdn := c.gated_delta):
        rows = {"qkv": gdn.channels, "z": gdn.value_width, "a": gdn.value_heads, "b": gdn.value_heads}
        specs |= {f"linear_attn.in_proj_{name}": Spec("matrix", (count, c.width)) for name, count in rows.items()}
        specs |= {
            "linear_attn.conv1d": Spec("conv", (gdn.channels, gdn.taps)),
            "linear_attn.A_log": Spec("vector", (gdn.value_heads,)),
            "linear_attn.dt_bias": Spec("vector", (gdn.value_heads,)),
            "linear_attn.norm": Spec("vector", (gdn.value_size,)),
            "linear_attn.out_proj": Spec("matrix", (c.width, gdn.value_width)),
        }
    else:
        specs |= _attention(c, index)
    if c.moe and c.has_experts(index):
        specs["mlp.gate"] = Spec("matrix", (c.moe.experts, c.width))
        specs |= {"mlp.shared_expert_gate": Spec("matrix", (1, c.width))} if c.moe.shared_width else {}
        specs |= _mlp("mlp.switch_mlp", c.width, c.mlp_width, c.moe.experts)
        specs |= _mlp("mlp.shared_expert", c.width, c.moe.shared_width) if c.moe.shared_width else {}
    else:
        specs |= _mlp("mlp", c.width, c.dense_width(index))
    specs |= _sandwich(c, index) if c.recipe.sandwiched else {}
    return {f"layers.{index}.{name}": spec for name, spec in specs.items()}


def trunk_schema(config: ModelConfig) -> dict[str, Spec]:
    table = Spec("matrix", (config.vocabulary, config.width))
    specs = {"embed_tokens": table}
    if inputs := config.layer_input_width * len(config.recurrent):
        specs["embed_tokens_per_layer"] = Spec("matrix", (config.vocabulary, inputs))
        specs["per_layer_model_projection"] = Spec("matrix", (inputs, config.width))
        specs["per_layer_projection_norm"] = Spec("norm", (config.layer_input_width,))
    for index in range(len(config.recurrent)):
        specs |= layer_schema(config, index)
    return specs | {"norm": Spec("norm", (config.width,))} | ({} if config.tied else {"lm_head": table})


def idle_modules(config: ModelConfig) -> list[str]:
    """Those that files may hold and that no engine reads: the keys and values of the layers that share a cache."""
    shared = range(config.cached_layers, len(config.recurrent))
    return [f"layers.{layer}.self_attn.{name}" for layer in shared for name in ("k_proj", "v_proj", "k_norm")]


def head_schema(config: ModelConfig, experts: int = 0, dense_width: int = 0) -> dict[str, Spec]:
    """The tensors of an MTP head. It may have its own `embed_tokens` and `lm_head` as well.

    `experts` is the head's own count, where it may differ from the trunk's. A reader takes it from the shape of the
    stored router, with `head_experts`; a writer from `HeadWeights.experts`.
    """
    norms = dict.fromkeys(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), Spec("norm", (config.width,)))
    body = layer_schema(config.of_head(experts, dense_width), 0)
    return {"fc": Spec("matrix", (config.width, 2 * config.width))} | norms | body


def head_experts(config: ModelConfig, router_shape: tuple[int, ...]) -> int:
    """A head's count of experts, from its stored router; 0, for the trunk's, if that shape cannot be a router's."""
    return (
        router_shape[0] if config.moe and len(router_shape) == 2 and config.moe.top_k <= router_shape[0] <= 4096 else 0
    )


def with_suffix(name: str) -> str:
    """The name of the tensor in a file, where `name` is that of its module."""
    return name if name.endswith(_BARE) else f"{name}.weight"


def floats(tensors: Tensors, name: str) -> Floats:
    weight = tensors[name]
    assert isinstance(weight, Weight)
    return weight.decode()


def wrong_shape(file: Path, name: str, found: tuple[int, ...], wanted: tuple[int, ...], of_head: bool) -> MtpError:
    fix = "use the head that belongs to this model" if of_head else "use the config that came with these weights"
    return MtpError(f"{file}: {name} has shape {list(found)}, but this model needs {list(wanted)}; {fix}")


def missing_tensor(origin: Path, name: str) -> MtpError:
    return MtpError(f"{origin}: tensor {name} is missing; download or convert the checkpoint again")
