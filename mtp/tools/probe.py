"""Scores a head's drafts under each wiring, on one stretch of the target's own output."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Ids
from mtp_kernels.weights import Floats
from mtp_runtime.checkpoint import HeadWeights, Wiring
from mtp_runtime.head_kinds.assistant import POSITIONS
from mtp_runtime.layers import Hidden
from mtp_runtime.read.head_fit import NORMS, norms_text, rewired, with_raw_norms

from ..engine.generation import Generation
from ..head import make_head
from ..model import Model
from ..predictors import predictor_of
from ..speculation.sampling import softmax_weights

_PROMPTS = ("Explain: how a hash table finds a key", "Write a Python function that merges two sorted lists.")
_TOKENS = 48  # from each prompt
_STRICT = 2.6  # standard errors, which is enough for the best of many
_DEPTH = 3  # drafts that are scored from each position, for a head that is not MTP's


class _Trace(NamedTuple):
    ids: list[int]  # a prompt and its answer
    start: int  # of the answer
    hidden: Hidden
    wanted: Floats  # the target's distribution after each token of the answer


class _Score(NamedTuple):
    hits: list[bool]  # for each position, whether the first draft was the target's token
    overlaps: list[float]  # and how much of the target's distributions its drafts had


def _trace(model: Model, text: str, layers: Iterable[int]) -> _Trace:
    tokenizer, target = model.checkpoint.tokenizer, model.target
    prompt = text if tokenizer else [byte % target.config.vocabulary for byte in text.encode()]
    raw = not (tokenizer and tokenizer.template)
    result = Generation(model, prompt, block_size=1, max_tokens=_TOKENS + 1, raw=raw, ignore_eos=True).run()
    ids = result.prompt_ids + result.token_ids
    state = target.new_state()
    hidden = target.forward(target.ops.tokens(ids[:-1]), state, tapped=set(layers))._replace(state=state)
    start = len(result.prompt_ids)
    weights = np.stack([softmax_weights(row) for row in target.logits(hidden.rows(slice(start, None)))])
    return _Trace(ids, start, hidden, weights / weights.sum(1, keepdims=True))


def _overlap(target: Floats, tokens: Ids | None, logits: Floats) -> float:
    """The probability that two distributions have in common, which is the chance that a sampled draft is accepted."""
    if not np.isfinite(logits).all():
        return 0.0
    ours = softmax_weights(logits)
    return float(np.minimum(target if tokens is None else target[tokens], ours / ours.sum()).sum())


def _score(model: Model, weights: HeadWeights, traces: list[_Trace]) -> _Score:
    head, score = make_head(model.target, weights), _Score([], [])
    depth = min(_DEPTH, weights.design.trained_drafts or _DEPTH) if weights.design else 1
    for ids, start, hidden, wanted in traces:
        predictor = predictor_of(head)
        for end in range(start, len(ids) - 1):
            predictor.read(ids[: end + 1], [hidden.rows(slice(predictor.length, end))])
            targets = wanted[end - start :][:depth]
            drafts = [predictor.predict(ids[end + 1 : end + 1 + ahead]).logits() for ahead in range(len(targets))]
            tokens, logits = drafts[0]
            best = logits.argmax() if tokens is None else tokens[logits.argmax()]
            score.hits.append(bool(best == ids[end + 1] and np.isfinite(logits).all()))
            overlaps = [_overlap(target, *draft) for target, draft in zip(targets, drafts, strict=True)]
            score.overlaps.append(sum(overlaps) / len(overlaps))
    return score


def _mtp_variants(loaded: HeadWeights, model: Model) -> list[HeadWeights]:
    norms = dict.fromkeys((loaded.raw_norms, frozenset[str](), frozenset(NORMS), loaded.raw_norms ^ {"norm"}))
    wirings = dict.fromkeys((loaded.wiring, *itertools.starmap(Wiring, itertools.product((False, True), repeat=2))))
    config = model.checkpoint.config
    return [rewired(with_raw_norms(loaded, raw), wiring, config) for raw, wiring in itertools.product(norms, wirings)]


def _tap_variants(loaded: HeadWeights, model: Model) -> list[HeadWeights]:
    """The taps as they are, all moved by one, as another layout's numbering would, and each moved alone."""
    taps, config = np.array(loaded.wiring.taps), model.checkpoint.config
    moves = [0, *(step * which for which in (1, *np.eye(len(taps), dtype=int)) for step in (-1, 1))]
    moved = dict.fromkeys(tuple((taps + move).tolist()) for move in moves)
    possible = (each for each in moved if min(each) >= 0 and max(each) < len(config.recurrent))
    return [rewired(loaded, Wiring(taps=each), config) for each in possible]


