"""The measurements. As a program, it takes one in a fresh process: a request on standard input, and JSON out."""

import importlib
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice, pairwise
from pathlib import Path
from statistics import median
from typing import Any

import mlx.core as mx
import psutil

from mtp import load
from mtp.engine.generation import Generation
from mtp_runtime.footprint import peak_resident_bytes

from ..mlx_engines import MlxLm, MlxVlm, Settings
from ..peers.engines import OURS
from .meter import Meter

_PROMPT = list(range(3, 11))
_WARM = 3  # steps
_CACHE_LIMIT = 2 * 10**9


class Ours:
    def __init__(self, model: str, kv_type: str = "auto", **options: Any) -> None:
        self.model, self._options = load(model, backend="mlx", kv_type=kv_type), options

    def tokens(self, ids: Sequence[int], count: int, drafts: int, sampling: Settings) -> Iterator[Any]:
        options = {"max_tokens": count, "block_size": drafts + 1, "ignore_eos": True, "seed": 0}
        self._latest = Generation(self.model, ids, **options, **sampling, **self._options)  # type: ignore[arg-type]
        yield from self._latest.tokens()

    def rounds(self) -> list[tuple[int, int]]:
        return [(len(finished.drafts), finished.accepted) for finished in self._latest.rounds]


Engine = Ours | MlxLm | MlxVlm


def _open(name: str, model: str, drafts: bool = False) -> Engine:
    return Ours(model) if name == OURS else MlxLm(model) if name == "mlx-lm" else MlxVlm(model, drafts=drafts)


def per_step(engine: Engine, drafts: int, sampling: Settings, steps: int) -> dict[str, float]:
    """The mean nodes and blocking reads of a token, or with drafts of a round, away from the ends of a run."""
    meter, readings = Meter(), {}
    mx.random.seed(0)
    tokens: Any = engine.tokens(_PROMPT, (drafts + 1) * (_WARM + steps + 3), drafts, sampling)
    with meter.attached(), closing(tokens):
        next(tokens)
        for count, _ in enumerate(tokens, 1):
            readings[step := len(engine.rounds()) if drafts else count] = meter.read()
            if step == _WARM + steps:
                break
    first, last = readings[_WARM], readings[_WARM + steps]
    return {"nodes": (last.nodes - first.nodes) / steps, "reads": (last.stalls - first.stalls) / steps}


def host_seconds(engine: Engine, steps: int) -> float:
    """The median processor time that the host takes to build a greedy, plain step."""
    meter = Meter()
    tokens: Any = engine.tokens(_PROMPT[:2], _WARM + steps + 2, 0, {})
    with meter.attached(counts=False), closing(tokens):
        times = [meter.read().host_s for _ in islice(tokens, _WARM + steps)]
    return median(after - before for before, after in pairwise(times[_WARM - 1 :]))


def graphs(names: Sequence[str], model: str, sampled: Settings, steps: int, repeats: int) -> dict[str, Any]:
    """Each engine's counts, and its host times from rounds whose order reverses."""
    engines = {name: _open(name, model, drafts=True) for name in names}
    found: dict[str, Any] = {name: {"host_s": []} for name in names}
    for name, engine in engines.items():
        for kind, drafts in {"plain": 0, "round": 2}.items():
            for style, sampling in {"greedy": {}, "sampled": sampled}.items():
                if not (drafts and isinstance(engine, MlxLm)):  # it has no MTP
                    counts = per_step(engine, drafts, sampling, steps)
                    found[name] |= {f"{kind}_{style}_{key}": value for key, value in counts.items()}
    for number in range(repeats):
        for name in names[:: -1 if number % 2 else 1]:
            found[name]["host_s"].append(host_seconds(engines[name], steps))
    return found


def loading(name: str, model: str) -> dict[str, float]:
    """How far loading raises the process's resident memory at its peak, over the weights that it loads."""
    importlib.import_module({OURS: "mtp_kernels.backends.mlx.ops"}.get(name, name.replace("-", "_")))
    mx.eval(mx.zeros(1) + 1)  # starts the device
    before = psutil.Process().memory_info().rss
    engine = _open(name, model)
    stored = sum(file.stat().st_size for file in Path(model).glob("*.safetensors"))
    weights, peak = min(stored, mx.get_active_memory()), peak_resident_bytes() - before  # a peer may skip the head
    del engine
    return {"weights_mb": weights / 1e6, "loading_mb": peak / 1e6, "loading_share": peak / weights}


def largest_cache(tokens: Iterator[Any]) -> int:
    """The most that MLX's cache of freed buffers holds after any of those tokens, given room as on Metal."""
    limit = mx.set_cache_limit(_CACHE_LIMIT)
    try:
        mx.clear_cache()
        return max(int(mx.get_cache_memory()) for _ in tokens)
    finally:
        mx.set_cache_limit(limit)


def cache(name: str, model: str, types: dict[str, int | None], tokens: int) -> dict[str, float]:
    """The largest cache in MB for each KV type. A peer takes the type's bits."""
    sizes = {}
    for kv_type, bits in types.items():
        if name == OURS:
            run = Ours(model, kv_type).tokens(_PROMPT, tokens, 0, {})
        else:
            run = (MlxLm if name == "mlx-lm" else MlxVlm)(model).tokens(_PROMPT, tokens, 0, {}, bits)
        sizes[kv_type] = largest_cache(run) / 1e6
    return sizes


def main() -> None:
    request = json.load(sys.stdin)
    measures: dict[str, Any] = {"graphs": graphs, "loading": loading, "cache": cache}
    print("\n" + json.dumps(measures[request.pop("measure")](**request)))


if __name__ == "__main__":
    main()
