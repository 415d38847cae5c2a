"""An MTP head made of transformers' own layers. It keeps no cache: every draft reads the whole sequence again."""

import copy

import torch
import transformers


class ReferenceHead:
    def __init__(self, trunk, tensors):
        """`tensors` are the head's, without `mtp.`, and with norms as the trunk's own class stores them."""
        config = copy.deepcopy(trunk.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.trunk, self.fc = trunk, tensors["fc.weight"].float()
        self.body = transformers.AutoModel.from_config(config, dtype=torch.float32).requires_grad_(False)
        body = {name: weight for name, weight in tensors.items() if name.startswith(("layers.", "norm."))}
        self.body.load_state_dict(body | {"embed_tokens.weight": trunk.model.embed_tokens.weight})
        self.norms = [copy.deepcopy(self.body.norm) for _ in range(2)]
        for norm, name in zip(self.norms, ("embedding", "hidden"), strict=True):
            norm.load_state_dict({"weight": tensors[f"pre_fc_norm_{name}.weight"]})

    def _drafts(self, hidden, tokens, count):
        tokens = list(tokens)
        for _ in range(count):
            halves = self.norms[0](self.body.embed_tokens(torch.tensor(tokens[1:]))), self.norms[1](hidden)
            inputs = (torch.cat(halves, -1) @ self.fc.T)[None]
            last = self.body(inputs_embeds=inputs, use_cache=False).last_hidden_state[0, -1:]
            tokens.append(int(self.trunk.lm_head(last).argmax()))
            hidden = torch.cat([hidden, last])
        return tokens[len(tokens) - count :]

    def round_drafts(self, result):
        """What each of a greedy result's rounds should have drafted."""
        tokens, length, rounds = result.prompt_ids + result.token_ids, len(result.prompt_ids) + 1, []
        hidden = self.trunk.model(torch.tensor([tokens])).last_hidden_state[0]
        for drafts, accepted in zip(result.round_drafts, result.round_accepted, strict=True):
            rounds.append(self._drafts(hidden[: length - 1], tokens[:length], len(drafts)))
            length += accepted + 1
        return rounds
