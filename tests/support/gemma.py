"""Seeded tiny Gemma 4 models and assistants, written by transformers, with a tokenizer of Gemma's kind."""

import functools
import json

import tokenizers
import torch
import transformers

import tiny

WINDOW, VOCABULARY, WIDTH = 8, 512, 64
SLIDING, GLOBAL = "sliding_attention", "full_attention"
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, GLOBAL] * 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "max_position_embeddings": 2048,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
KEYS_ARE_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 12, "top_k_experts": 3, "moe_intermediate_size": 32}
LAYER_INPUTS = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
# Each has the parts of the model that it is named for.
KINDS = {
    "26b": ("gemma4_text", COMMON | KEYS_ARE_VALUES | EXPERTS),
    "e2b": ("gemma4_text", COMMON | LAYER_INPUTS | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "e4b": ("gemma4_text", COMMON | LAYER_INPUTS | {"num_kv_shared_layers": 2}),
    "31b": ("gemma4_text", COMMON | KEYS_ARE_VALUES),
    "12b": ("gemma4_unified_text", {k: v for k, v in COMMON.items() if "per_layer" not in k} | KEYS_ARE_VALUES),
}
SPECIAL = [
    "<pad>",
    "<eos>",
    "<bos>",
    "<unk>",
    "<mask>",
    "<|turn>",
    "<turn|>",
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
]
SPECIAL += ["<|tool_response>", '<|"|>']
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n{% endfor %}<|turn>model\n"
    "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}"
)


@functools.cache
def tokenizer():
    """transformers' own class, over a vocabulary of letters, bytes and the pairs of some letters."""
    letters = "▁etaoinshrdlu"
    merges = [(first, second) for first in letters for second in letters[1:]]
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *"\nIbcfgmpvwy{}[]:,.0123456789"]
    tokens += ["".join(pair) for pair in merges]
    tokens += [f"<unused{number}>" for number in range(VOCABULARY - len(tokens))]
    made = transformers.GemmaTokenizer(
        {token: number for number, token in enumerate(tokens)}, merges, add_bos_token=True
    )
    made.add_tokens([tokenizers.AddedToken(token, special=True, normalized=False) for token in SPECIAL], True)
    made.chat_template = TEMPLATE
    return made


def _noise(name, shape):
    if name.endswith("token_ordering"):
        return torch.randperm(shape[0])
    if len(shape) > 1:
        return torch.randn(shape) * shape[-1] ** -0.5
    # Scores have no scale of their own, and branches that swamped the embedding would make the model chaotic.
    size = 0.5 if name.endswith(("q_norm.weight", "k_norm.weight")) or ".post_" in name else 1
    return (1 + 0.2 * torch.randn(shape)) * (8 if name.endswith("router.scale") else size)


def _seeded(model):
    torch.manual_seed(0)
    shapes = {name: weight.shape for name, weight in model.state_dict().items() if name != "lm_head.weight"}
    tensors = {name: _noise(name, shape) for name, shape in shapes.items()}
    if "model.norm.weight" in tensors:  # or a tied model would only repeat its input
        tensors["model.norm.weight"] *= torch.randn(shapes["model.norm.weight"]).sign()
    return {name: weight.bfloat16() if weight.is_floating_point() else weight for name, weight in tensors.items()}


def _written(folder, content, tensors):
    tiny.save(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(content))
    tokenizer().save_pretrained(folder)
    return folder


def build(folder, kind):
    """The text model alone, as transformers saves it today."""
    model_type, settings = KINDS[kind]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    return _written(folder, config.to_dict(), _seeded(transformers.AutoModelForCausalLM.from_config(config)))


def published(source, target, kind):
    """A copy in the releases' form: nested, with older keys, other towers, and keys that shared layers never use."""
    model_type, settings = KINDS[kind]
    saved = json.loads((source / "config.json").read_text())
    text = {key: value for key, value in saved.items() if key != "per_layer_config"} | settings
    tensors = {name.replace("model.", "model.language_model.", 1): w for name, w in tiny.tensors_of(source).items()}
    for name, weight in list(tensors.items()):
        if ".1.self_attn.k_" in name or ".1.self_attn.v_" in name:
            tensors.setdefault(name.replace(".1.", ".3."), weight)
    towers = ("vision_tower.std_bias", "audio_tower.output_proj.bias", "embed_vision.embedding_projection.weight")
    tensors |= {f"model.{name}": torch.ones(4) for name in towers}
    content = {"model_type": model_type.removesuffix("_text"), "text_config": text, "vocab_size": VOCABULARY}
    return _written(target, content, tensors)


def build_assistant(folder, kind):
    """That model's assistant. It has fewer query heads, and the small models' has clusters."""
    own = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "final_logit_softcapping": None}
    own |= {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, GLOBAL]}
    shared = {key: value for key, value in KINDS[kind][1].items() if key in KEYS_ARE_VALUES}
    config = transformers.Gemma4AssistantConfig(
        text_config=json.loads(json.dumps({"model_type": "gemma4_text"} | COMMON | shared | own)),
        backbone_hidden_size=WIDTH,
        use_ordered_embeddings=kind.startswith("e"),
        num_centroids=32,
        centroid_intermediate_top_k=4,
    )
    return _written(folder, config.to_dict(), _seeded(transformers.Gemma4AssistantForCausalLM(config)))


def oracle_drafts(trunk, assistant, ids, count, lag=1):
    """The logits of each draft after those tokens, from transformers. Its trunk keeps no cache."""
    inner = trunk.model(torch.tensor([ids[:-1]]), use_cache=False, return_shared_kv_states=True)
    seen = {SLIDING: -WINDOW, GLOBAL: 0}
    caches = {kind: tuple(x[:, :, first:] for x in inner.shared_kv_states[kind]) for kind, first in seen.items()}
    hidden, token, logits = inner.last_hidden_state[:, -1:], ids[-1], []
    for _ in range(count):
        both = torch.cat([trunk.model.embed_tokens(torch.tensor([[token]])), hidden], -1)
        made = assistant(inputs_embeds=both, position_ids=torch.tensor([[len(ids) - 1 - lag]]), shared_kv_states=caches)
        hidden, token = made.last_hidden_state, int(made.logits.argmax())
        logits.append(made.logits[0, 0].numpy())
    return logits
