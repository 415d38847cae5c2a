"""Seeded tiny checkpoints, written by transformers, and ways to rewrite them."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from mtp.model import DEMO

VOCABULARY = 2048  # the demo's tokenizer
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}
HYBRID = {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
DENSE = {"num_hidden_layers": 2, "intermediate_size": 96}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
NEXT_ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
ROUTED = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
MOE = ROUTED | {"shared_expert_intermediate_size": 128}
GRANITE = {
    "hidden_size": 192,
    "tie_word_embeddings": True,
    "intermediate_size": 128,
    "num_local_experts": 12,
    "num_experts_per_tok": 3,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.44,
    "logits_scaling": 6.0,
}
KINDS = {
    "moe": ("qwen3_5_moe_text", HYBRID | MOE),
    "dense": ("qwen3_5_text", HYBRID | {"intermediate_size": 96, "tie_word_embeddings": True}),
    "oblong": ("qwen3_5_text", HYBRID | {"intermediate_size": 72, "linear_value_head_dim": 40, "head_dim": 24}),
    "llama": ("llama", DENSE | {"hidden_size": 192, "tie_word_embeddings": True}),
    "llama3": ("llama", DENSE | {"hidden_size": 192, "attention_bias": True, "rope_parameters": LLAMA3_ROPE}),
    "qwen2": ("qwen2", DENSE | {"hidden_size": 192}),
    "qwen3": ("qwen3", DENSE),
    "granite": ("granitemoe", DENSE | GRANITE),
    "qwen3_moe": ("qwen3_moe", DENSE | ROUTED | {"norm_topk_prob": True}),
    "qwen3_moe_mixed": ("qwen3_moe", DENSE | ROUTED | {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "qwen3_next": ("qwen3_next", HYBRID | MOE | {"rope_parameters": NEXT_ROPE}),
}
GGUF_KINDS = [kind for kind in KINDS if kind != "qwen3_moe_mixed"]  # GGUF has no keys for what that one does
# Raw means like those of the published heads; shifted, the two input norms average 0.27 and 0.49.
HEAD_NORM_MEANS = {
    "pre_fc_norm_embedding": -0.73,
    "pre_fc_norm_hidden": -0.51,
    "input_layernorm": 0.1,
    "q_norm": 0.75,
    "k_norm": 0.75,
    "post_attention_layernorm": 0.87,
    "norm": 1.9,
}


def _noise(name, shape, hybrid):
    if "norm" in name:
        centre = (
            1
            if "linear_attn" in name or not hybrid
            else 0.7
            if name.endswith(("q_norm.weight", "k_norm.weight"))
            else 0
        )
        return centre + 0.3 * torch.randn(shape)
    if len(shape) == 1 or "conv1d" in name:
        return 0.5 * torch.randn(shape) - 2 * name.endswith("dt_bias")
    # Layers that swamp the embedding would make the model chaotic, and tolerances meaningless.
    writes_residual = any(module in name for module in ("out_proj", "o_proj", "down_proj"))
    return torch.randn(shape) * shape[-1] ** -0.5 * (0.1 if writes_residual else 1)


def _head(trunk, width):
    last = "model.layers.3."
    shapes = {f"mtp.layers.0.{name.removeprefix(last)}": w.shape for name, w in trunk.items() if name.startswith(last)}
    shapes |= {f"mtp.{name}.weight": (width,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    head = {name: _noise(name, shape, True) for name, shape in (shapes | {"mtp.fc.weight": (width, 2 * width)}).items()}
    for name, weight in head.items():
        if (mean := HEAD_NORM_MEANS.get(name.split(".")[-2])) is not None:
            # Sixty-fourths, so that adding 1 is exact in BF16.
            head[name] = ((0.1 * (weight - weight.mean()) + mean) * 64).round() / 64
    return head


def build(folder, kind):
    """BF16 weights with uneven norms. Hybrids get a head, and Qwen3.5 its official nested layout."""
    model_type, settings = KINDS[kind]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(COMMON | settings)))
    nested, hybrid = model_type.startswith("qwen3_5"), "linear_num_key_heads" in settings
    shapes = dict(transformers.AutoModelForCausalLM.from_config(config).named_parameters())
    torch.manual_seed(0)
    tensors = {name: _noise(name, weight.shape, hybrid) for name, weight in shapes.items()}
    content = config.to_dict() | {"eos_token_id": None}
    if hybrid:
        tensors |= _head(tensors, config.hidden_size)
    if nested:
        tensors = {name.replace("model.", "model.language_model.", 1): weight for name, weight in tensors.items()}
        content = {
            "model_type": model_type.removesuffix("_text"),
            "text_config": content | {"mtp_num_hidden_layers": 1},
            "tie_word_embeddings": config.tie_word_embeddings,
        }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(content))
    save(
        folder / "model.safetensors",
        {name: w if name.endswith("A_log") else w.bfloat16() for name, w in tensors.items()},
    )
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(DEMO / name, folder / name)
    return folder


def save(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: weight.contiguous().clone() for name, weight in tensors.items()}, path, {"format": "pt"})
    return path


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def head_of(folder):
    return {name: weight for name, weight in tensors_of(folder).items() if name.startswith("mtp.")}


def without_head(tensors):
    return {name: weight for name, weight in tensors.items() if "mtp." not in name}


def shifted(head, norms=tuple(HEAD_NORM_MEANS)):
    return {name: weight + 1 if name.split(".")[-2] in norms else weight for name, weight in head.items()}


def rewritten(source, target, tensors=None, config=None):
    """A copy whose tensors and config have been through the given functions."""
    shutil.copytree(source, target)
    if tensors:
        save(target / "model.safetensors", tensors(tensors_of(source)))
        (target / "model.safetensors.index.json").unlink(missing_ok=True)
    if config:
        (target / "config.json").write_text(json.dumps(config(json.loads((source / "config.json").read_text()))))
    return target


def sharded(source, target):
    """Trunk in two shards, the head in a third, and a vision tower in a fourth."""
    rewritten(source, target)
    (target / "model.safetensors").unlink()
    trunk = list(without_head(tensors_of(source)).items())
    shards = [dict(trunk[::2]), dict(trunk[1::2]), head_of(source), {"model.visual.pos_embed.weight": torch.ones(4, 4)}]
    places = {}
    for number, shard in enumerate(shards, 1):
        places |= dict.fromkeys(shard, save(target / f"model.safetensors-{number:05}-of-00004.safetensors", shard).name)
    (target / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return target


def published(source, target):
    """A copy with tensors as their makers stored them, and the config's keys as those were before transformers 5."""
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(source))
    model.load_state_dict(oracle(source).state_dict())  # one that was loaded would be saved as it was found
    model.bfloat16().save_pretrained(rewritten(source, target))
    content = json.loads((target / "config.json").read_text())
    flat = {key: value for key, value in content["rope_parameters"].items() if key != "rope_type"}
    flat |= {"num_experts": content.get("num_experts") or content["num_local_experts"]}
    (target / "config.json").write_text(json.dumps(content | flat))
    return target


def oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def oracle_routing(folder, ids):
    """The logits, and then [tokens, layers, k] experts and weights, as its experts' modules are given them."""
    seen, model = [], oracle(folder)
    modules = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [module.register_forward_pre_hook(lambda _, given: seen.append(given[1:])) for module in modules]
    logits = model(torch.tensor([ids])).logits[0].numpy()
    for hook in hooks:
        hook.remove()
    return logits, *(torch.stack([each[at] for each in seen], 1).numpy() for at in (0, 1))


def oracle_logits(folder, ids):
    return oracle(folder)(torch.tensor([ids])).logits[0].numpy()
