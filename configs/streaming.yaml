# yaml-language-server: $schema=sweep.schema.json
# Speed and hit rate by slots and block size, with every miss read from the disk.
# Try it on any MoE model with --model. It has not been run on this one: the project has no real weights.
format_version: 1

model: Qwen/Qwen3.6-35B-A3B
expert_cache: [8, 16, 64]
expert_lookahead: [true, false]
file_cache: false
block_size: [2, 3]
sample: 3
max_tokens: 48
