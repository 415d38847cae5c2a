"""What a trial ran on, and what else the machine was doing."""

import contextlib
import os
import platform
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

from mtp import MtpError
from mtp_kernels.bandwidth import read_bandwidth
from mtp_runtime.footprint import memory_limit, peak_resident_bytes

_HEADROOM = 0.8  # of the available memory, leaving room for state and activations
_PROBE_EVERY_S = 3
_probes: dict[int | None, tuple[float, float]] = {}  # by thread count: the latest bandwidth, and when it was read


@cache
def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    processor = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    if sys.platform == "darwin":
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            processor = subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    return f"{processor.strip()} {platform.machine()} {platform.system()}".strip()


@cache
def description() -> dict[str, Any]:
    versions = [f"python {platform.python_version()}"]
    for package in ("numpy", "mlx", "mlx-lm", "tokenizers"):
        with contextlib.suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    return {
        "mtp_bench_version": version("mtp-bench"),
        "versions": ", ".join(versions),
        "machine": machine(),
        "system": platform.platform(),
        "host": platform.node(),
        "cores": psutil.cpu_count(logical=False),
        "memory_gb": memory_limit() / 1e9,
    }


def bandwidth_gb_s(threads: int | None, recent: bool) -> float | None:
    """The rate at which the CPU reads memory; None without the native kernels.

    It is probed once, or if it must be `recent` between the trials, as a shared machine's changes by the minute.
    """
    if threads not in _probes or (recent and time.monotonic() - _probes[threads][1] > _PROBE_EVERY_S):
        try:
            _probes[threads] = read_bandwidth(threads) / 1e9, time.monotonic()
        except MtpError:
            return None
    return _probes[threads][0]


def memory_for_weights() -> float:
    return _HEADROOM * min(memory_limit(), int(psutil.virtual_memory().available))


@contextlib.contextmanager
def _peak_resident(found: dict[str, Any]) -> Iterator[None]:
    """Finds the peak memory inside. Linux can reset its high-water mark; elsewhere a thread looks every 50 ms."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        pass
    else:
        yield
        found["peak_rss_mb"] = peak_resident_bytes() / 1e6
        return
    process, done, sizes = psutil.Process(), threading.Event(), []

    def watch() -> None:
        sizes.append(process.memory_info().rss)
        while not done.wait(0.05):
            sizes.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    found["peak_rss_mb"] = max(*sizes, process.memory_info().rss) / 1e6


def _others_cpu_s() -> float:
    times = psutil.cpu_times()
    busy = sum(getattr(times, kind, 0) for kind in ("user", "nice", "system", "steal"))
    return float(busy - time.process_time())


@contextlib.contextmanager
def other_work() -> Iterator[dict[str, Any]]:
    """Yields a record of what else the machine did in the time inside, which is complete afterwards."""
    found: dict[str, Any] = {"started": time.time(), "load": os.getloadavg()[0]}
    others, awake = _others_cpu_s(), time.monotonic()
    yield found
    awake = time.monotonic() - awake
    found["other_cores"] = max(0, _others_cpu_s() - others) / max(awake, 0.1)  # the counters tick every 10 ms
    if time.time() - found["started"] > awake + 2:
        found |= {"status": "interrupted", "reason": "the machine slept"}


@contextlib.contextmanager
def watching() -> Iterator[dict[str, Any]]:
    """As `other_work`, with this process's peak memory."""
    with other_work() as found, _peak_resident(found):
        yield found
