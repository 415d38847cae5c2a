"""`mtp train-head`: checks the request, then generates data, trains and writes the head."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.read.fingerprint import fingerprint, samples_of
from mtp_runtime.read.opening import open_checkpoint

from ..model import resolve
from .requests import FilePrompts, Requests, WrittenPrompts, digest
from .storage import FORMAT_VERSION, claiming, save_json


@dataclass(frozen=True, kw_only=True)
class Settings:
    """As the command's flags."""

    model: str
    out: Path
    prompts: Path | None = None
    minutes: float = 30
    data_share: float = 0.6
    steps: int | None = None
    head: str | None = None
    fresh: bool = False
    drafts: int = 3
    learning_rate: float | None = None
    max_tokens: int = 192
    raw: bool = False
    thinking: bool | None = None
    batch: int = 192
    cache: Path | None = None
    device: str | None = None
    dtype: str | None = None
    threads: int | None = None
    seed: int = 0
    head_norms: str = "auto"

    def __post_init__(self) -> None:
        for flag, value in (("--minutes", self.minutes), ("--learning-rate", self.learning_rate)):
            if value is not None and not 0 < value < math.inf:
                raise MtpError(f"{flag} must be a positive number, not {value}")
        if not 0 < self.data_share < 1:
            raise MtpError(f"--data-share must lie between 0 and 1, not {self.data_share}")
        if self.head and self.fresh:
            raise MtpError("--head starts from a head and --fresh from none; drop one of them")


def _refuse_foreign_folder(out: Path) -> None:
    if out.exists() and not (out.is_dir() and ((out / "training/.lock").exists() or not any(out.iterdir()))):
        raise MtpError(f"{out} exists and is not from `mtp train-head`; choose another --out")


def _open(settings: Settings) -> Checkpoint:
    head = settings.head and resolve(settings.head)
    checkpoint = open_checkpoint(resolve(settings.model), head, settings.head_norms)
    if settings.fresh:
        checkpoint.head = None
    elif checkpoint.warnings:  # the result would pass a guess about the norms off as a fact
        raise MtpError(checkpoint.warnings[0])
    return checkpoint


def train_head(settings: Settings, say: Callable[[str], None] = lambda line: None) -> dict[str, Any]:
    """Returns the report, which is also written beside the head. `say` is given lines of progress."""
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise MtpError("training needs torch; install the `train` extra: pip install 'mtp-bench[train]'") from error
    from .devices import choose_ops
    from .stages import gather, learn

    _refuse_foreign_folder(settings.out)
    ops = choose_ops(settings.device, settings.dtype, settings.threads)
    checkpoint = _open(settings)
    form = (settings.seed, settings.raw, settings.thinking)
    requests: Requests = (
        FilePrompts(checkpoint, settings.prompts, *form) if settings.prompts else WrittenPrompts(checkpoint, *form)
    )
    start = checkpoint.head
    data = {
        "model": digest([repr(checkpoint.config), fingerprint(checkpoint), sorted(checkpoint.stop_ids)]),
        "prompts": requests.identity,
        "max-tokens": settings.max_tokens,
        "dtype": ops.dtype,
        "seed": settings.seed,
    }
    recipe = {
        "head": start and digest([samples_of(start.tensors, ["fc"]), sorted(start.raw_norms), str(start.wiring)]),
        "drafts": settings.drafts,
        "learning-rate": settings.learning_rate,
    }
    work = settings.out / "training"
    cache = settings.cache or work / "data"
    with claiming(work, data | recipe, "--out"), claiming(cache, data, "--cache" if settings.cache else "--out"):
        shelf = gather(checkpoint, ops, requests, cache, settings, say)
        report = {
            "format_version": FORMAT_VERSION,
            "model": settings.model,
            "path": str(settings.out),
            "fine_tuned": start is not None,
            "prompts": str(settings.prompts or "model-written"),
            "device": ops.simd,
            "seed": settings.seed,
            **learn(checkpoint, ops, shelf, work / "state.safetensors", settings, say),
        }
        save_json(settings.out / "report.json", report)
    return report


def report_table(report: dict[str, Any]) -> list[list[str]]:
    """Held-out survival by draft position."""
    rows = [["held out", *(f"draft {i + 1}" for i in range(len(report["held_out"]["survival"]))), "length", "rounds"]]
    for label, figures in (("before", report["held_out_before"]), ("trained", report["held_out"])):
        if figures:
            shares = (f"{share:.1%}" for share in figures["survival"])
            rows.append([label, *shares, f"{figures['acceptance_length']:.2f}", str(figures["rounds"])])
    return rows
