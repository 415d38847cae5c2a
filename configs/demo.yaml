# mtp-bench configs/demo.yaml
# Flags override these settings, and paths are relative to this file. docs/sweeps.md lists every key.
format_version: 1

model: demo  # or a folder, a GGUF file, or a Hugging Face id (ID or ID@REVISION)

# To compare a published pair, name it instead of `model`. The sweep checks that one is the other's cast.
# siblings:
#   bfloat16: OWNER/MODEL@REVISION
#   float16: OWNER/MODEL-FP16@REVISION

block_size: [2, 3, 4]  # drafts + 1; plain decoding (1) always runs, as the baseline
max_tokens: 96
repeats: 1

# prompts: my-prompts.jsonl  # JSON Lines, CSV, or a prompt a line; the default is the bundled set
# out: ../results/my-run
