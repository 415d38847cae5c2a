"""The MTP head under the official names, and its loss over a chain of drafts."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import DynamicCache
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeDecoderLayer, Qwen3_5MoeRMSNorm

DRAFT_WEIGHTS = (1.0, 0.6, 0.4)
TEACHER_TEMPERATURE = 0.3  # greedy verification rewards the teacher's best token, not its whole distribution


class Head(nn.Module):
    def __init__(self, trunk: Any) -> None:
        super().__init__()
        config = copy.deepcopy(trunk.config)
        config.layer_types, config.num_hidden_layers = ["full_attention"], 1
        width = config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (Qwen3_5MoeRMSNorm(width), Qwen3_5MoeRMSNorm(width))
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([Qwen3_5MoeDecoderLayer(config, 0)])
        self.layers[0].load_state_dict(trunk.model.layers[-1].state_dict())
        self.norm = copy.deepcopy(trunk.model.norm).requires_grad_()
        # Engines tell raw norms from shifted ones by their means, so start near the real heads' means.
        nn.init.constant_(self.pre_fc_norm_embedding.weight, -0.5)
        nn.init.constant_(self.pre_fc_norm_hidden.weight, -0.4)


def chained_loss(
    head: Head, trunk: Any, rows: torch.Tensor, hidden: torch.Tensor, answers: torch.Tensor
) -> torch.Tensor:
    """Drafts a chain from every position at once, each draft seeing what it will see in decoding."""
    length = rows.shape[1] - len(DRAFT_WEIGHTS) - 1
    cache, state = DynamicCache(), hidden[:, :length]
    visible = torch.ones(length, length, dtype=torch.bool).tril()
    loss = torch.zeros(())
    for depth, weight in enumerate(DRAFT_WEIGHTS):
        ahead = slice(depth + 1, depth + 1 + length)
        embedded = head.pre_fc_norm_embedding(trunk.model.embed_tokens(rows[:, ahead]))
        x = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(state)], -1))
        turns = trunk.model.rotary_emb(x, (torch.arange(length) + depth).expand(3, len(rows), -1))
        state = head.norm(head.layers[0](x, turns, attention_mask=visible[None, None], cache=cache))
        visible = torch.cat([visible, torch.eye(length, dtype=torch.bool)], 1)  # and its own chain's rows

        counted = answers[:, ahead]
        guess, truth = state[counted], hidden[:, ahead][counted]
        teacher = (trunk.lm_head(truth) / TEACHER_TEMPERATURE).softmax(-1)
        loss = loss + weight * (
            functional.cross_entropy(trunk.lm_head(guess), teacher) + functional.smooth_l1_loss(guess, truth)
        )
    return loss / sum(DRAFT_WEIGHTS)
