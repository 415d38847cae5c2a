# yaml-language-server: $schema=sweep.schema.json
# Is FP16 faster than BF16 on this machine, and does it accept as many drafts?
# Each sibling takes about 70 GB. If both do not fit in memory, they run one after the other.
# This config has been validated, but not run: the project has no real weights.
format_version: 1

model: Qwen/Qwen3.6-35B-A3B
derive_sibling: true  # casts the FP16 one under `out` for this run

# A smaller pair: name both instead of the two lines above. The sweep checks that one is the other's cast.
#   mtp convert Qwen/Qwen3.6-35B-A3B 35b-4bit --bits 4 && mtp convert 35b-4bit 35b-4bit-fp16 --dtype float16
# siblings: {bfloat16: ../35b-4bit, float16: ../35b-4bit-fp16}

block_size: [1, 2, 3, 4]
prompts: prompts/design-review.jsonl  # one prompt of about 1,000 tokens, so the intervals are over repeats
thinking: false
max_tokens: 256
ignore_eos: true  # every trial decodes as many tokens
repeats: 5
