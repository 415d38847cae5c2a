"""DFlash, DFlash 2, DSpark and EAGLE-3 from transformers' own layers. No cache is kept: each pass reads everything.

They cover the first layout of each kind in `tapped_heads`.
"""

import json

import torch
import transformers
from torch.nn import functional

import tiny


class Reference:
    def __init__(self, trunk, folder):
        config = json.loads((folder / "config.json").read_text())
        self.keys = config.get("transformer_layer_config", {}) | config | config.get("dflash_config", {})
        self.weights = {n.replace("midlayer", "layers.0"): w.float() for n, w in tiny.tensors_of(folder).items()}
        sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
        sizes += ("num_hidden_layers", "rope_theta", "rms_norm_eps", "vocab_size")
        shape = transformers.AutoConfig.for_model(self.keys["model_type"], **{key: self.keys[key] for key in sizes})
        self.body = transformers.AutoModel.from_config(shape, dtype=torch.float32).requires_grad_(False)
        for name, parameter in self.body.named_parameters():
            parameter.data = self.weights.get(name, parameter.data)  # EAGLE-3's projections are wider
        self.embed, self.lm_head = trunk.model.embed_tokens, self.weights.get("lm_head.weight", trunk.lm_head.weight)
        self.ids = torch.arange(len(self.lm_head)) + self.weights.get("d2t", torch.tensor(0)).long()

    def norm(self, x, name):
        return functional.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.keys["rms_norm_eps"])

    def attend(self, layer, x, visible):
        turns = self.body.rotary_emb(x, torch.arange(len(x))[None])
        mask = torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)[None, None]
        return layer.self_attn(x[None], position_embeddings=turns, attention_mask=mask)[0][0]

    def mix(self, states, inputs_of):
        """`fc` of the inputs of those layers."""
        return torch.cat([states[layer][0] for layer in inputs_of], -1) @ self.weights["fc.weight"].T

    def drafts(self, states, tokens, count):
        """Greedy ones. What `scores` gives for a draft does not depend on the tokens from there on."""
        drafts = [0] * count
        for at, logits in enumerate(self.scores(states, tokens, drafts)):
            drafts[at] = int(self.ids[logits.argmax()])
        return drafts


class Eagle3(Reference):
    def scores(self, states, tokens, drafts):
        key, layer = "eagle_aux_hidden_state_layer_ids", self.body.layers[0]
        inputs_of = self.keys.get(key) or [number + 1 for number in self.keys["eagle_config"][key]]
        features = self.mix(states, inputs_of)[: len(tokens) - 1]
        for at in range(len(drafts)):
            embedded = layer.input_layernorm(self.embed(torch.tensor(tokens[1:] + drafts[:at])))
            both = torch.cat([embedded, self.norm(features, "layers.0.hidden_norm")], -1)
            x = features + self.attend(layer, both, torch.ones(len(both), len(both)).tril() > 0)
            last = (x + layer.mlp(layer.post_attention_layernorm(x)))[-1:]
            yield self.body.norm(last)[0] @ self.lm_head.T
            features = torch.cat([features, last])


class DFlash(Reference):
    masks_saved = 0

    def around(self, prefix, inner, x):
        return inner(x)

    def logits(self, row, previous):
        return row @ self.lm_head.T

    def rows(self, states, tokens, count):
        inputs_of = [number + 1 for number in self.keys["target_layer_ids"]]
        context = self.norm(self.mix(states, inputs_of), "hidden_norm")[: len(tokens) - 1]
        x = self.embed(torch.tensor([tokens[-1]] + [self.keys["mask_token_id"]] * (count - self.masks_saved)))
        everything = torch.ones(2 * [len(context) + len(x)], dtype=torch.bool)
        for index, layer in enumerate(self.body.layers):

            def attend(y, layer=layer):
                return self.attend(layer, torch.cat([context, y]), everything)[len(context) :]

            x = x + self.around(f"layers.{index}.attention_conv", attend, layer.input_layernorm(x))
            x = x + self.around(f"layers.{index}.mlp_conv", layer.mlp, layer.post_attention_layernorm(x))
        return self.body.norm(x)[-count:]

    def scores(self, states, tokens, drafts):
        for at, row in enumerate(self.rows(states, tokens, len(drafts))):
            yield self.logits(row, [tokens[-1], *drafts][at])


class DFlash2(DFlash):
    def around(self, prefix, inner, x):
        base = self.weights[f"{prefix}.base_kernel"]
        dynamic = (x @ self.weights[f"{prefix}.kernel_projection.weight"].T).view(len(x), *base.shape[:2], -1)
        kernels = base + dynamic.repeat_interleave(self.keys["conv_group_size"], -1)

        def convolve(y, side):
            backs = [range(min(t + 1, base.shape[1])) for t in range(len(y))]
            return torch.stack([sum(kernels[t, side, o] * y[t - o] for o in some) for t, some in enumerate(backs)])

        return convolve(inner(convolve(x, 0)), 1)

    def logits(self, row, previous):
        names = ("hidden_projection.weight", "predecessor_codebook", "successor_codebook")
        gate, before, after = (self.weights[f"candidate_selector.{name}"] for name in names)
        plain = super().logits(row, previous) * self.keys["output_multiplier"]
        is_candidate = plain >= plain.topk(self.keys["selector_top_k"]).values[-1]
        return (plain + after @ (before[previous] * (gate @ row))).masked_fill(~is_candidate, -torch.inf)


class DSpark(DFlash):
    masks_saved = 1

    def logits(self, row, previous):
        first, second = (self.weights[f"markov_head.markov_w{number}.weight"] for number in (1, 2))
        return super().logits(row, previous) + second @ first[previous]

    def confidence(self, row, previous):
        both = torch.cat([row, self.weights["markov_head.markov_w1.weight"][previous]])
        weight, bias = (self.weights[f"confidence_head.proj.{name}"] for name in ("weight", "bias"))
        return float((weight @ both + bias).sigmoid())


REFERENCES = {"dflash": DFlash, "dflash2": DFlash2, "dspark": DSpark, "eagle3": Eagle3}


def states_of(trunk, text):
    """transformers' hidden states: entry i is the input of layer i."""
    return trunk(torch.tensor([text]), output_hidden_states=True).hidden_states
