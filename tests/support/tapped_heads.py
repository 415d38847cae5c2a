"""Seeded tiny DFlash, DFlash 2, DSpark and EAGLE-3 folders in each published layout, for `tiny`'s hybrid MoE.

Names and shapes are spelt out here, apart from the product's schemas.
"""

import json

import torch

import mtp
import tiny
from mtp.speculation.drafters.head import HeadDrafter

WIDTH, VOCABULARY, SMALL, RANK, MASK, DRAFTS = 64, tiny.VOCABULARY, 300, 32, 2047, 3
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "rope_theta": 300.0,
    "tie_word_embeddings": False,
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
CONV = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": RANK, "selector_top_k": 8}
MARKOV = {"markov_rank": RANK, "enable_confidence_head": True, "confidence_head_with_markov": True}


def _flat(architecture, section, **top):
    nested = {"target_layer_ids": [0, 2], "mask_token_id": MASK} | section
    shared = SIZES | {"model_type": "qwen3", "num_hidden_layers": 2, "num_target_layers": 4}
    return {"architectures": [architecture], **shared, "dflash_config": nested, **top}


def _speculators(kind, layers, **top):
    verifier = {"name_or_path": None, "architectures": []}
    method = {"proposal_type": "greedy", "speculative_tokens": DRAFTS}
    about = {"algorithm": kind, "default_proposal_method": "greedy", "proposal_methods": [method], "verifier": verifier}
    shared = {"speculators_model_type": kind, "speculators_config": about, "draft_vocab_size": SMALL}
    if kind != "eagle3":
        shared |= {"aux_hidden_state_layer_ids": [1, 3], "mask_token_id": MASK, "block_size": DRAFTS + 1}
    sizes = SIZES | {"model_type": "qwen3", "num_hidden_layers": 2} | layers
    return shared | {"transformer_layer_config": sizes} | top


def _eagle(layers, **top):
    return _speculators("eagle3", layers, eagle_aux_hidden_state_layer_ids=[1, 2, 3], **top)


LLAMA = {"model_type": "llama", "num_hidden_layers": 1}
WIDE = MIXED | {"sliding_window": 512}  # speculators' training pass measures a window from the anchor
CONFIGS = {
    "dflash": _flat("DFlashDraftModel", {}, block_size=4),
    "dflash-sliding": _flat(
        "DFlashDraftModel",
        {"block_size": 4, "input_embedding_scale": 3.0, "output_multiplier": 0.7, "final_logit_softcapping": 4.0},
        **MIXED,
        sliding_window=6,
        attention_bias=True,
    ),
    "dflash-causal": _flat("DFlashDraftModel", {"block_size": 4}, is_causal=True),
    "dflash-both-ways": _flat("DFlashDraftModel", {"block_size": 4}, **MIXED, sliding_window=3, is_causal=False),
    "dflash-speculators": _speculators("dflash", WIDE | {"model_type": "llama"}),
    "dflash2": _flat("DFlash2DraftModel", CONV | {"block_size": 4, "output_multiplier": 2.0}),
    "dflash2-speculators": _speculators("dflash2", WIDE, **CONV, draft_vocab_size=VOCABULARY),
    "dspark": _flat("DSparkDraftModel", MARKOV | {"projector_type": "dspark"}, block_size=3),
    "dspark-flat": SIZES
    | MARKOV
    | {"architectures": ["Qwen3DSparkModel"], "model_type": "qwen3", "num_hidden_layers": 2, "block_size": 3}
    | {"target_layer_ids": [0, 2], "mask_token_id": MASK, "rope_is_neox_style": False},
    "dspark-speculators": _speculators("dspark", WIDE, **MARKOV, block_size=3),
    "dspark-gated": _speculators("dspark", {}, **MARKOV, block_size=3, markov_head_type="gated"),
    "dspark-rnn": _speculators("dspark", {}, **MARKOV, markov_head_type="rnn", sample_from_anchor=False),
    "eagle3": SIZES
    | LLAMA
    | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": SMALL}
    | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "use_aux_hidden_state": True}},
    "eagle3-speculators": _eagle(LLAMA, norm_before_residual=True, norm_before_fc=True),
    "eagle3-deep": _eagle({}, fc_norm=True, norm_output=True, draft_vocab_size=VOCABULARY),
}
KINDS = ("dflash", "dflash2", "dspark", "eagle3")


def settings_of(name):
    config = CONFIGS[name]
    return config.get("transformer_layer_config", {}) | config | config.get("dflash_config", {})


