"""Resident memory along a long prefill and the decoding after it, beside the KV cache's size. It needs Linux.

python scripts/prefill_memory.py MODEL TOKENS [KV_TYPE] [EXPERT_CACHE]
"""

import re
import sys
from pathlib import Path

import numpy as np

import mtp
from mtp.engine.generation import Generation
from mtp_runtime.footprint import state_bytes


def resident(name: str) -> float:
    return int(re.findall(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def main(name: str, tokens: str, kv_type: str = "auto", expert_cache: str | None = None) -> None:
    model = mtp.load(name, backend="cpu", kv_type=kv_type, expert_cache=expert_cache)
    prompt = np.random.default_rng(0).integers(model.checkpoint.config.vocabulary, size=int(tokens))
    generation, most = Generation(model, prompt.tolist(), max_tokens=24, ignore_eos=True), 0.0

    def report(label: str, length: int) -> None:
        state = state_bytes(model.checkpoint, model.dtype, length, model.target.savings.kv_types) / 1e6
        figures = f"peak {resident('VmHWM'):.0f} MB, most unmapped {most:.0f} MB, state {state:.0f} MB"
        print(f"{label}: {figures}", flush=True)

    for done in generation.prefill():
        most = max(most, resident("RssAnon"))
        if done.bit_count() == 1 or done == len(prompt):
            report(f"{done} tokens", done)
    for _ in generation.tokens():
        most = max(most, resident("RssAnon"))
    report("decoded", len(prompt) + len(generation.token_ids))


if __name__ == "__main__":
    main(*sys.argv[1:])
