"""Takes one measurement of a Python engine: a request on standard input, and JSON on standard output."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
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

    model = load(task.model, head=task.head, backend=task.backend, threads=task.threads)
    generation = partial(Generation, model, ignore_eos=True)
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


def _mlx_peer(
    task: Task, generate: Callable[[list[int], int, int], Iterator[Any]], counts: Callable[[], dict[str, int]]
) -> Measurement:
    """Times a peer whose `generate(prompt, tokens, drafts)` yields each token once the host has it."""
    import mlx.core as mx

    result: Measurement = {"decode": {}}
    for drafts in task.drafts:
        list(generate(list(task.prompt_ids[-2:]), drafts + 2, drafts))
        speed = _speed(generate(list(task.prompt_ids), task.max_tokens + 1, drafts))
        mx.synchronize()
        result["decode"][drafts] = {"tok_s": speed, **(counts() if drafts else {})}
    if task.prefill_tokens and mx.default_device() == mx.gpu:  # on MLX's CPU device it can take hours
        began = time.perf_counter()
        next(generate(_prefill_ids(task), 1, 0))
        result["prefill_tok_s"] = task.prefill_tokens / (time.perf_counter() - began)
    return result | {"huge_page_share": memory_of(os.getpid()).huge_share}


def _mlx_lm(task: Task) -> Measurement:
    import mlx.core as mx
    from mlx_lm.generate import generate_step, wired_limit
    from mlx_lm.utils import load_model

    model, _ = load_model(Path(task.model))
    with wired_limit(model):
        return _mlx_peer(task, lambda ids, count, _: generate_step(mx.array(ids), model, max_tokens=count), dict)


def _drafter_folder(model: Path, scratch: Path) -> Path:
    """Where mlx-vlm can load the head. It finds `mtp.*` tensors itself, but needs `language_model.mtp.*` split out."""
    import mlx.core as mx

    from mtp_runtime.families import family_of
    from mtp_runtime.read.opening import open_checkpoint

    def head_part(named: dict[str, Any]) -> dict[str, Any]:
        prefix = "language_model.mtp."
        return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}

    head = head_part(
        {name: array for file in model.glob("model*.safetensors") for name, array in mx.load(str(file)).items()}
    )
    if not head:
        return model
    config = json.loads((model / "config.json").read_text(encoding="utf-8-sig"))
    kind = family_of(open_checkpoint(model).config).drafter_type
    settings = {"model_type": kind, "text_config": config.get("text_config", config)}
    if quantization := config.get("quantization"):
        settings["quantization"] = {key: value for key, value in quantization.items() if "." not in key} | head_part(
            quantization
        )
    mx.save_safetensors(str(scratch / "model.safetensors"), head, {"format": "mlx"})
    (scratch / "config.json").write_text(json.dumps(settings))
    return scratch


def _mlx_vlm(task: Task) -> Measurement:
    import mlx.core as mx
    from mlx_lm.generate import wired_limit
    from mlx_vlm.generate import generate_step
    from mlx_vlm.speculative.drafters import load_drafter
    from mlx_vlm.utils import load_model

    model = load_model(Path(task.model))
    drafter = kind = None
    if any(task.drafts):
        with tempfile.TemporaryDirectory() as scratch:
            drafter, kind = load_drafter(task.head or str(_drafter_folder(Path(task.model), Path(scratch))))

    def generate(ids: list[int], count: int, drafts: int) -> Any:
        # Without prefill_step_size=None it primes the head with the last prompt token only.
        speculation = {
            "draft_model": drafter,
            "draft_kind": kind,
            "draft_block_size": drafts + 1,
            "prefill_step_size": None,
        }
        return generate_step(
            mx.array([ids]), model, None, None, max_tokens=count, temperature=0, **(speculation if drafts else {})
        )

    def counts() -> dict[str, int]:
        assert drafter is not None
        return {"drafted": sum(drafter.draft_lens), "accepted": int(sum(drafter.accept_lens))}

    with wired_limit(model):
        return _mlx_peer(task, generate, counts)


def main() -> None:
    request = json.load(sys.stdin)
    engine, started, task = request.pop("engine"), request.pop("started"), Task(**request)
    result = _ours(task, started) if engine == OURS else {"mlx-lm": _mlx_lm, "mlx-vlm": _mlx_vlm}[engine](task)
    print("\n" + json.dumps(result | {"version": version(engine)}))


if __name__ == "__main__":
    main()
