# yaml-language-server: $schema=sweep.schema.json
# A real mixture of experts (a 2.7 GB download) with the shipped head: acceptance, routing, costs, BF16 against FP16.
# Afterwards, run `mtp-bench routing RUN` or `mtp-bench report RUN`.
format_version: 1

model: ibm-granite/granite-3.1-1b-a400m-instruct
head: granite-1b-a400m
derive_sibling: true  # casts the FP16 one under `out` for this run
block_size: [2, 3, auto]
record_routing: true

prompts: prompts/technical.jsonl
sample: 12
max_tokens: 64
