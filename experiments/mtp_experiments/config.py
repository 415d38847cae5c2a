"""A sweep's settings, from a YAML file and from flags."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from mtp import MtpError
from mtp.generation import MAX_BLOCK_SIZE
from mtp_runtime.files import read_text

FORMAT_VERSION = 1
_MAX_BYTES = 2**20


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number, not true or false")
    return value


Count = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Siblings(_Strict):
    bfloat16: str
    float16: str | None = None


class SweepConfig(_Strict):
    format_version: Literal[1] = 1
    model: str | None = None  # the demo, unless there are siblings
    siblings: Siblings | None = None
    derive_sibling: bool = False
    head: str | None = None
    head_norms: str = "auto"
    head_wiring: str = "auto"
    block_size: tuple[Annotated[Count, Field(le=MAX_BLOCK_SIZE)], ...] | None = None
    prompts: str | None = None
    max_tokens: Count = 96
    repeats: Annotated[Count, Field(le=10_000)] = 1
    raw: bool = False
    thinking: bool | None = None
    ignore_eos: bool = False
    backend: str | None = None
    dtype: str | None = None
    threads: Count | None = None
    quantize_activations: bool = True
    cheap_drafts: bool = True
    seed: int = 0
    out: str | None = None

    @field_validator("block_size", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        if isinstance(value, str):
            return value.replace(",", " ").split()
        return [value] if isinstance(value, int | float) else value


class _Loader(yaml.SafeLoader):
    """Folds the case of keys, refuses repeated ones, and notes each one's line."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.lines: dict[str, int] = {}

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Leaves `<<` as an unknown key: merging is how a small file expands into a huge one."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        values = {}
        for key_node, value_node in node.value:
            key = key_node.value.lower().replace("-", "_") if isinstance(key_node, yaml.ScalarNode) else None
            if key is None or key in values:
                problem = f"{key} is set twice" if key else "a key must be a plain name"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
            self.lines[key] = key_node.start_mark.line + 1
            values[key] = self.construct_object(value_node, deep)
        return values


def _read(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    try:
        loader = _Loader(read_text(path, _MAX_BYTES))
        values = loader.get_single_data()
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        raise MtpError(f"{place}: {getattr(error, 'problem', error)}; correct the YAML") from error
    if not isinstance(values, dict | None):
        raise MtpError(f"{path} should hold settings such as `block_size: [2, 3]`; see the files in configs/")
    return {
        key: value for key, value in (values or {}).items() if value is not None or key not in SweepConfig.model_fields
    }, loader.lines


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Makes paths absolute. A model that is not in `folder` is left alone, as it may be a hub id."""

    def anchor(key: str, value: Any) -> Any:
        if not isinstance(value, str) or (value == "demo" and key not in ("prompts", "out")):
            return value
        path = os.path.normpath(folder.absolute() / os.path.expanduser(value))  # noqa: PTH111 - it never raises
        return path if key in ("prompts", "out") or (value and os.path.lexists(path)) else value

    anchored = values | {key: anchor(key, values[key]) for key in ("model", "head", "prompts", "out") if key in values}
    if isinstance(values.get("siblings"), dict):
        anchored["siblings"] = {key: anchor(key, value) for key, value in values["siblings"].items()}
    return anchored


def _explain(error: ValidationError, path: Path | None, lines: Mapping[str, int]) -> MtpError:
    first = min(error.errors(include_input=False), key=lambda found: found["type"] != "extra_forbidden")
    keys = [part for part in first["loc"] if isinstance(part, str)]
    place = f"{path}, line {lines[keys[-1]]}: " if keys[-1] in lines else ""
    if first["type"] == "extra_forbidden":
        known = list((Siblings if len(keys) > 1 else SweepConfig).model_fields)
        nearest = difflib.get_close_matches(keys[-1], known, 1)
        fix = f"did you mean {nearest[0]}?" if nearest else f"use one of {', '.join(known)}"
        return MtpError(f"{place}unknown setting {keys[-1]!r}; {fix}")
    if keys == ["format_version"]:
        return MtpError(f"{place}this release reads format_version {FORMAT_VERSION} only; update mtp-bench")
    return MtpError(f"{place}invalid {'.'.join(keys)}: {first['msg'].removeprefix('Value error, ').lower()}")


def load_config(path: Path | None, overrides: Mapping[str, Any]) -> SweepConfig:
    """Overrides that are None are ignored. Paths are relative to the file, or to here in an override."""
    values, lines = _read(path) if path else ({}, {})
    given = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in overrides.items() if v is not None}
    if given.keys() & {"model", "siblings"}:
        values = {key: value for key, value in values.items() if key not in ("model", "siblings")}
    try:
        config = SweepConfig(**_anchored(values, path.parent if path else Path()) | _anchored(given, Path()))
    except ValidationError as error:
        raise _explain(error, path, {key: line for key, line in lines.items() if key not in given}) from None
    if config.model is not None and config.siblings:
        raise MtpError("both model and siblings are set; keep one of them")
    if config.siblings and not (config.siblings.float16 or config.derive_sibling):
        raise MtpError("siblings names no float16 model; name one, or use --derive-sibling to make it")
    if config.dtype and (config.siblings or config.derive_sibling):
        raise MtpError("dtype would make both siblings run alike; drop it, or name one model")
    return config
