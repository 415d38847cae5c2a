"""A run's folder: its trials, its resolved config and its plot."""

import contextlib
import fcntl
import itertools
import os
import platform
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
import yaml

from mtp import Model, MtpError
from mtp.generation import Generation
from mtp_runtime.files import replacing

from .config import SweepConfig
from .plots import plot_acceptance
from .prompts import Prompt

FORMAT_VERSION = 1
TRIALS, CONFIG, PLOT = "trials.parquet", "config.yaml", "acceptance.png"


def repeated_fourgrams(tokens: Sequence[int]) -> tuple[int, int]:
    """How many of a text's 4-grams of tokens occurred earlier in it, and how many it has."""
    grams = [tuple(tokens[at : at + 4]) for at in range(len(tokens) - 3)]
    return len(grams) - len(set(grams)), len(grams)


@cache
def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    processor = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    return f"{processor} {platform.machine()} {platform.system()}".strip()


def trial_row(
    name: str, model: Model, generation: Generation, index: int, prompt: Prompt, repeat: int
) -> dict[str, Any]:
    result, ops = generation.result(), model._target.ops
    repeated, fourgrams = repeated_fourgrams(result.token_ids)
    row = {
        "format_version": FORMAT_VERSION,
        "model": name,
        "prompt_index": index,
        "category": prompt.category,
        "prompt": prompt.text,
        "repeat": repeat,
        **asdict(result),
        "repeated_4grams": repeated,
        "all_4grams": fourgrams,
        "threads": ops.threads,
        "quantize_activations": ops.quantizes_activations,
        "cheap_drafts": bool(result.drafted and model._head and model._head.is_cheap),
        "machine": machine(),
        "mtp_bench_version": version("mtp-bench"),
    }
    del row["peak_rss_mb"]  # it is the process's peak, not this trial's
    for cost in ("draft_s", "verify_s", "rollback_s", "distinct_experts"):
        values = [getattr(finished, cost) for finished in generation.rounds]
        row[cost] = None if ops.lazy or None in values else sum(values)
    for phase, spent in generation.costs.items():
        row |= {f"phase_{phase}_s": spent.seconds, f"phase_{phase}_bytes": spent.bytes}
    return row


def _claim(folder: Path) -> int | None:
    """A descriptor that locks the folder, or None if another run has it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise MtpError(f"cannot write results to {folder}: {error.strerror}; choose another --out") from error
    free = not any((folder / name).exists() for name in (TRIALS, CONFIG, PLOT))
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some network file systems have no locks
        free = free and not isinstance(error, BlockingIOError)
    if not free:
        os.close(descriptor)
    return descriptor if free else None


@contextlib.contextmanager
def claimed_folder(out: str | None) -> Iterator[Path]:
    """A folder that no other run has written to or is using."""
    stamp = datetime.now().strftime("%Y-%m-%d-%H%M%S")
    dated = (Path("results", stamp + (f"-{n}" if n > 1 else "")) for n in itertools.count(1))
    for folder in dated if out is None else [Path(out)]:
        if (descriptor := _claim(folder)) is not None:
            try:
                yield folder
            finally:
                os.close(descriptor)
            return
    raise MtpError(f"{out} holds another run's files, which will not be overwritten; choose another --out")


def save(folder: Path, rows: list[dict[str, Any]], config: SweepConfig) -> None:
    if not rows:
        with contextlib.suppress(OSError):
            folder.rmdir()
        return
    trials = pd.DataFrame(rows)
    with replacing(folder / TRIALS) as path:
        trials.to_parquet(path)
    with replacing(folder / CONFIG) as path:
        path.write_text(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False), encoding="utf-8")
    with replacing(folder / PLOT) as path:
        plot_acceptance(trials).savefig(path, dpi=150)


def read_trials(run: str | os.PathLike[str]) -> pd.DataFrame:
    """A run's trials, a row each, from its folder or its `trials.parquet`."""
    path = Path(run, TRIALS) if Path(run).is_dir() else Path(run)
    try:
        trials = pd.read_parquet(path)
        newest = trials["format_version"].max()
    except (OSError, KeyError, pyarrow.ArrowException) as error:
        raise MtpError(f"{path} is not a run's trials ({error}); give the folder that mtp-bench wrote") from error
    if newest > FORMAT_VERSION:
        raise MtpError(f"{path} has format version {newest}, newer than this release reads; update mtp-bench")
    return trials
