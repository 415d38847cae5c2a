"""Finds drafters, verifiers and depth policies by name: built in, or offered by an installed package."""

import difflib
import traceback
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, Literal

from mtp_kernels.errors import MtpError

from . import policies, verifiers
from .contracts import DepthPolicy
from .drafters.draft_model import ModelDrafter
from .drafters.head import HeadDrafter
from .drafters.head_and_lookup import HeadAndLookupDrafter
from .drafters.lookup import LookupDrafter

Role = Literal["drafter", "verifier", "policy"]
ROLES: tuple[Role, ...] = ("drafter", "verifier", "policy")
_GROUPS = {"drafter": "mtp_bench.drafters", "verifier": "mtp_bench.verifiers", "policy": "mtp_bench.policies"}
_BUILT_IN: dict[str, dict[str, Any]] = {
    "drafter": {
        "head": HeadDrafter,
        "lookup": LookupDrafter,
        "head+lookup": HeadAndLookupDrafter,
        "model": ModelDrafter,
    },
    "verifier": {"coupled": verifiers.coupled, "rejection": verifiers.rejection, "block": verifiers.block},
    "policy": {"fixed": DepthPolicy, "auto": policies.Auto},
}


def is_built_in(role: Role, name: str) -> bool:
    return name in _BUILT_IN[role]


def name_of(choice: str | Callable[..., Any]) -> str:
    return choice if isinstance(choice, str) else getattr(choice, "__name__", type(choice).__name__)


def known_name(role: Role, name: str) -> str:
    """The name as it was registered. This imports nothing."""
    if name.lower() in _BUILT_IN[role]:
        return name.lower()
    names = {known.lower(): known for known in (*_BUILT_IN[role], *sorted(entry_points(group=_GROUPS[role]).names))}
    if name.lower() not in names:
        nearest = difflib.get_close_matches(name.lower(), names, 1)
        fix = f"did you mean {names[nearest[0]]}?" if nearest else f"use one of {', '.join(names.values())}"
        raise MtpError(f"no installed package offers the {role} {name!r:.60}; {fix}")
    return names[name.lower()]


def find(role: Role, choice: str | Callable[..., Any]) -> Callable[..., Any]:
    if callable(choice):
        return choice
    if not isinstance(choice, str):
        raise MtpError(f"the {role} must be a name, a class or a function, not {choice!r:.60}")
    name = known_name(role, choice)
    found: Callable[..., Any] | None = _BUILT_IN[role].get(name)
    if found:
        return found
    offer = entry_points(group=_GROUPS[role])[name]
    try:
        offered: object = offer.load()
    except Exception as error:  # another package's import can fail in any way
        last = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {error}; {last.filename}, line {last.lineno}"
        raise MtpError(f"cannot import the {role} {name} from {offer.value} ({cause}); repair its package") from error
    if not callable(offered):
        raise MtpError(f"the {role} {name} is {offer.value}, which is no class or function; repair its package")
    return offered
