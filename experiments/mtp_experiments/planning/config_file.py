"""Reads a sweep's settings from a YAML file and from flags, and says where one is wrong."""

import difflib
import functools
import itertools
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mtp import MtpError
from mtp.model import SPELLINGS, is_bundled
from mtp.speculation import parameters, registry
from mtp.speculation.registry import ROLES

from .config import FORMAT_VERSION, MAX_ARMS, NamedArm, Pin, Server, Siblings, SweepConfig
from .conflicts import conflicts
from .yaml_file import read_yaml

_FILES, _SOURCES = ("prompts", "out"), ("model", "head", "mmproj", "draft_model", "draft_head")
_NESTED = {"siblings": Siblings, "arms": NamedArm, "servers": Server, "pinned": Pin}
SCORE = "score:given"  # where a scoring function is among the plug-ins
Plugins = dict[str, Callable[..., Any]]  # drafters, verifiers and policies given from Python, by "role:name"


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Makes paths absolute. A model that is not in `folder` is left alone, as it may be a hub id."""

    def anchor(value: Any, is_file: bool = False) -> Any:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(value, str) or not value or "\0" in value or (is_bundled(value) and not is_file):
            return value
        path = os.path.normpath(folder.absolute() / os.path.expanduser(value))  # noqa: PTH111 - it never raises
        if is_file or os.path.lexists(path):
            return path
        return value.lower() if is_bundled(value.lower()) else value

    def anchor_one(key: str, value: Any) -> Any:
        if key == "siblings" and isinstance(value, dict):
            return {dtype: anchor(model) for dtype, model in list(value.items())[:8]}
        if key == "pinned":
            return value | {"to": anchor(value.get("to"))} if isinstance(value, dict) else value
        return anchor(value, key in _FILES)

    return values | {
        key: [anchor_one(key, item) for item in value] if isinstance(value, list | tuple) else anchor_one(key, value)
        for key, value in values.items()
        if key in (*_FILES, *_SOURCES, "siblings", "pinned")
    }


def _grid(role: str, given: Any) -> list[Any]:
    """A plug-in for each combination of a mapping's parameters."""
    if not isinstance(given, Mapping):
        return [given]
    axes = {key: list(v) if isinstance(v, list | tuple | range) else [v] for key, v in given.items() if key != "name"}
    name, values = given.get("name"), [value for axis in axes.values() for value in axis]
    if not (isinstance(name, str) or callable(name)):
        raise MtpError(f"a {role} with parameters needs its name, as in {{name: NAME, KEY: [2, 3]}}")
    if not all(isinstance(value, int | float | str | None) and ":" not in str(value) for value in values):
        raise MtpError(f"a {role}'s parameter is a number, a word without a colon, or a list of those")
    if not 1 <= math.prod(map(len, axes.values())) <= MAX_ARMS:
        raise MtpError(f"a {role}'s parameters must make from 1 to {MAX_ARMS:,} arms; change their lists")
    chosen = (dict(zip(axes, some, strict=True)) for some in itertools.product(*axes.values()))
    return [parameters.joined(name, own) if isinstance(name, str) else functools.partial(name, **own) for own in chosen]


def _choices(role: str, given: Any) -> list[Any]:
    listed = given if isinstance(given, list | tuple) else [given]
    grids = (each for item in listed for each in _grid(role, item))
    return list(itertools.islice(grids, MAX_ARMS + 1))


