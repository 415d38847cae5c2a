"""The trunk: transformers' own Qwen3.5 MoE, and its language-modelling loss."""

from typing import Any

import torch
from torch.nn import functional
from transformers import Qwen3_5MoeForCausalLM, Qwen3_5MoeTextConfig

from .data import VOCABULARY

BATCH_ROWS = 16
SHAPE: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}


def new_trunk() -> Any:
    config: Any = Qwen3_5MoeTextConfig(**SHAPE)
    config._experts_implementation = "grouped_mm"
    trunk: Any = Qwen3_5MoeForCausalLM(config)
    with torch.no_grad():
        trunk.model.embed_tokens.weight.normal_(std=0.2)
        for name, weight in trunk.named_parameters():
            if name.endswith("A_log"):  # start the GDN heads with memories of 1 to 50 tokens
                weight.zero_()
            elif name.endswith("dt_bias"):
                weight.copy_(torch.linspace(-4, 0, len(weight)))
    return trunk


def batch_at(rows: torch.Tensor, step: int, size: int = BATCH_ROWS) -> torch.Tensor:
    return rows[torch.arange(step * size, (step + 1) * size) % len(rows)]


def next_token_loss(trunk: Any, batch: torch.Tensor, balance: float = 0.01) -> torch.Tensor:
    output = trunk(batch[:, :-1], use_cache=False, output_router_logits=True)
    loss: torch.Tensor = functional.cross_entropy(output.logits.flatten(0, 1), batch[:, 1:].flatten())
    for logits in output.router_logits:  # per layer: a pooled balance lets each layer collapse
        load = functional.one_hot(logits.topk(SHAPE["num_experts_per_tok"]).indices, logits.shape[-1])
        imbalance = (load.float().mean((0, 1)) * logits.softmax(-1).mean(0)).sum() * logits.shape[-1] - 1
        loss = loss + balance * imbalance
    return loss
