# yaml-language-server: $schema=sweep.schema.json
# What relaxed acceptance gains in speed, and loses in KL and on tasks. The prompts are model-written.
# Try it on any model with --model. It has not been run on this one: the project has no real weights.
format_version: 1

model: Qwen/Qwen3.6-35B-A3B
block_size: 4
verifier:
  - coupled
  - {name: top_k, k: [2, 4]}
  - {name: ratio, threshold: [0.1, 0.5]}
  - typical

prompts: [prompts/edits.jsonl, prompts/tool-calls.jsonl]
thinking: false
max_tokens: 256
score: auto
quality: true