def _in_each_arm(values: dict[str, Any], change: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
    """The settings, changed at the top and in each named arm."""
    arms = values.get("arms")
    arms = [arms] if isinstance(arms, dict) else arms
    if not isinstance(arms, list | tuple) or len(arms) > MAX_ARMS:
        return change(values)
    return change(values) | {"arms": [change(arm) if isinstance(arm, dict) else arm for arm in arms]}


def _prepared(values: dict[str, Any], folder: Path, origin: "_Origin") -> dict[str, Any]:
    """The settings with absolute paths, and with each plug-in's parameters spelt out."""

    def prepare(own: dict[str, Any]) -> dict[str, Any]:
        own = _anchored(own, folder)
        for role in (role for role in ROLES if own.get(role) is not None):
            try:
                own[role] = _choices(role, own[role])
            except MtpError as error:
                raise MtpError(f"{origin.of(role)}{error}") from None
        return own

    return _in_each_arm(values, prepare)


@dataclass
class _Origin:
    path: Path | None = None
    lines: Mapping[str, int] = field(default_factory=dict)

    def of(self, key: str) -> str:
        return f"{self.path}, line {self.lines[key]}: " if key in self.lines else ""


def _explain(error: ValidationError, origin: _Origin) -> MtpError:
    first = min(error.errors(include_input=False), key=lambda found: found["type"] != "extra_forbidden")
    keys = [part for part in first["loc"] if isinstance(part, str)]
    place = origin.of(keys[0]) if keys[0] in ("arms", "servers") else origin.of(keys[-1]) or origin.of(keys[0])
    if first["type"] == "extra_forbidden":
        known = list((_NESTED[keys[0]] if len(keys) > 1 else SweepConfig).model_fields)
        nearest = difflib.get_close_matches(keys[-1], known, 1)
        fix = f"did you mean {nearest[0]}?" if nearest else "the keys are listed in docs/sweeps.md"
        return MtpError(f"{place}unknown setting {keys[-1]!r:.60}; {fix}")
    if keys == ["format_version"]:
        return MtpError(f"{place}this release reads format_version {FORMAT_VERSION} only; update mtp-bench")
    problem = first["msg"].removeprefix("Value error, ") if first["type"] == "value_error" else first["msg"].lower()
    return MtpError(f"{place}invalid {'.'.join(keys)}: {problem}")


def _with_known_names(config: Any, origin: _Origin, plugins: Plugins) -> Any:
    """Checks the settings whose values are names, and spells each in one way."""

    def name_in(role: registry.Role) -> Callable[[str], str]:
        return lambda name: name if f"{role}:{name}" in plugins else registry.known_name(role, name)

    spellings: dict[str, Callable[[Any], Any]] = {role: name_in(role) for role in ROLES}
    spellings |= SPELLINGS
    changes = {}
    for key in (key for key in spellings if key in config.model_fields_set):
        check = spellings[key]
        try:
            changes[key] = tuple(None if value is None else check(value) for value in getattr(config, key))
        except MtpError as error:
            raise MtpError(f"{origin.of(key)}{error}") from None
    if arms := getattr(config, "arms", None):
        changes["arms"] = tuple(_with_known_names(arm, origin, plugins) for arm in arms)
    return config.model_copy(update=changes)


def take_plugins(settings: dict[str, Any]) -> Plugins:
    """Replaces classes and functions among the settings with their names."""
    plugins: Plugins = {}

    def named(role: registry.Role, choice: Any, at: int) -> Any:
        if not callable(choice):
            return choice
        name = stem = registry.name_of(choice)
        while registry.is_built_in(role, name) or plugins.setdefault(f"{role}:{name}", choice) is not choice:
            name = stem.replace(":", f"-{(at := at + 1)}:", 1) if ":" in stem else f"{stem}-{(at := at + 1)}"
        return name

    def take(own: dict[str, Any]) -> dict[str, Any]:
        given = {role: _choices(role, own[role]) for role in ROLES if own.get(role) is not None}
        return own | {role: [named(role, each, at) for at, each in enumerate(some)] for role, some in given.items()}

    settings |= _in_each_arm(settings, take)
    if callable(score := settings.get("score")):
        plugins[SCORE], settings["score"] = score, registry.name_of(score)
    return plugins


def _plain(value: Any) -> Any:
    """The value as plain Python, if it is from NumPy, pandas or a set."""
    return value.tolist() if hasattr(value, "tolist") else sorted(value) if isinstance(value, set) else value


def load_config(path: Path | None, overrides: Mapping[str, Any], plugins: Plugins | None = None) -> SweepConfig:
    """A file's config, with the overrides that are not None. Paths are relative to the file, or to here in those."""
    values, lines = read_yaml(path) if path else ({}, {})
    given = {key: _plain(value) for key, value in overrides.items() if value is not None}
    if given.keys() & {"model", "siblings"}:
        values = {key: value for key, value in values.items() if key not in ("model", "siblings")}
    origin = _Origin(path, {key: line for key, line in lines.items() if key not in given})
    values, given = _prepared(values, path.parent if path else Path(), origin), _prepared(given, Path(), origin)
    try:
        config: SweepConfig = _with_known_names(SweepConfig(**values | given), origin, plugins or {})
    except ValidationError as error:
        raise _explain(error, origin) from None
    if config.pinned and "pinned" not in given:  # what a flag names is opened as it is today
        named = {source for key in ("prompts", *_SOURCES) if key in given for source in getattr(config, key)}
        config = config.model_copy(update={"pinned": tuple(p for p in config.pinned if p.source not in named) or None})
    for key, message in conflicts(config, {key for key in plugins or () if key != SCORE}, SCORE in (plugins or ())):
        raise MtpError(origin.of(key) + message)
    return config
