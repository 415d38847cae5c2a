"""Takes the measurements, each in a process of its own, and sets them beside their targets."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from mtp import MtpError
from mtp.model import resolve
from mtp.terminal import print_table, printable
from mtp.tools.synth.small import NARROW, write_small
from mtp_kernels.backends import make_ops
from mtp_kernels.kv_types import CODE_BITS
from mtp_runtime.checkpoint import SYNTHETIC_NOTICE
from mtp_runtime.read.opening import open_checkpoint

from ...analysis.statistics import ratio_interval
from ...reports.tables import figure, with_interval
from ...running.hardware import machine
from ..peers.engines import OURS
from ..peers.processes import PeerFailed, run_program

FORMAT_VERSION = 1
SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.95}
_PEERS = ("mlx-lm", "mlx-vlm")
_KV_TYPES = ("auto", "f16", "f32", *CODE_BITS)
_PEER_KV_BITS = {"auto": None, "q8_0": 8, "q4_0": 4}  # the types that the peers have one like
# The 35B-A3B, with its real size only where a measure depends on it.
_STAND_INS: dict[str, dict[str, Any]] = {
    "graphs": NARROW,
    "loading": {"num_hidden_layers": 4, "num_experts": 16},
    "cache": NARROW
    | {"num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 8, "num_experts_per_tok": 1}
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 256, "vocab_size": 1024}
    | {"rope_parameters": NARROW["rope_parameters"] | {"mrope_section": [11, 11, 10]}},
}


def _measured(measure: str, **request: Any) -> Any:
    line = [sys.executable, "-P", "-m", f"{__package__}.measures"]
    try:
        done = run_program(line, json.dumps({"measure": measure, **request}), huge_pages=False)
    except PeerFailed as error:
        who = request.get("name", "an engine")
        raise MtpError(f"{who} failed ({error}); give a model that each engine can run, or drop --model") from error
    return json.loads(done.stdout.splitlines()[-1])


def _checked(model: str) -> tuple[Path, bool]:
    checkpoint = open_checkpoint(resolve(model))
    if checkpoint.format == "gguf" or not (checkpoint.head and checkpoint.head.embedded):
        raise MtpError(f"{model} is not a safetensors folder with an MTP head in it; `mtp convert --head` makes one")
    return checkpoint.path, checkpoint.synthetic


def measure(model: str | None, steps: int, repeats: int, kv_tokens: int, say: Callable[[str], None]) -> dict[str, Any]:
    """The report. Without a model, it makes a stand-in for each kind of measure."""
    simd = make_ops("mlx", "float32").simd
    given, synthetic = (None, True) if model is None else _checked(model)
    names = [OURS, *(name for name in _PEERS if find_spec(name.replace("-", "_")))]
    with tempfile.TemporaryDirectory() as scratch:

        def model_for(kind: str) -> str:
            say(f"measuring: {kind}")
            return str(given or write_small(Path(scratch, kind), **_STAND_INS[kind]))

        found = _measured(
            "graphs", names=names, model=model_for("graphs"), sampled=SAMPLED, steps=steps, repeats=repeats
        )
        folder = model_for("loading")
        for name in names:
            found[name] |= _measured("loading", name=name, model=folder) | {"version": version(name)}
        if kv_tokens:
            folder = model_for("cache")
            for name in names:
                types = dict.fromkeys(_KV_TYPES) if name == OURS else _PEER_KV_BITS
                found[name]["cache_mb"] = _measured("cache", name=name, model=folder, types=types, tokens=kv_tokens)
    ratio, interval = ratio_interval(np.log(found[OURS]["host_s"]) - np.log(found["mlx-lm"]["host_s"]))
    return {
        "format_version": FORMAT_VERSION,
        "model": model or "stand-ins of the 35B-A3B",
        "synthetic": synthetic,
        "machine": machine(),
        "simd": simd,
        "sampling": SAMPLED,
        "kv_tokens": kv_tokens,
        "host_ratio": ratio,
        "host_ratio_ci": interval,
        "engines": found,
        "skipped": {name: f"it is not installed; pip install {name}" for name in _PEERS if name not in names},
    }


def _rows(engines: dict[str, Any]) -> Iterator[tuple[str, list[float | None], str, float | None]]:
    """Each figure's name, its value for each engine, its format, and the most that ours may be."""

    def of(key: str) -> list[Any]:
        return [found.get(key) for found in engines.values()]

    for style in ("greedy", "sampled"):
        peer_round = engines.get("mlx-vlm", {}).get(f"round_{style}_nodes")
        yield f"blocking reads a token, {style}", of(f"plain_{style}_reads"), ".3g", 0
        yield f"blocking reads a round, {style}", of(f"round_{style}_reads"), ".3g", 1
        yield f"nodes a token, {style}", of(f"plain_{style}_nodes"), ".0f", engines["mlx-lm"][f"plain_{style}_nodes"]
        yield f"nodes a round, {style}", of(f"round_{style}_nodes"), ".0f", peer_round and 0.9 * peer_round
    host_ms: list[Any] = [1e3 * float(np.median(times)) for times in of("host_s")]
    yield "host ms to build a step", host_ms, ".1f", host_ms[1]
    yield "peak while loading / weights", of("loading_share"), ".2f", 1.15
    for kv_type in engines[OURS].get("cache_mb", ()):
        yield f"largest cache MB, KV {kv_type}", [sizes.get(kv_type) for sizes in of("cache_mb")], ".0f", 100


def show(report: dict[str, Any]) -> None:
    print(printable("{model} on {simd}; {machine}\n".format(**report)))
    rows = [("", *report["engines"], "at most", "")]
    for name, values, form, most in _rows(report["engines"]):
        verdict = "" if most is None or values[0] is None else "ok" if values[0] <= most else "MISSED"
        rows.append((name, *(figure(value, form) for value in (*values, most)), verdict))
    print_table(rows, right_from=1)
    print(f"\nHost time, ours / mlx-lm's [95%]: {with_interval(report['host_ratio'], report['host_ratio_ci'])}")
    settings = ", ".join(f"{name} {value}" for name, value in report["sampling"].items())
    print(f"A round has block size 3. Sampled means {settings}.")
    for name, reason in report["skipped"].items():
        print(f"{name} was not measured: {reason}")
    if report["synthetic"]:
        print(f"Note: {SYNTHETIC_NOTICE}.")
