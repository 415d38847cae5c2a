"""From a config's axes to its arms, and their names."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import PurePath
from typing import Any

from mtp import MtpError
from mtp.policies import AUTO_BLOCK_SIZE
from mtp.sampling import Sampling
from mtp_kernels.backends import choose_backend

from .config import MAX_ARMS, SweepConfig

LOADING = (
    *("model", "cast", "head", "head_norms", "head_wiring"),
    *("backend", "dtype", "threads", "quantize_activations", "cheap_drafts"),
    *("kv_type", "expert_cache", "file_cache"),
)
SAMPLING = tuple(field.name for field in fields(Sampling))
_DRAFTING = {"drafter": None, "draft_model": None, "verifier": "coupled"}  # as they are in plain decoding
_DEPTH = {"block_size": 1, "policy": "fixed", "min_confidence": 0.0, "control": False}
_PATHS = ("original", "head", "prompts", "draft_model")


@dataclass(frozen=True, kw_only=True)
class Arm:
    """One value of every axis."""

    model: str
    cast: bool  # it runs an FP16 cast of `model`, made for this sweep
    original: str  # the same for two siblings: the BF16 one
    head: str | None
    head_norms: str
    head_wiring: str
    backend: str
    dtype: str | None  # None until the checkpoint has been opened, as is a default block size
    threads: int | None
    quantize_activations: bool
    cheap_drafts: bool
    kv_type: str
    expert_cache: str | None
    file_cache: bool
    prompts: str | None
    context_length: int | None
    max_tokens: int
    raw: bool
    thinking: bool | None
    ignore_eos: bool
    prefill_chunk: int
    batch_size: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    drafter: str | None
    draft_model: str | None
    verifier: str
    block_size: int | None
    policy: str
    min_confidence: float
    control: bool = False  # a second copy of the baseline

    def _with(self, changes: dict[str, Any]) -> "Arm":
        return replace(self, **changes)

    @property
    def loading(self) -> tuple[Any, ...]:
        """Arms that agree on this can share a loaded model."""
        return tuple(getattr(self, key) for key in LOADING)

    @property
    def baseline(self) -> "Arm":
        return self._with(_DRAFTING | _DEPTH)

    @property
    def family(self) -> "Arm":
        """The same for arms that differ only in how deep they draft."""
        return self._with(_DEPTH)

    def simplified(self) -> "Arm":
        """Without the settings that cannot affect it, so that equal arms compare equal."""
        if self.block_size == 1:
            return replace(self.baseline, control=self.control)._with(self._unsampled())
        drafter = self.drafter or ("model" if self.draft_model else "head")
        drafting = {"drafter": drafter, "draft_model": self.draft_model if drafter == "model" else None}
        exact = not self.temperature and self.verifier in ("rejection", "block")
        return self._with(drafting | self._unsampled() | ({"verifier": "coupled"} if exact else {}))

    def _unsampled(self) -> dict[str, Any]:
        return {} if self.temperature else {"top_k": 0, "top_p": 1.0, "min_p": 0.0}


def _models(config: SweepConfig) -> Iterator[dict[str, Any]]:
    pairs = [(pair.bfloat16, pair.float16) for pair in config.siblings or ()]
    for first, second in pairs or [(model, None) for model in config.model or ["demo"]]:
        paired = second or config.derive_sibling or (first == "demo" and not any(config.dtype))
        yield {"model": first, "cast": False, "original": first} | ({"dtype": "bfloat16"} if paired else {})
        if paired:
            yield {"model": second or first, "cast": not second, "original": first, "dtype": "float16"}


def in_order(arms: Sequence[Arm], control: bool) -> list[Arm]:
    """Each distinct arm once, after its baseline."""
    groups: dict[Arm, list[Arm]] = {}
    for arm in (arm.simplified() for arm in arms):
        groups.setdefault(arm.baseline, [arm.baseline, *[replace(arm.baseline, control=True)] * control]).append(arm)
    return list(dict.fromkeys(arm for group in groups.values() for arm in group))


def expand(config: SweepConfig) -> list[Arm]:
    """Opens no file."""
    keys = [field.name for field in fields(Arm) if field.name in SweepConfig.model_fields and field.name != "control"]
    axes = {key: list(dict.fromkeys(getattr(config, key) or [None])) for key in keys if key != "model"}
    axes["block_size"].sort(key=lambda size: size if isinstance(size, int) else math.inf)
    models, arms = list(_models(config)), []
    count = len(models) * math.prod(map(len, axes.values()))
    for model, *values in itertools.product(models, *axes.values()) if count <= MAX_ARMS else ():
        settings = dict(zip(axes, values, strict=True)) | model
        settings["backend"] = choose_backend(settings["backend"])
        settings |= {"threads": None} if settings["backend"] == "mlx" else {}
        settings |= {"file_cache": True} if settings["expert_cache"] is None else {}
        if settings["block_size"] == "auto":
            settings |= {"block_size": AUTO_BLOCK_SIZE} | ({"policy": "auto"} if settings["policy"] == "fixed" else {})
        arms.append(Arm(**settings))
    arms = in_order(arms, config.control)
    if max(count, len(arms)) > MAX_ARMS:
        raise MtpError(f"the axes make {max(count, len(arms)):,} arms, and the limit is {MAX_ARMS:,}; split the sweep")
    return arms


def block_text(block_size: int | None, policy: str) -> int | str:
    return "auto" if (block_size, policy) == (AUTO_BLOCK_SIZE, "auto") else block_size or "default"


class Names:
    """Calls an arm by its dtype, its block size, and whatever else varies in the sweep."""

    def __init__(self, arms: Sequence[Arm]) -> None:
        everything, drafting = [asdict(arm) for arm in arms], [asdict(arm) for arm in arms if arm.block_size != 1]
        self._shown: dict[str, dict[Any, str]] = {}
        for key in (key for key in everything[0] if key not in ("model", "cast", "dtype", *_DEPTH)):
            values = {arm[key] for arm in (drafting if key in _DRAFTING else everything)}
            short = {value: PurePath(value).name if key in _PATHS and value else value for value in values}
            if len(values) > 1 or (key == "drafter" and values != {"head"}):
                distinct = len(set(short.values())) == len(values)
                self._shown[key] = {value: self._part(key, short[value] if distinct else value) for value in values}
        # Two FP16 casts of one original, or two originals of one cast, differ in nothing else.
        self._ambiguous = len({(arm.original, arm.dtype, arm.model) for arm in arms}) > len(
            {(arm.original, arm.dtype) for arm in arms}
        )

    @staticmethod
    def _part(key: str, value: Any) -> str:
        if value is None:
            return ""
        text = str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")
        key = "KV" if key == "kv_type" else key
        return text if key in ("original", "backend", "drafter") else f"{key.replace('_', ' ')} {text}"

    def family(self, arm: Arm) -> str:
        skipped = _DRAFTING if arm.drafter is None else ()
        parts = [shown.get(getattr(arm, key)) for key, shown in self._shown.items() if key not in skipped]
        return ", ".join(filter(None, [arm.dtype, *[arm.model] * self._ambiguous, *parts]))

    def __call__(self, arm: Arm) -> str:
        block = block_text(arm.block_size, arm.policy)
        parts = [self.family(arm), f"block {block}", arm.policy not in ("fixed", block) and arm.policy]
        parts += [arm.min_confidence > 0 and f"confidence {arm.min_confidence}", arm.control and "control"]
        return ", ".join(part for part in parts if part)
