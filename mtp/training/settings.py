"""What a training run is asked for."""

import math
from dataclasses import dataclass
from pathlib import Path

from mtp_kernels.errors import MtpError

KINDS = ("mtp", "eagle3", "dflash")


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The flags of `mtp train-head`, which hold the defaults."""

    model: str
    out: Path
    prompts: Path | None
    minutes: float
    data_share: float
    steps: int | None
    head: str | None
    fresh: bool
    drafts: int
    learning_rate: float | None
    max_tokens: int
    raw: bool
    thinking: bool | None
    batch: int
    cache: Path | None
    device: str | None
    dtype: str | None
    threads: int | None
    seed: int
    head_norms: str
    prompt_field: str | None = None
    kind: str | None = None
    layers: int | None = None
    dense_mlp: int | None = None
    backend: str | None = None
    expert_cache: str | None = None

    def __post_init__(self) -> None:
        for flag, value in (("--minutes", self.minutes), ("--learning-rate", self.learning_rate)):
            if value is not None and not 0 < value < math.inf:
                raise MtpError(f"{flag} must be a positive number, not {value}")
        if not 0 < self.data_share < 1:
            raise MtpError(f"--data-share must lie between 0 and 1, not {self.data_share}")
        if self.prompt_field and not self.prompts:
            raise MtpError("--prompt-field names a field of a prompt file, and there is none; give one with --prompts")
        if self.kind is not None and self.kind not in KINDS:
            raise MtpError(f"--kind must be {' or '.join(KINDS)}, not {self.kind!r:.40}")
        if self.head and self.fresh:
            raise MtpError("--head starts from a head and --fresh from none; drop one of them")