def _shapes(name):
    keys, kind = settings_of(name), name.split("-")[0]
    is_eagle, rows = kind == "eagle3", keys.get("draft_vocab_size", VOCABULARY)
    shapes = {"fc": (WIDTH, WIDTH * (3 if is_eagle else 2)), "norm": (WIDTH,)}
    for index in range(keys["num_hidden_layers"]):
        read = 2 * WIDTH if is_eagle and not index else WIDTH
        layer = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,), "mlp.down_proj": (WIDTH, 96)}
        layer |= {"mlp.gate_proj": (96, WIDTH), "mlp.up_proj": (96, WIDTH)}
        for part, shape in {"q": (128, read), "k": (64, read), "v": (64, read), "o": (WIDTH, 128)}.items():
            layer[f"self_attn.{part}_proj"] = shape
            layer |= {f"self_attn.{part}_proj.bias": shape[:1]} if keys.get("attention_bias") else {}
        if not is_eagle or keys["model_type"] == "qwen3":
            layer |= {"self_attn.q_norm": (32,), "self_attn.k_norm": (32,)}
        for conv in ("attention_conv", "mlp_conv") * (kind == "dflash2"):
            layer |= {f"{conv}.base_kernel": (2, 3, WIDTH), f"{conv}.kernel_projection": (24, WIDTH)}
        layer |= {"hidden_norm": (WIDTH,)} if read > WIDTH else {}
        shapes |= {("midlayer." if name == "eagle3" else f"layers.{index}.") + n: s for n, s in layer.items()}
    optional = [
        (not is_eagle, {"hidden_norm": (WIDTH,)}),
        (is_eagle or rows < VOCABULARY or name == "dspark-flat", {"lm_head": (rows, WIDTH)}),
        (name in ("eagle3-speculators", "eagle3-deep", "dspark-flat"), {"embed_tokens": (VOCABULARY, WIDTH)}),
        (keys.get("norm_before_fc"), {"input_norm": (3 * WIDTH,)}),
        (keys.get("fc_norm"), {f"fc_norm.{index}": (WIDTH,) for index in range(3)}),
        (kind == "dflash2", {"candidate_selector.hidden_projection": (RANK, WIDTH)}),
        (kind == "dflash2", {f"candidate_selector.{n}cessor_codebook": (VOCABULARY, RANK) for n in ("prede", "suc")}),
        (kind == "dspark", {"markov_head.markov_w1": (VOCABULARY, RANK), "markov_head.markov_w2": (rows, RANK)}),
        (kind == "dspark", {"confidence_head.proj": (1, WIDTH + RANK), "confidence_head.proj.bias": (1,)}),
        ("gated" in name, {"markov_head.gate_proj": (RANK, WIDTH + RANK), "markov_head.gate_proj.bias": (RANK,)}),
        ("rnn" in name, {"markov_head.joint_proj": (96, WIDTH + 64), "markov_head.joint_proj.bias": (96,)}),
    ]
    return shapes | {module: shape for wanted, some in optional if wanted for module, shape in some.items()}


def _noise(module, shape):
    if "norm" in module:
        return 1 + 0.3 * torch.randn(shape)
    if module.endswith(("bias", "base_kernel", "codebook", "markov_w1")):
        return 0.5 * torch.randn(shape)
    return torch.randn(shape) * shape[-1] ** -0.5 * (0.3 if module.endswith(("o_proj", "down_proj")) else 1)


def build(folder, name):
    torch.manual_seed(0)
    tensors = {
        module + ".weight" * (not module.endswith(("bias", "base_kernel", "codebook"))): _noise(module, shape)
        for module, shape in _shapes(name).items()
    }
    if settings_of(name).get("draft_vocab_size") == SMALL:
        ids = torch.randperm(VOCABULARY)[:SMALL].sort().values
        tensors |= {"d2t": ids - torch.arange(SMALL), "t2d": torch.isin(torch.arange(VOCABULARY), ids)}
    tiny.save(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return folder


def drafted(model, tokens=48, prompt=tuple(range(40, 53))):
    """A greedy text, and for each round how much of it was committed and what the head drafted.

    Random weights guess nothing, so what is verified is the true text, spoilt after 0, 1, 2 and 3 tokens in turn.
    """
    options = {"max_tokens": tokens + DRAFTS + 1, "ignore_eos": True, "prefill_chunk": 5}
    text, rounds = [*prompt, *mtp.generate(model, prompt, block_size=1, **options).token_ids], []

    class Spoilt(HeadDrafter):
        def propose(self, context, count):
            at, own = len(context.tokens), [draft.token for draft in super().propose(context, count)]
            if count == DRAFTS:
                rounds.append((at, model.ops.read_tokens(model.ops.join(own))))
            return [(text[at + i] + (i == len(rounds) % 4)) % VOCABULARY for i in range(count)]

    result = mtp.generate(model, prompt, block_size=DRAFTS + 1, drafter=Spoilt, **options)
    assert result.token_ids == text[len(prompt) :] and set(result.round_accepted) == {0, 1, 2, 3}
    return text, rounds
