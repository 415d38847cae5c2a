"""A config's YAML, read as its author meant it where YAML's own rules would surprise them."""

import re
from pathlib import Path
from typing import Any, NoReturn

import yaml

from mtp import MtpError
from mtp.prompt_files.text import decoded, unpacked
from mtp_runtime.files import unfenced

from ..axes import AXES, STUDY
from .config import SweepConfig
from .numbers import DECIMAL_COMMA, is_decimal_comma, refuse_unclear_list

MAX_BYTES, _MOST_KEYS = 2**16, 256
_PASTED_SPACES = re.compile(r"(^[ \xa0]*-?|[:,])[ \xa0]+", re.MULTILINE)  # web pages give no-break ones
_TAG = "tag:yaml.org,2002:"
# YAML has 010 for 8 and 1:30 for 90, and 16.000 may be meant as 16000. The setting's own type judges such text.
_NOT_YAMLS_NUMBER = re.compile(r"[-+]?0[\d_]+|.*:.*|[1-9]\d{0,2}\.000")
_NAMES = {"model", "bfloat16", "float16", "categories", "tags", "note", "against"}
_NAMES |= {name for name, setting in (AXES | STUDY).items() if setting.kind is str and name != "expert_cache"}


def _refuse(problem: object, node: yaml.Node) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=str(problem), problem_mark=node.start_mark)


class _Loader(yaml.SafeLoader):
    """Folds the case of keys, refuses repeated ones, and notes each one's line."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text = text
        self._lines: dict[yaml.Node, dict[str, int]] = {}  # of each mapping's keys, and of the keys below those
        self._merged: set[yaml.Node] = set()

    def _scalar(self, key: str, node: yaml.Node) -> Any:
        kind = node.tag.removeprefix(_TAG)
        is_number = kind in ("int", "float")
        if isinstance(node, yaml.ScalarNode) and (is_number or kind in ("bool", "timestamp")):
            is_name = key in _NAMES and (kind != "bool" or key == "categories")  # such as 1.10, 2025-01-31 or `no`
            if is_name or (is_number and _NOT_YAMLS_NUMBER.fullmatch(node.value)):
                return node.value
        return self.construct_object(node, deep=True)

    def _value(self, key: str, node: yaml.Node) -> Any:
        is_list = isinstance(node, yaml.SequenceNode)
        if (setting := AXES.get(key)) and setting.kind in (int, float):
            try:
                if isinstance(node, yaml.SequenceNode) and node.flow_style:
                    refuse_unclear_list(self._text[node.start_mark.index : node.end_mark.index], setting.kind)
                texts = (item.value for item in (node.value if is_list else [node]) if isinstance(item.value, str))
                if setting.kind is float and any(map(is_decimal_comma, set(texts))):
                    raise ValueError(DECIMAL_COMMA)
            except ValueError as error:
                _refuse(f"invalid {key}: {error}", node)
        if key == "servers" and isinstance(node, yaml.MappingNode):  # its keys are names, which keep their spelling
            pairs = [(str(name.value), self.construct_object(own, deep=True)) for name, own in node.value]
            if len(dict(pairs)) < len(pairs):
                _refuse("two servers have one name; rename one", node)
            return dict(pairs)
        if is_list and key in SweepConfig.model_fields and node.tag == f"{_TAG}seq" and len(node.value) <= 1000:
            return [self._scalar(key, item) for item in node.value]
        return self._scalar(key, node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """`<<` merges finished mappings. PyYAML merges their nodes, whose number can double at each step."""
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        values: dict[str, Any] = {}
        lines: dict[str, int] = {}
        if not isinstance(node, yaml.MappingNode):
            _refuse("that tag needs keys and values", node)
        for key_node, value_node in node.value:
            if key_node.tag != f"{_TAG}merge":
                key = key_node.value.lower().replace("-", "_") if isinstance(key_node, yaml.ScalarNode) else None
                if key is None or key in own:
                    _refuse(f"{key} is set twice" if key else "a key must be a plain name", key_node)
                own[key] = key_node, value_node
                continue
            for source in reversed(value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]):
                if not isinstance(merged := self.construct_object(source, deep=True), dict):
                    _refuse("`<<` takes a mapping, or a list of them", source)
                self._merged.add(source)
                values |= merged
                lines |= self._lines.get(source, {})
                if len(lines) > _MOST_KEYS:
                    _refuse(f"`<<` merges over {_MOST_KEYS} keys", key_node)
        for key, (key_node, value_node) in own.items():
            if key not in SweepConfig.model_fields and value_node in self._merged:
                continue  # it is there only to be merged
            values[key], lines[key] = self._value(key, value_node), key_node.start_mark.line + 1
            for pair in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                lines |= self._lines.get(pair, {}) if key == "siblings" and len(lines) <= _MOST_KEYS else {}
        self._lines[node] = lines
        return values

    def settings(self) -> tuple[Any, dict[str, int]]:
        if (root := self.get_single_node()) is None:
            return {}, {}
        values, lines = self.construct_document(root), self._lines.get(root, {})
        for key_node, value_node in root.value if isinstance(values, dict) else ():
            key = str(key_node.value).lower().replace("-", "_")
            if key not in SweepConfig.model_fields and value_node in self._merged:  # by a mapping further down
                values.pop(key, None)
        return values, lines


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """The file's settings that have a value, and the line of each."""
    text = unfenced(decoded(unpacked(path, MAX_BYTES)[1], path))
    try:
        values, lines = _Loader(_PASTED_SPACES.sub(lambda found: found[0].replace("\xa0", " "), text)).settings()
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:  # as from `!!bool x`
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = str(getattr(error, "problem", error))
        raise MtpError(f"{place}: {problem}" + "; correct the YAML" * ("; " not in problem)) from error
    if not isinstance(values, dict | None):
        raise MtpError(f"{path} should hold settings such as `block_size: [2, 3]`; see the files in configs/")
    known = SweepConfig.model_fields
    return {key: value for key, value in (values or {}).items() if value is not None or key not in known}, lines
