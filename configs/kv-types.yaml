# yaml-language-server: $schema=sweep.schema.json
# What each KV type costs in quality and acceptance, on a pretrained model (a 270 MB download).
format_version: 1

model: HuggingFaceTB/SmolLM2-135M-Instruct
head: smollm2-135m
kv_type: [auto, q8_0, q4_0, q4_0r, turbo4, turbo3, q8_0/turbo4, q8_0/turbo3]
quality: true  # against the first: the model's own BF16
block_size: 2
prompts: prompts/technical.jsonl
sample: 7
max_tokens: 128
