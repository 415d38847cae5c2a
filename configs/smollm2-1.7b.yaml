# yaml-language-server: $schema=sweep.schema.json
# A real model (a 3.4 GB download) with its small sibling as the draft model, helped by lookup, in a tree.
format_version: 1

model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft_model: HuggingFaceTB/SmolLM2-135M-Instruct
draft_bits: 8
draft_drafter: lookup
tree_nodes: 17
block_size: 16
policy: auto

prompts: prompts/technical.jsonl
max_tokens: 96
