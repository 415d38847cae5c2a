"""Takes one measurement of a Python engine: a request on standard input, and JSON on standard output."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import version
from typing import Any

from .engines import OURS, Measurement, Task
from .processes import memory_of

_PATIENCE_S = 20  # a peer that is still decoding after this is timed on the tokens that it has


def _prefill_ids(task: Task) -> list[int]:
    """A prompt that is varied, as llama-bench's are, so that routing is too."""
    return [position * 7919 % 509 for position in range(task.prefill_tokens)]


def _ours(task: Task, started: float) -> Measurement:
    from mtp import load
    from mtp.engine.generation import Generation
    from mtp_kernels.backends import BACKENDS

    model = load(task.model, head=task.head, backend=task.backend, threads=task.threads, device=task.device)
    generation: Callable[..., Generation] = partial(Generation, model, ignore_eos=True, seed=0, **task.sampling)
    generation(task.prompt_ids[-1:], max_tokens=1).run()
    result: Measurement = {"first_token_s": time.time() - started, "decode": {}, "simd": model.simd}
    if BACKENDS[model.backend].maps_weights:
        model.checkpoint.touch_pages()
    for drafts in task.drafts:
        generation(task.prompt_ids[-2:], block_size=drafts + 1, max_tokens=2 * drafts + 2).run()
        timed = generation(task.prompt_ids, block_size=drafts + 1, max_tokens=task.max_tokens + 1)
        done, experts = timed.run(), sum(finished.distinct_experts or 0 for finished in timed.rounds)
        result["decode"][drafts] = {
            "tok_s": done.decode_tok_s,
            "drafted": done.drafted,
            "accepted": done.accepted,
            "bytes_s": sum(cost.bytes for cost in timed.costs.values()) / done.decode_s or None,
            "distinct_experts": experts / done.rounds / (model.checkpoint.config.expert_layers or 1) or None,
        }
    if task.prefill_tokens:
        done = generation(_prefill_ids(task), block_size=1, max_tokens=1).run()
        result["prefill_tok_s"] = task.prefill_tokens / done.prefill_s
    return result | {"peak_rss_mb": done.peak_rss_mb, "huge_page_share": memory_of(os.getpid()).huge_share}


def _speed(tokens: Iterable[Any]) -> float:
    times = []
    for _ in tokens:
        times.append(time.perf_counter())
        if len(times) > 4 and times[-1] - times[0] > _PATIENCE_S:
            break
    return (len(times) - 1) / (times[-1] - times[0])


def _mlx_peer(task: Task, name: str) -> Measurement:
    import mlx.core as mx

    if task.device:  # before a peer is imported, which makes its stream
        mx.set_default_device(getattr(mx, task.device))
    from mlx_lm.generate import wired_limit

    from ..mlx_engines import MlxLm, MlxVlm

    peer = MlxLm(task.model) if name == "mlx-lm" else MlxVlm(task.model, task.head, any(task.drafts))
    result: Measurement = {"decode": {}}
    with wired_limit(peer.model):
        for drafts in task.drafts:
            list(peer.tokens(task.prompt_ids[-2:], drafts + 2, drafts, task.sampling))
            speed = _speed(peer.tokens(task.prompt_ids, task.max_tokens + 1, drafts, task.sampling))
            mx.synchronize()
            result["decode"][drafts] = {"tok_s": speed}
            if drafts:
                drafted, accepted = zip(*peer.rounds(), strict=True)
                result["decode"][drafts] |= {"drafted": sum(drafted), "accepted": sum(accepted)}
        if task.prefill_tokens and mx.default_device() == mx.gpu:  # on MLX's CPU device it can take hours
            began = time.perf_counter()
            next(peer.tokens(_prefill_ids(task), 1, 0, {}))
            result["prefill_tok_s"] = task.prefill_tokens / (time.perf_counter() - began)
    return result | {"huge_page_share": memory_of(os.getpid()).huge_share}


def main() -> None:
    request = json.load(sys.stdin)
    engine, started, task = request.pop("engine"), request.pop("started"), Task(**request)
    result = _ours(task, started) if engine == OURS else _mlx_peer(task, engine)
    print("\n" + json.dumps(result | {"version": version(engine)}))


if __name__ == "__main__":
    main()
