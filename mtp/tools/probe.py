"""Scores a head's first draft under each wiring, on one stretch of the target's own output."""

import itertools
import math
from dataclasses import replace
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_runtime.checkpoint import HeadWeights, Wiring
from mtp_runtime.layers import Hidden
from mtp_runtime.read.head_fit import NORMS, norms_text, with_raw_norms

from ..engine.generation import Generation
from ..head import Head
from ..model import Model

_PROMPTS = ("Explain: how a hash table finds a key", "Write a Python function that merges two sorted lists.")
_TOKENS = 48  # from each prompt


def _trace(model: Model, text: str) -> tuple[list[int], int, Hidden]:
    """A prompt and its answer, the prompt's length, and the hidden states."""
    tokenizer, target = model.checkpoint.tokenizer, model.target
    prompt = text if tokenizer else [byte % target.config.vocabulary for byte in text.encode()]
    raw = not (tokenizer and tokenizer.template)
    result = Generation(model, prompt, block_size=1, max_tokens=_TOKENS + 1, raw=raw, ignore_eos=True).run()
    ids = result.prompt_ids + result.token_ids
    return ids, len(result.prompt_ids), target.forward(target.ops.tokens(ids[:-1]), target.new_state())


def _hits(model: Model, weights: HeadWeights, traces: list[tuple[list[int], int, Hidden]]) -> list[bool]:
    head, hits = Head(model.target, weights), []
    for ids, start, hidden in traces:
        state = head.new_state()
        for end in range(start, len(ids) - 1):
            rows = slice(state.length, end)
            last = head.forward(hidden.rows(rows), head.ops.tokens(ids[1:][rows]), state)
            hits.append(head.ops.read_tokens(head.greedy(last)) == [ids[end + 1]])
    return hits


def probe(model: Model) -> dict[str, Any]:
    loaded = model.checkpoint.head
    if loaded is None:
        raise MtpError(f"{model.checkpoint.path} has no MTP head to probe; give one with --head")
    norms = dict.fromkeys((loaded.raw_norms, frozenset[str](), frozenset(NORMS), loaded.raw_norms ^ {"norm"}))
    wirings = dict.fromkeys((loaded.wiring, *itertools.starmap(Wiring, itertools.product((False, True), repeat=2))))
    with model.ops.running():
        traces = [_trace(model, text) for text in _PROMPTS]
        hits = {
            (norms_text(raw), str(wiring)): _hits(model, replace(with_raw_norms(loaded, raw), wiring=wiring), traces)
            for raw, wiring in itertools.product(norms, wirings)
        }
    current = next(iter(hits))
    ranked = sorted(hits, key=lambda key: -sum(hits[key]))  # stable, so a tie goes to the loaded wiring
    rows = [
        {"head_norms": k[0], "head_wiring": k[1], "acceptance": sum(hits[k]) / len(hits[k]), "loaded": k == current}
        for k in ranked
    ]
    best, as_loaded = rows[0], rows[ranked.index(current)]["acceptance"]

    # A sign test over the positions where the two differ, strict enough for the best of many.
    gain = sum(hits[ranked[0]]) - sum(hits[current])
    disagreements = sum(a != b for a, b in zip(hits[ranked[0]], hits[current], strict=True))
    flags = f"--head-norms {best['head_norms']} --head-wiring {best['head_wiring']}"
    if gain > 2.6 * math.sqrt(disagreements):
        verdict = f"another wiring accepts best ({best['acceptance']:.0%} against {as_loaded:.0%}); use {flags}"
    elif sum(hits[ranked[0]]) < 0.2 * len(hits[current]):
        verdict = (
            f"no wiring accepts more than {best['acceptance']:.0%}; the head is probably damaged or another model's"
        )
    elif gain:
        verdict = (
            f"keep the loaded wiring ({as_loaded:.0%}); {flags} accepts best ({best['acceptance']:.0%}), within noise"
        )
    else:
        verdict = f"the loaded wiring accepts best ({as_loaded:.0%})"
    return {"positions": len(hits[current]), "wirings": rows, "verdict": verdict}
