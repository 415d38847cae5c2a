# yaml-language-server: $schema=sweep.schema.json
# llama.cpp beside `mtp serve`, on one GGUF file: plain and with MTP, at two KV types. Start the servers first:
#   mtp serve --model M.gguf --kv-type f16 --port 8001       # and q8_0 on 8002
#   llama-server -m M.gguf --metrics -fa on -ctk f16 -ctv f16 --port 8011       # and q8_0 on 8021
#   the same with --spec-type draft-mtp --spec-draft-n-max 2, on 8013 and 8023
format_version: 1

servers:
  - {name: ours-f16, url: "http://127.0.0.1:8001"}
  - {name: ours-q8_0, url: "http://127.0.0.1:8002"}
  - name: llama-f16
    urls: {1: "http://127.0.0.1:8011", 3: "http://127.0.0.1:8013"}  # by block size, which it takes at its start
    against: ours-f16
  - name: llama-q8_0
    urls: {1: "http://127.0.0.1:8021", 3: "http://127.0.0.1:8023"}
    against: ours-q8_0

block_size: 3
sample: 6
max_tokens: 1200
ignore_eos: true

# concurrency: [1, 4, 8]  # latency and throughput under load
