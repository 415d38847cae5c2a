# yaml-language-server: $schema=sweep.schema.json
# Real text and real acceptance: a pretrained model (a 270 MB download) with the shipped head.
format_version: 1

model: HuggingFaceTB/SmolLM2-135M-Instruct
head: smollm2-135m
drafter: [head, lookup, head+lookup]
block_size: [2, auto]
prompts: prompts/technical.jsonl
max_tokens: 128

# derive_sibling: true  # FP16 as well
