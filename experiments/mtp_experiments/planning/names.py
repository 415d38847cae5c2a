"""What a sweep's arms are called."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

from ..axes import ARM_SETTINGS
from .arms import DEPTH, DRAFTING, SERVERS_DRAFTER, SOURCES, Arm, block_text

LOSSY = "lossy"
_PATHS = ("original", "prompts", *SOURCES)
_TITLES = {"kv_type": "KV", "tree_nodes": "tree"}


def _part(key: str, value: Any) -> str:
    if value is None:
        return ""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    text = text.removesuffix(".0") if isinstance(value, float) else text
    return text if key in ("original", "backend", "drafter") else f"{_TITLES.get(key, key).replace('_', ' ')} {text}"


class _Differences:
    """Describes an arm by what varies in its group."""

    def __init__(self, arms: Sequence[Arm], title: str | None, is_lossy: Callable[[Arm], bool]) -> None:
        self._title, drafting = title, [arm for arm in arms if arm.block_size != 1]
        self._has_dtype = not title or len({arm.dtype for arm in arms}) > 1
        self._shown: dict[str, dict[Any, str]] = {}
        for key in (key for key in ARM_SETTINGS if key not in ("model", "cast", "dtype", "label", *DEPTH)):
            values = {getattr(arm, key) for arm in (drafting if key in DRAFTING else arms)}
            short = {value: PurePath(value).name if key in _PATHS and value else value for value in values}
            is_notable = (
                (key == "drafter" and not values <= {"head", SERVERS_DRAFTER})
                or (
                    key == "verifier"
                    and any(is_lossy(arm.changed(expert_budget=None)) or ":" in arm.verifier for arm in drafting)
                )
                or key in ("tree_nodes", "expert_budget")
            )
            if len(values) > 1 or (is_notable and not title):
                distinct = len(set(short.values())) == len(values)
                self._shown[key] = {value: _part(key, short[value] if distinct else value) for value in values}
        # Two FP16 casts of one original, or two originals of one cast, differ in nothing else.
        casts = {(arm.original, arm.dtype, arm.model) for arm in arms}
        self._has_model = len(casts) > len({cast[:2] for cast in casts})

    def __call__(self, arm: Arm) -> list[str | None]:
        skipped = DRAFTING if arm.drafter is None else ()
        parts = [shown.get(getattr(arm, key)) for key, shown in self._shown.items() if key not in skipped]
        return [*[arm.dtype] * self._has_dtype, self._title, *[arm.model] * self._has_model, *parts]


class Names:
    """Calls an arm by its name in the config or its dtype, by whatever else varies, and by its block size."""

    def __init__(self, arms: Sequence[Arm], is_lossy: Callable[[Arm], bool] = lambda arm: False) -> None:
        """Takes the arms as they were asked for, with the labels of the plain ones."""
        self._is_lossy = is_lossy
        sharing: dict[Arm, set[str | None]] = defaultdict(set)
        groups: dict[tuple[Any, Any], list[Arm]] = defaultdict(list)
        for arm in arms:
            sharing[arm.baseline].add(arm.label)
            groups[arm.server, arm.label].append(arm)
        # A baseline has its arms' label, unless it is shared. A named arm that is plain lends it its own.
        self._labels = {plain: some.pop() for plain, some in sharing.items() if len(some) == 1}
        self._labels |= {arm.baseline: arm.label for arm in reversed(arms) if arm.block_size == 1}
        groups[None, None] += [plain for plain in sharing if plain not in self._labels]
        self._groups = {key: _Differences(some, key[0] or key[1], is_lossy) for key, some in groups.items()}

    def family(self, arm: Arm) -> str:
        label = self._labels.get(arm.baseline) if arm.block_size == 1 else arm.label
        return ", ".join(filter(None, [*self._groups[arm.server, label](arm), LOSSY * self._is_lossy(arm)]))

    def __call__(self, arm: Arm) -> str:
        block = block_text(arm.block_size, arm.policy)
        parts = [self.family(arm), f"block {block}", arm.policy not in ("fixed", block) and arm.policy]
        parts += [arm.min_confidence > 0 and f"confidence {arm.min_confidence}", arm.control and "control"]
        return ", ".join(part for part in parts if part)
