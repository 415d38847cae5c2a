"""Finds drafters, verifiers and depth policies by name: built in, or offered by an installed package."""

import difflib
import functools
import traceback
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, Literal

from mtp_kernels.errors import MtpError

from . import parameters, policies, pricing, relaxed, verifiers
from .contracts import DepthPolicy
from .drafters.draft_model import ModelDrafter
from .drafters.head import HeadDrafter
from .drafters.head_and_lookup import HeadAndLookupDrafter
from .drafters.itself import SelfDrafter
from .drafters.lookup import LookupDrafter
from .drafters.suffix import SuffixDrafter

Role = Literal["drafter", "verifier", "policy"]
ROLES: tuple[Role, ...] = ("drafter", "verifier", "policy")
_GROUPS = {"drafter": "mtp_bench.drafters", "verifier": "mtp_bench.verifiers", "policy": "mtp_bench.policies"}
_BUILT_IN: dict[str, dict[str, Any]] = {
    "drafter": {
        "head": HeadDrafter,
        "lookup": LookupDrafter,
        "head+lookup": HeadAndLookupDrafter,
        "model": ModelDrafter,
        "self": SelfDrafter,
        "suffix": SuffixDrafter,
    },
    "verifier": {
        "coupled": verifiers.coupled,
        "rejection": verifiers.rejection,
        "block": verifiers.block,
        "top_k": relaxed.top_k,
        "typical": relaxed.typical,
        "ratio": relaxed.ratio,
    },
    "policy": {"fixed": DepthPolicy, "auto": policies.AutoByBatch, "priced": pricing.Priced},
}


def is_built_in(role: Role, name: str) -> bool:
    return parameters.split(name)[0] in _BUILT_IN[role]


def name_of(choice: str | Callable[..., Any]) -> str:
    if isinstance(choice, functools.partial):
        return parameters.joined(name_of(choice.func), choice.keywords)
    return choice if isinstance(choice, str) else getattr(choice, "__name__", type(choice).__name__)


def known_name(role: Role, text: str) -> str:
    """The name as it was registered, and any parameters in their one spelling. This imports nothing."""
    name, values = parameters.split(text)
    return parameters.joined(_registered(role, name), values)


def _registered(role: Role, name: str) -> str:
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
    name, values = parameters.split(text := known_name(role, choice))
    found = _imported(role, name)
    positional = 3 if role == "verifier" else 1 + verifiers.declared(found, "takes_draft_model")
    return parameters.bound(found, text, positional) if values else found


def _imported(role: Role, name: str) -> Callable[..., Any]:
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
