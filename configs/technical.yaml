# yaml-language-server: $schema=sweep.schema.json
# Acceptance by kind of work: 21 prompts in 7 technical categories, 10 times each.
# Try it on any model with --model. It has not been run on this one: the project has no real weights.
format_version: 1

model: Qwen/Qwen3.6-35B-A3B
block_size: [2, 3, 4]
prompts: prompts/technical.jsonl
thinking: false
max_tokens: 256
repeats: 10  # greedy repeats have the same text, so they only steady the timing; intervals are over the prompts
record: 7
