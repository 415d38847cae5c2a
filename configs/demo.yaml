# yaml-language-server: $schema=sweep.schema.json
# mtp-bench configs/demo.yaml
# Flags override these settings, and paths are relative to this file. docs/sweeps.md lists every key.
format_version: 1

model: demo  # or a folder, a GGUF file, or a Hugging Face id (ID or ID@REVISION)
block_size: [2, 3, 4, 6]  # drafts + 1; plain decoding (1) always runs, as the baseline
max_tokens: 96
record: 7  # lets `mtp-bench replay` score blocks up to 8, and any confidence cut-off

# Any setting that changes a result takes a list, and the sweep runs every combination. `--dry-run` lists them.
# temperature: [0, 0.8]
# drafter: [head, lookup]
# threads: [1, 2]

# prompts: my-prompts.jsonl  # JSON Lines, CSV, or a prompt a line; the default is the bundled set
# out: ../results/my-run
