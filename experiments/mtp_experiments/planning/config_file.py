"""Reads a sweep's settings from a YAML file and from flags, and says where one is wrong."""

import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from mtp import MtpError
from mtp.model import SPELLINGS, is_bundled
from mtp.speculation import registry
from mtp.speculation.registry import ROLES

from .config import FORMAT_VERSION, Siblings, SweepConfig
from .yaml_file import read_yaml

_FILES, _SOURCES = ("prompts", "out"), ("model", "head", "draft_model")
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
        return anchor(value, key in _FILES)

    return values | {
        key: [anchor_one(key, item) for item in value] if isinstance(value, list | tuple) else anchor_one(key, value)
        for key, value in values.items()
        if key in (*_FILES, *_SOURCES, "siblings")
    }


@dataclass
class _Origin:
    path: Path | None = None
    lines: Mapping[str, int] = field(default_factory=dict)

    def of(self, key: str) -> str:
        return f"{self.path}, line {self.lines[key]}: " if key in self.lines else ""


def _explain(error: ValidationError, origin: _Origin) -> MtpError:
    first = min(error.errors(include_input=False), key=lambda found: found["type"] != "extra_forbidden")
    keys = [part for part in first["loc"] if isinstance(part, str)]
    place = origin.of(keys[-1]) or origin.of(keys[0])
    if first["type"] == "extra_forbidden":
        known = list((Siblings if len(keys) > 1 else SweepConfig).model_fields)
        nearest = difflib.get_close_matches(keys[-1], known, 1)
        fix = f"did you mean {nearest[0]}?" if nearest else "the keys are listed in docs/sweeps.md"
        return MtpError(f"{place}unknown setting {keys[-1]!r:.60}; {fix}")
    if keys == ["format_version"]:
        return MtpError(f"{place}this release reads format_version {FORMAT_VERSION} only; update mtp-bench")
    return MtpError(f"{place}invalid {'.'.join(keys)}: {first['msg'].removeprefix('Value error, ').lower()}")


def _with_known_names(config: SweepConfig, origin: _Origin, plugins: Plugins) -> SweepConfig:
    """Checks the settings whose values are names, and spells each in one way."""

    def name_in(role: registry.Role) -> Callable[[str], str]:
        return lambda name: name if f"{role}:{name}" in plugins else registry.known_name(role, name)

    spellings: dict[str, Callable[[Any], Any]] = {role: name_in(role) for role in ROLES}
    spellings |= SPELLINGS
    changes = {}
    for key, check in spellings.items():
        try:
            changes[key] = tuple(None if value is None else check(value) for value in getattr(config, key))
        except MtpError as error:
            raise MtpError(f"{origin.of(key)}{error}") from None
    return cast(SweepConfig, config.model_copy(update=changes))


def take_plugins(settings: dict[str, Any]) -> Plugins:
    """Replaces classes and functions among the settings with their names."""
    plugins: Plugins = {}
    for role in (role for role in ROLES if role in settings):
        choices = list(settings[role]) if isinstance(settings[role], list | tuple) else [settings[role]]
        for at, choice in enumerate(choices):
            if callable(choice):
                stem = name = registry.name_of(choice)
                if f"{role}:{name}" in plugins or registry.is_built_in(role, name):
                    name = f"{stem}-{at + 1}"
                plugins[f"{role}:{name}"], choices[at] = choice, name
        settings[role] = None if choices == [None] else choices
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
    try:
        config = SweepConfig(**_anchored(values, path.parent if path else Path()) | _anchored(given, Path()))
    except ValidationError as error:
        raise _explain(error, origin) from None
    config = _with_known_names(config, origin, plugins or {})
    unpaired = any(not pair.float16 for pair in config.siblings or ()) and not config.derive_sibling
    drafters = set(config.drafter)
    conflicts = [
        ("siblings", config.model and config.siblings, "both model and siblings are set; keep one of them"),
        ("siblings", unpaired, "siblings names no float16 model; name one, or use --derive-sibling to make it"),
        (
            "dtype",
            any(config.dtype) and (config.siblings or config.derive_sibling),
            "dtype would make both siblings run alike; drop it, or name one model",
        ),
        (
            "drafter",
            "model" in drafters and not all(config.draft_model),
            "the drafter `model` needs a draft_model; name one",
        ),
        (
            "draft_model",
            any(config.draft_model) and not drafters & {None, "model"},
            "no arm would use draft_model; add `model` to the drafters",
        ),
        (
            "prompt_field",
            config.prompt_field and not any(config.prompts),
            "prompt_field names a field of a prompt file, and there is none; give one in prompts",
        ),
        (
            "record",
            config.record and any(config.temperature) and set(config.verifier) != {"coupled"},
            "only the coupled verifier's text can be replayed at other block sizes; drop record or the other verifiers",
        ),
        (
            "fresh_process",
            plugins and (config.fresh_process or config.scheduler),
            "another process cannot get a class from this one; offer it as an entry point, as docs/extending.md says",
        ),
    ]
    for key, present, message in conflicts:
        if present:
            raise MtpError(origin.of(key) + message)
    return config
