"""The config keys of parts that several families have: Gated DeltaNet layers, and experts."""

from dataclasses import replace

from mtp_kernels.errors import MtpError

from ..config import GatedDeltaConfig, ModelConfig, MoeConfig
from ..keys import Keys
from .base import Fields


def gated_delta_from_config(keys: Keys) -> Fields:
    sizes = GatedDeltaConfig(
        key_heads=keys.size("linear_num_key_heads"),
        value_heads=keys.size("linear_num_value_heads"),
        key_size=keys.size("linear_key_head_dim"),
        value_size=keys.size("linear_value_head_dim"),
        taps=keys.size("linear_conv_kernel_dim", least=2),
    )
    return {"gated_delta": sizes}


def _attention_interval(config: ModelConfig) -> int:
    return (*config.recurrent, False).index(False) + 1


def gated_delta_to_config(config: ModelConfig) -> Fields:
    gdn = config.gated_delta
    assert gdn
    return {
        "linear_num_key_heads": gdn.key_heads,
        "linear_num_value_heads": gdn.value_heads,
        "linear_key_head_dim": gdn.key_size,
        "linear_value_head_dim": gdn.value_size,
        "linear_conv_kernel_dim": gdn.taps,
        "full_attention_interval": _attention_interval(config),
    }


def gated_delta_from_gguf(keys: Keys) -> Fields:
    value_heads = keys.size("ssm.time_step_rank")
    sizes = GatedDeltaConfig(
        key_heads=keys.size("ssm.group_count"),
        value_heads=value_heads,
        key_size=keys.size("ssm.state_size"),
        value_size=keys.size("ssm.inner_size", least=value_heads, most=4096 * value_heads) // value_heads,
        taps=keys.size("ssm.conv_kernel", least=2),
    )
    return {"gated_delta": sizes}


def gated_delta_to_gguf(config: ModelConfig) -> Fields:
    gdn = config.gated_delta
    assert gdn
    return {
        "ssm.conv_kernel": gdn.taps,
        "ssm.state_size": gdn.key_size,
        "ssm.inner_size": gdn.value_width,
        "ssm.group_count": gdn.key_heads,
        "ssm.time_step_rank": gdn.value_heads,
        "full_attention_interval": _attention_interval(config),
    }


def _with_dense_layers(moe: MoeConfig, keys: Keys) -> MoeConfig:
    layers, step = keys.size("num_hidden_layers", most=1024), keys.size("decoder_sparse_step", 1)
    listed = keys.values.get("mlp_only_layers", [])
    if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
        raise keys.refuse("mlp_only_layers", "a list of layers' numbers")
    dense = tuple(layer for layer in range(layers) if layer in listed or (layer + 1) % step)
    if len(dense) == layers:
        raise keys.refuse("mlp_only_layers" if listed else "decoder_sparse_step", "such that some layer has experts")
    return replace(moe, dense_layers=dense, dense_width=keys.width("intermediate_size")) if dense else moe


def experts_from_config(keys: Keys, *, shared: bool, normalized: bool, dense_layers: bool) -> Fields:
    """The keys of Qwen's mixtures of experts."""
    moe = MoeConfig(
        experts=keys.size("num_experts" if "num_local_experts" not in keys.values else "num_local_experts"),
        top_k=keys.size("num_experts_per_tok"),
        shared_width=keys.width("shared_expert_intermediate_size") if shared else 0,
        normalized=normalized,
    )
    return {
        "mlp_width": keys.width("moe_intermediate_size"),
        "moe": _with_dense_layers(moe, keys) if dense_layers else moe,
    }


def experts_to_config(config: ModelConfig, *, dense_layers: bool) -> Fields:
    moe = config.moe
    assert moe
    keys: Fields = {"num_experts": moe.experts, "num_experts_per_tok": moe.top_k}
    keys |= {"moe_intermediate_size": config.mlp_width, "norm_topk_prob": moe.normalized}
    if moe.shared_width:
        keys["shared_expert_intermediate_size"] = moe.shared_width
    if dense_layers:
        keys |= {"decoder_sparse_step": 1, "mlp_only_layers": list(moe.dense_layers)}
        keys["intermediate_size"] = moe.dense_width or config.mlp_width
    return keys


def experts_from_gguf(keys: Keys, *, shared: bool, width_key: str = "expert_feed_forward_length") -> Fields:
    if not shared:
        keys.choice("expert_shared_feed_forward_length", 0)
    shared_width = keys.width("expert_shared_feed_forward_length") if shared else 0
    return {
        "mlp_width": keys.width(width_key),
        "moe": MoeConfig(keys.size("expert_count"), keys.size("expert_used_count"), shared_width),
    }


def experts_to_gguf(config: ModelConfig, *, width_key: str = "expert_feed_forward_length") -> Fields:
    moe = config.moe
    assert moe
    if moe.dense_layers or not moe.normalized:
        what = "dense layers among those with experts" if moe.dense_layers else "norm_topk_prob: false"
        raise MtpError(f"GGUF cannot describe {what}; use --format mlx")
    keys = {"expert_count": moe.experts, "expert_used_count": moe.top_k, width_key: config.mlp_width}
    return keys | ({"expert_shared_feed_forward_length": moe.shared_width} if moe.shared_width else {})
