"""From a config's axes to its arms, and their names."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

from mtp import MtpError, settings
from mtp.speculation import registry
from mtp.speculation.policies import AUTO_BLOCK_SIZE
from mtp_kernels.backends import BACKENDS, choose_backend

from ..axes import ARM_SETTINGS, AXES
from .config import MAX_ARMS, SweepConfig

LOADING = ("model", "cast", *settings.LOADING)
# The settings of speculation, as they are in plain decoding: those that say how deep to draft, and the rest.
_DEPTH = {"block_size": 1} | {key: ARM_SETTINGS[key].default for key in ("policy", "min_confidence", "control")}
_DRAFTING = {key: AXES[key].default for key in settings.SPECULATION if key not in _DEPTH}
_GREEDY = {key: setting.default for key, setting in AXES.items() if setting.needs_temperature}
_PATHS = ("original", "head", "prompts", "draft_model")


class Arm(settings.record_class(ARM_SETTINGS)):  # type: ignore[misc]
    """One value of every axis. The dtype and a default block size are None until the checkpoint has been opened."""

    def changed(self, **changes: Any) -> "Arm":
        return Arm(**vars(self) | changes)

    @property
    def loading(self) -> tuple[Any, ...]:
        """Its loading settings. Arms that agree on them can share a loaded model."""
        return tuple(getattr(self, key) for key in LOADING)

    @property
    def baseline(self) -> "Arm":
        return self.changed(**_DRAFTING | _DEPTH)

    @property
    def family(self) -> "Arm":
        """The arm without its depth: the same for arms that differ only in how deep they draft."""
        return self.changed(**_DEPTH)

    def simplified(self) -> "Arm":
        """The arm without the settings that cannot affect it, so that equal arms compare equal."""
        greedy = {} if self.temperature else _GREEDY
        if self.block_size == 1:
            return self.baseline.changed(control=self.control, **greedy)
        drafter = self.drafter or ("model" if self.draft_model else "head")
        drafting = {"drafter": drafter, "draft_model": self.draft_model if drafter == "model" else None}
        if not self.temperature and registry.is_built_in("verifier", self.verifier):  # they all accept alike
            drafting["verifier"] = _DRAFTING["verifier"]
        return self.changed(**drafting, **greedy)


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
        groups.setdefault(arm.baseline, [arm.baseline, *[arm.baseline.changed(control=True)] * control]).append(arm)
    return list(dict.fromkeys(arm for group in groups.values() for arm in group))


def expand(config: SweepConfig) -> list[Arm]:
    """The config's arms. It opens no file."""
    axes = {key: list(dict.fromkeys(getattr(config, key) or [None])) for key in AXES}
    axes["block_size"].sort(key=lambda size: size if isinstance(size, int) else math.inf)
    models, arms = list(_models(config)), []
    count = len(models) * math.prod(map(len, axes.values()))
    for model, *values in itertools.product(models, *axes.values()) if count <= MAX_ARMS else ():
        arm = dict(zip(axes, values, strict=True)) | model
        arm["backend"] = choose_backend(arm["backend"])
        arm |= {} if BACKENDS[arm["backend"]].has_threads else {"threads": None}
        arm |= {"file_cache": True} if arm["expert_cache"] is None else {}
        if arm["block_size"] == "auto":
            arm |= {"block_size": AUTO_BLOCK_SIZE} | ({"policy": "auto"} if arm["policy"] == "fixed" else {})
        arms.append(Arm(**arm))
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
