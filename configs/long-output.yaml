# yaml-language-server: $schema=sweep.schema.json
# Does the speed-up last as the KV cache grows? The table gives tok/s over each 1,000 tokens.
# Try it on any model with --model. It has not been run on this one: the project has no real weights.
format_version: 1

model: Qwen/Qwen3.6-35B-A3B
block_size: [3, auto]
prompts: prompts/long-output.txt
max_tokens: 8000
ignore_eos: true

# Greedy text this long tends to loop, which inflates acceptance. Every arm samples with the same seed.
temperature: 1.0
top_k: 20
top_p: 0.95