def _position_variants(loaded: HeadWeights, model: Model) -> list[HeadWeights]:
    positions = dict.fromkeys((loaded.wiring.position, *POSITIONS))
    return [rewired(loaded, Wiring(position=each), model.checkpoint.config) for each in positions]


def _accepts_more(best: _Score, loaded: _Score) -> bool:
    """A sign test over the positions where the two differ."""
    disagreements = sum(a != b for a, b in zip(best.hits, loaded.hits, strict=True))
    return sum(best.hits) - sum(loaded.hits) > _STRICT * math.sqrt(disagreements)


def _predicts_better(best: _Score, loaded: _Score) -> bool:
    """A paired test of the overlaps. Neighbouring layers are too alike for a count of hits to tell them apart."""
    gains = np.subtract(best.overlaps, loaded.overlaps)
    return bool(gains.mean() > _STRICT * gains.std(ddof=1) / math.sqrt(len(gains)))


def _verdict(best: dict[str, Any], loaded: dict[str, Any], is_clear: bool, has_taps: bool) -> str:
    flags = f"--head-norms {best['head_norms']} " * (not has_taps) + f"--head-wiring {best['head_wiring']}"
    its, ours = (f"{r['acceptance']:.0%}" + f", overlap {r['overlap']:.2f}" * has_taps for r in (best, loaded))
    does = "predicts" if has_taps else "accepts"
    if is_clear:
        return f"another wiring {does} best ({its} against {ours}); use {flags}"
    if best["acceptance"] < 0.2:
        return f"no wiring accepts more than {best['acceptance']:.0%}; the head is probably damaged or another model's"
    if best is not loaded:
        return f"keep the loaded wiring ({ours}); {flags} {does} best ({its}), within noise"
    return f"the loaded wiring {does} best ({ours})"


def probe(model: Model) -> dict[str, Any]:
    loaded = model.checkpoint.head
    if loaded is None:
        raise MtpError(f"{model.checkpoint.path} has no MTP head to probe; give one with --head")
    has_taps = loaded.design is not None
    vary = _position_variants if loaded.wiring.position else _tap_variants if has_taps else _mtp_variants
    variants = vary(loaded, model)
    with model.ops.running():
        traces = [_trace(model, text, (tap for each in variants for tap in each.wiring.taps)) for text in _PROMPTS]
        scores = [_score(model, each, traces) for each in variants]
    rows: list[dict[str, Any]] = [
        {
            "head_norms": norms_text(each.raw_norms),
            "head_wiring": str(each.wiring),
            "acceptance": float(np.mean(score.hits)),
            "overlap": float(np.mean(score.overlaps)),
            "loaded": each is variants[0],
        }
        for each, score in zip(variants, scores, strict=True)
    ]
    # The sort is stable, so a tie goes to the loaded wiring.
    ranked = sorted(rows, key=lambda row: -row["overlap" if has_taps else "acceptance"])
    is_clear = (_predicts_better if has_taps else _accepts_more)(scores[rows.index(ranked[0])], scores[0])
    verdict = _verdict(ranked[0], rows[0], is_clear, has_taps)
    return {"positions": len(scores[0].hits), "wirings": ranked, "verdict": verdict}
