"""From a config's axes to its arms."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from mtp import MtpError, settings
from mtp.engine.request import DEFAULT_BLOCK_SIZE
from mtp.speculation import parameters, registry, verifiers
from mtp.speculation.policies import AUTO_BLOCK_SIZE
from mtp_kernels.backends import BACKENDS, choose_backend

from ..axes import ARM_SETTINGS, AXES, WORKLOAD
from .config import MAX_ARMS, SweepConfig

LOADING = ("model", "cast", *settings.LOADING)
# The settings of speculation, as they are in plain decoding: those that say how deep to draft, and the rest.
DEPTH = {"block_size": 1} | {key: ARM_SETTINGS[key].default for key in ("policy", "min_confidence", "control")}
DRAFTING = {key: AXES[key].default for key in settings.SPECULATION if key not in DEPTH} | {"label": None}
_OF_DRAFT_MODEL = {key: None for key in DRAFTING if key.startswith("draft_")}
_GREEDY = {key: setting.default for key, setting in AXES.items() if setting.needs_temperature}
SOURCES = ("model", "head", "mmproj", "draft_model", "draft_head")  # that name weights
SERVERS_DRAFTER = "server"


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
        return self.changed(**DRAFTING | DEPTH)

    @property
    def family(self) -> "Arm":
        """The arm without its depth: the same for arms that differ only in how deep they draft."""
        return self.changed(**DEPTH)

    def simplified(self) -> "Arm":
        """The arm without the settings that cannot affect it, so that equal arms compare equal."""
        greedy = {} if self.temperature else _GREEDY
        if self.block_size == 1:
            return self.baseline.changed(control=self.control, label=self.label, **greedy)
        drafter = self.drafter or (SERVERS_DRAFTER if self.server else "model" if self.draft_model else "head")
        drafting = {"drafter": drafter} | ({} if parameters.split(drafter)[0] == "model" else _OF_DRAFT_MODEL)
        is_built_in = registry.is_built_in("verifier", self.verifier)
        if not self.temperature and is_built_in and not verifiers.is_lossy(registry.find("verifier", self.verifier)):
            drafting["verifier"] = DRAFTING["verifier"]  # they all accept alike
        return self.changed(**drafting, **greedy)

    @property
    def workload(self) -> tuple[Any, ...]:
        """What it asks of its engine. Arms of two engines that agree on it can be compared."""
        return (*(getattr(self, key) for key in WORKLOAD), self.block_size, self.policy, self.batch_size)


def _models(config: SweepConfig) -> Iterator[dict[str, Any]]:
    is_grid = not (config.arms or config.servers)
    pairs = [(pair.bfloat16, pair.float16) for pair in config.siblings or ()]
    for first, second in pairs or [(model, None) for model in config.model or ["demo"]]:
        paired = second or config.derive_sibling or (first == "demo" and is_grid and not any(config.dtype))
        yield {"model": first, "cast": False, "original": first} | ({"dtype": "bfloat16"} if paired else {})
        if paired:
            yield {"model": second or first, "cast": not second, "original": first, "dtype": "float16"}


def in_order(arms: Sequence[Arm], config: SweepConfig) -> list[Arm]:
    """Each distinct arm once, after its baseline. Named arms share their baselines, which so have no label."""
    groups: dict[Arm, list[Arm]] = {}
    unpaired = {server.name for server in config.servers or () if server.urls and 1 not in server.urls}
    for arm in (arm.simplified() for arm in arms):
        plain = [] if arm.server in unpaired else [arm.baseline, *[arm.baseline.changed(control=True)] * config.control]
        groups.setdefault(arm.baseline, plain).append(arm.changed(label=None) if arm.block_size == 1 else arm)
    ordered = list(dict.fromkeys(arm for group in groups.values() for arm in group))
    _refuse_too_many(len(ordered))
    return ordered


def _refuse_too_many(count: int) -> None:
    if count > MAX_ARMS:
        raise MtpError(f"the axes make {count:,} arms, and the limit is {MAX_ARMS:,}; split the sweep")


def _crossed(engines: Sequence[dict[str, Any]], axes: dict[str, Sequence[Any]], made: int) -> Iterator[dict[str, Any]]:
    axes = {key: list(dict.fromkeys(values or [None])) for key, values in axes.items()}
    axes["block_size"] = sorted(axes["block_size"], key=lambda size: size if isinstance(size, int) else math.inf)
    _refuse_too_many(made + len(engines) * math.prod(map(len, axes.values())))
    for engine, *values in itertools.product(engines, *axes.values()):
        arm = dict(zip(axes, values, strict=True)) | engine
        if arm["block_size"] == "auto":
            arm |= {"block_size": AUTO_BLOCK_SIZE} | ({"policy": "auto"} if arm["policy"] == "fixed" else {})
        yield arm


def _local(arm: dict[str, Any], config: SweepConfig) -> Arm:
    able = [name for name in config.backend if name and BACKENDS[name].uses_gpu]
    arm |= {"device": None} if able and arm["backend"] not in (None, *able) else {}  # it was meant for the others
    arm["backend"] = choose_backend(arm["backend"], arm["device"])
    arm |= {} if BACKENDS[arm["backend"]].has_threads else {"threads": None}
    arm |= {"file_cache": True, "expert_lookahead": True} if arm["expert_cache"] is None else {}
    return Arm(**arm | {"concurrency": 1})


def expand(config: SweepConfig) -> list[Arm]:
    """The arms that the config asks for, without their baselines. It opens no file."""
    arms: list[Arm] = []
    for label, part in config.parts:
        models = [model | {"label": label} for model in _models(part)]
        crossed = _crossed(models, {key: getattr(part, key) for key in AXES}, len(arms))
        arms += [_local(arm, part) for arm in crossed]
    for server in config.servers or ():
        axes = {key: getattr(config, key) for key in WORKLOAD}
        axes["block_size"] = list(server.urls or config.block_size or [DEFAULT_BLOCK_SIZE])
        engine = dict.fromkeys(("server", "model", "original"), server.name) | {"policy": "fixed"}
        arms += (Arm(**arm) for arm in _crossed([engine], axes, len(arms)))
    arms = list(dict.fromkeys(arm.simplified() for arm in arms))
    labels: dict[Arm, str] = {}
    for arm in arms:
        if (other := labels.setdefault(arm.changed(label=None), arm.label)) != arm.label and arm.block_size != 1:
            raise MtpError(f"the arms {other} and {arm.label} have the same settings; change or drop one")
    return arms


def block_text(block_size: int | None, policy: str) -> int | str:
    return "auto" if (block_size, policy) == (AUTO_BLOCK_SIZE, "auto") else block_size or "default"
