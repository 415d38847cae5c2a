"""What `mtp selfcheck --report` adds to the checks: the hardware, and a short race with the MLX engines."""

import json
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

from mtp_kernels.backends import default_threads
from mtp_kernels.ops import Ops
from mtp_runtime.footprint import memory_limit

from .synth.small import NARROW, write_small

FORMAT_VERSION = 1
# The stand-in and the length of the race. MLX's CPU device would take hours over the GPU's.
_ON_GPU = {"num_hidden_layers": 8, "num_experts": 32}, ("--max-tokens", 128, "--prefill-tokens", 512, "--repeats", 3)
_ON_CPU = NARROW | {"num_hidden_layers": 4}, ("--max-tokens", 16, "--prefill-tokens", 16, "--repeats", 2)
_STYLES = {"greedy": (), "sampled": ("--temperature", 0.7, "--top-k", 20, "--top-p", 0.95)}


def _hardware(ops: Ops) -> dict[str, Any]:
    """The machine and its software. It names no host, user or folder."""
    versions = {"python": platform.python_version()}
    for package in ("mtp-bench", "numpy", "mlx", "mlx-lm", "mlx-vlm"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "system": platform.platform(),
        "cores": psutil.cpu_count(logical=False),
        "default_threads": default_threads(),
        "memory_gb": memory_limit() / 1e9,
        "device": ops.device_info(),
        "versions": versions,
    }


def _peers(folder: str, *flags: object) -> dict[str, Any]:
    """What `mtp-bench peers` reports, or why it could not. It is run as a command, as it is above this package."""
    line = [sys.executable, "-P", "-m", "mtp_experiments.cli", "peers", "--json", *map(str, flags)]
    done = subprocess.run(line, capture_output=True, text=True, errors="replace", cwd=folder)
    if done.returncode:
        return {"error": (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]}
    return dict(json.loads(done.stdout))


def _races(ops: Ops, say: Callable[[str], None]) -> dict[str, Any]:
    """Interleaved runs of that back end and its peers on one stand-in, greedy and sampled."""
    changes, length = _ON_GPU if ops.device == "gpu" else _ON_CPU
    flags = ["--model", "stand-in", "--backend", ops.name, "--device", ops.device, "--block-size", 3, *length]
    flags += ["--threads", ops.threads] if ops.threads else []
    found: dict[str, Any] = {"stand_in": changes}
    with tempfile.TemporaryDirectory() as scratch:
        say("making a synthetic stand-in")
        write_small(Path(scratch, "stand-in"), **changes)
        for style, sampling in _STYLES.items():
            say(f"timing {style} decoding beside the peers")
            found[style] = _peers(scratch, *flags, *sampling)
    return found


def report_on(ops: Ops, say: Callable[[str], None]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "hardware": _hardware(ops), "races": _races(ops, say)}


def summaries(report: dict[str, Any]) -> list[str]:
    return [_summary(style, report["races"][style]) for style in _STYLES]


def _summary(style: str, race: dict[str, Any]) -> str:
    if "error" in race:
        return f"{style}: not timed ({race['error']})"
    if not race["peer"]:
        return f"{style}: no peer ran; the report says why"
    ratios = "plain decoding is {plain_ratio:.2f} times as fast as the fastest peer's, and MTP {mtp_ratio:.2f}"
    return f"{style}, on a synthetic stand-in: {ratios.format(**race)}"
