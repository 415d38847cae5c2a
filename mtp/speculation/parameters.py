"""A plug-in's parameters, which follow its name as in `typical:epsilon=0.2:delta=0.5`."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from mtp_kernels.errors import MtpError

from ..settings import Setting

_WORDS = {"true": True, "false": False, "none": None}


def _value(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := kind(text)):
                return number
    return _WORDS.get(text.lower(), text)


def split(text: str) -> tuple[str, dict[str, Any]]:
    """The name, and the parameters."""
    name, *given = (part.strip() for part in text.split(":"))
    pairs = [[side.strip() for side in part.split("=", 1)] for part in given]
    if any(len(pair) != 2 or not pair[0].isidentifier() or not pair[1] for pair in pairs):
        raise MtpError(f"cannot read {text!r:.60}; give a plug-in's parameters as name:key=value:key=value")
    if len(values := {key: _value(value) for key, value in pairs}) < len(pairs):
        raise MtpError(f"{text!r:.60} gives a parameter twice; keep one")
    return name, values


def joined(name: str, values: Mapping[str, Any]) -> str:
    """The one spelling of a plug-in with those parameters."""
    words = {key: str(v).lower() if isinstance(v, bool | None) else str(v) for key, v in sorted(values.items())}
    return ":".join([name, *(f"{key}={word}" for key, word in words.items())])


def _checked(name: str, parameter: inspect.Parameter, value: Any) -> Any:
    """The value, if it is within the bounds of the parameter's `Setting`, or else of the same kind as its default."""
    called = f"{name}'s {parameter.name}"
    match get_args(parameter.annotation):
        case (kind, Setting() as setting):
            return replace(setting, name=called, kind=kind).checked(value)
    kind = type(parameter.default)
    if kind is str:
        return str(value)
    if kind in (bool, int, float) and type(value) not in (kind, *[int] * (kind is float)):
        raise MtpError(f"{called} must be like its default, {parameter.default}, not {value!r:.40}")
    return value


@functools.cache  # so that equal requests name one plug-in, and share what it has learnt
def bound(plugin: Callable[..., Any], text: str, positional: int) -> Callable[..., Any]:
    """The plug-in with the parameters in `text`. The loop gives it its first `positional` arguments."""
    name, values = split(text)
    taken = enumerate(inspect.signature(plugin).parameters.values())
    own = [each for at, each in taken if at >= positional or each.kind >= each.KEYWORD_ONLY]
    named = {each.name: each for each in own if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    for key, value in values.items():
        if key in named:
            values[key] = _checked(name, named[key], value)
        elif not any(each.kind is each.VAR_KEYWORD for each in own):
            fix = f"use {', '.join(named)}" if named else "it takes none"
            raise MtpError(f"{name} has no parameter {key!r:.40}; {fix}")
    return functools.partial(plugin, **values)
