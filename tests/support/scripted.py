"""A checkpoint whose weights recite a script, since no small model makes real tool calls."""

import itertools

import tokenizers
import torch

import tiny
from environment import SHARED

# Each piece is one token, and they cut through the tags.
CALLING = [
    *("I need the", " weather.\n</th", "ink>\n\n<tool_", "call>\n<function=wea", "ther>\n<parameter=city>\nOs"),
    *("lo\n</para", "meter>\n<parameter=days>\n2\n</parameter>\n</func", "tion>\n</tool_c", "all>"),
]
ANSWERING = ["It will ra", "in in Oslo."]
_QWEN = SHARED / "checkpoints/Qwen3.6.chat_template.jinja"
SHORT_TEMPLATE = """{# Calls are in the XML form: <function=NAME> <parameter=KEY> #}\
{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
<think>{{ '\\n\\n</think>\\n\\n' if enable_thinking is false else '\\n' }}"""


def build(source, target):
    """The layers add nothing, so each token follows from the last. It calls if it may think, and answers if not."""
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken("</think>\n\n", normalized=False)])
    starts = [tokenizer.encode(text).ids[-1] for text in ("<think>\n", "</think>\n\n")]
    tokenizer.add_tokens(CALLING + ANSWERING)
    size = tiny.VOCABULARY + 32

    def weights(tensors):
        embedding, lm_head = torch.randn(size, 64, generator=torch.manual_seed(0)), torch.zeros(size, 64)
        for start, script in zip(starts, (CALLING, ANSWERING), strict=True):
            for token, following in itertools.pairwise([start, *map(tokenizer.token_to_id, [*script, "<|im_end|>"])]):
                lm_head[following] += embedding[token]
        tensors |= {name: 0 * w for name, w in tensors.items() if any(p in name for p in ("out_p", "o_p", "down_p"))}
        tensors |= {"model.language_model.embed_tokens.weight": embedding, "lm_head.weight": lm_head}
        return {name: w.bfloat16() for name, w in (tensors | {"mtp.fc.weight": torch.eye(64, 128)}).items()}

    changes = {"vocab_size": size, "max_position_embeddings": 4096}
    tiny.rewritten(source, target, weights, lambda config: config | {"text_config": config["text_config"] | changes})
    tokenizer.save(str(target / "tokenizer.json"))
    (target / "chat_template.jinja").write_text(_QWEN.read_text() if _QWEN.exists() else SHORT_TEMPLATE)
    return target
