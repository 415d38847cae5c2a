# yaml-language-server: $schema=sweep.schema.json
# Every drafter on the demo, as a chain and as a tree. The demo's text is stereotyped, and so easy to draft.
format_version: 1

arms:
  - {name: MTP}
  - {name: MTP and lookup, drafter: head+lookup}
  - {name: EAGLE-3, head: demo-eagle3}
  - {name: DFlash, head: demo-dflash}
  - {name: lookup, drafter: lookup}
  - {name: suffix, drafter: suffix}
  - {name: itself in 4 bits, draft_model: demo, draft_bits: 4}

dtype: bfloat16
block_size: 6
tree_nodes: [null, 10]
sample: 8
max_tokens: 64
