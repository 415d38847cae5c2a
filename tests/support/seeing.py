"""A tiny seeded Qwen3.5 with a vision tower, seeded pictures, and transformers' view of both."""

import base64
import functools
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

import tiny

START, PAD, END = 2040, 2041, 2042
MARKS = {"<|vision_start|>": START, "<|image_pad|>": PAD, "<|vision_end|>": END}
TOWER = {
    "model_type": "qwen3_5",
    "depth": 2,
    "hidden_size": 144,  # so that heads have the real 72 values
    "num_heads": 2,
    "intermediate_size": 100,
    "out_hidden_size": 64,
    "num_position_embeddings": 25,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "deepstack_visual_indexes": [],
}
PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": 4 * 1024, "longest_edge": 40 * 1024},
    "image_mean": [0.5, 0.4, 0.6],
    "image_std": [0.5, 0.3, 0.4],
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
}
CONTENT = (
    "{%- macro said(content) %}{%- if content is string %}{{ content }}{%- else %}{%- for part in content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{%- endfor %}{%- endif %}{%- endmacro %}\n"
)


def _tower_noise(name, shape):
    if len(shape) == 1:
        return 0.3 * torch.randn(shape) + ("norm" in name and name.endswith("weight"))
    gain = 0.3 if "merger.linear_fc2" in name else 4 if "pos_embed" in name else 1
    return gain * torch.randn(shape) * shape[1:].numel() ** -0.5


def build(source, target):
    """A copy of one of `tiny`'s Qwen3.5 folders that takes images. Its last three words become their marks."""
    tower = transformers.Qwen3_5VisionModel(transformers.Qwen3_5VisionConfig(**TOWER))
    torch.manual_seed(1)
    weights = {f"model.visual.{n}": _tower_noise(n, w.shape).bfloat16() for n, w in tower.named_parameters()}
    # Louder mixers, so that its text depends on what it has seen.
    weights |= {
        n: 8 * w for n, w in tiny.tensors_of(source).items() if n.endswith(("o_proj.weight", "out_proj.weight"))
    }
    ids = {"vision_start_token_id": START, "image_token_id": PAD, "vision_end_token_id": END}

    def settings(config):
        return config | ids | {"vision_config": TOWER | {"model_type": config["model_type"]}}

    tiny.rewritten(source, target, lambda tensors: tensors | weights, settings)
    tokenizer = json.loads((target / "tokenizer.json").read_text())
    model, added = tokenizer["model"], tokenizer["added_tokens"]
    model["vocab"] = {text: id for text, id in model["vocab"].items() if id not in MARKS.values()} | MARKS
    model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= model["vocab"].keys()]
    added[:0] = [added[0] | {"id": id, "content": text} for text, id in MARKS.items()]
    (target / "tokenizer.json").write_text(json.dumps(tokenizer))
    template = (target / "chat_template.jinja").read_text().replace("message.content", "said(message.content)")
    (target / "chat_template.jinja").write_text(CONTENT + template)
    (target / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return target


def picture(width, height, seed=0, bands=3):
    """Smooth patches of colour with some grain."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 216, (4, 5, bands), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(coarse) + rng.integers(0, 24, (height, width, bands), np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def url_part(content):
    content = content if isinstance(content, bytes) else encoded(content)
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(content).decode()}}


def asking(*parts):
    """A user's message of those texts, pictures and parts."""

    def as_part(part):
        return (
            part
            if isinstance(part, dict)
            else {"type": "text", "text": part}
            if isinstance(part, str)
            else url_part(part)
        )

    return [{"role": "user", "content": list(map(as_part, parts))}]


@functools.cache
def oracle(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def oracle_inputs(folder, ids, pictures):
    inputs = {"input_ids": torch.tensor([ids])}
    if pictures:
        inputs |= Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt")
    return inputs | {"mm_token_type_ids": (inputs["input_ids"] == PAD).int()}


def oracle_logits(folder, ids, pictures):
    oracle(folder).model.rope_deltas = None  # it keeps the last prompt's
    return oracle(folder)(**oracle_inputs(folder, ids, pictures)).logits[0].numpy()
