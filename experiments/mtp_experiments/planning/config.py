"""A sweep's config: the forms that each of its settings may take in YAML, and their JSON Schema."""

import functools
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    WithJsonSchema,
    create_model,
)

from mtp import MtpError
from mtp.settings import MAX_BLOCK_SIZE, MODEL, Setting

from ..axes import AXES, CATEGORIES, STUDY, TAGS
from .numbers import DECIMAL_COMMA, refuse_unclear_text, whole
from .server_addresses import Dialect, checked_name, checked_url, named_servers

FORMAT_VERSION = 1
MAX_ARMS, MAX_TRIALS = 1_000, 1_000_000
PLUGINS = ("drafter", "verifier", "policy")


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number, not true or false")
    return value


def _listed(value: Any) -> Any:
    values = value if isinstance(value, list | tuple | range) else [value]
    if not 1 <= len(values) <= MAX_ARMS:
        raise ValueError(f"give from 1 to {MAX_ARMS:,} values")
    return values


def _split(value: Any, kind: type = str) -> Any:
    """As `_listed`, but `2, 3` is two values."""
    words: list[Any] = []
    for item in _listed(value):
        if isinstance(item, str):
            refuse_unclear_text(item, kind)
        words += item.strip("[] ").replace(",", " ").split() if isinstance(item, str) else [item]
        if len(words) > MAX_ARMS:
            break
    return _listed(words)


def _sizes(value: Any) -> Any:
    """As `_split`, but `2 GB` is one value."""
    sizes = [re.sub(r"(?i)(?<=\d) +(?=[kmgt]i?b?\b)", "", v) if isinstance(v, str) else v for v in _listed(value)]
    if any(isinstance(size, str) and re.fullmatch(r"(?i)\d+,\d[kmgt]i?b?", size.strip()) for size in sizes):
        raise ValueError(DECIMAL_COMMA)
    return _split(sizes, int)


def _cache(value: Any) -> Any:
    return (
        None
        if value is False or (isinstance(value, str) and value.lower() in ("none", "null", "off"))
        else _not_a_switch(value)
    )


Text = Annotated[str, Field(min_length=1)]


def _number_or_word(setting: Setting) -> Any:
    def parsed(value: Any) -> Any:
        if isinstance(value, list | tuple | dict | set):  # which aliases can make too large to print
            raise ValueError("it must be a value, or a plain list of values")
        try:
            return setting.parsed(str(_not_a_switch(value)).removesuffix(".0"))
        except MtpError:
            raise ValueError(f"it must be {setting.allowed}") from None

    number = {"type": "integer", "minimum": setting.least, "maximum": setting.most}
    schema = WithJsonSchema({"anyOf": [number, *({"const": word} for word in setting.words)]})
    return Annotated[int | str, BeforeValidator(parsed), schema]


def _value(setting: Setting) -> Any:
    """The type of one of its values."""
    if setting.words:
        return _number_or_word(setting)
    kind: Any = Text if setting.kind is str else setting.kind
    if setting.kind in (int, float):
        bounds = Field() if setting.least is None else Field(ge=setting.least, le=setting.most or 2**31)
        kind = Annotated[kind, bounds, BeforeValidator(_not_a_switch)]
        kind = Annotated[kind, BeforeValidator(whole)] if setting.kind is int else kind
    return kind | None if setting.nullable else kind


def _values(kind: Any, listed: Any = _listed) -> Any:
    return Annotated[tuple[kind, ...], BeforeValidator(listed)]


def _axis(setting: Setting) -> tuple[Any, Any]:
    kind = _values(_value(setting), _listed if setting.metavar else functools.partial(_split, kind=setting.kind))
    if setting.name == "expert_cache":
        kind = _values(Annotated[int | Text | None, BeforeValidator(_cache)], _sizes)
    if setting.words:  # its default depends on the model, so it is left out whole or not at all
        return kind | None, Field(None, description=setting.help)
    return kind, Field((setting.default,), description=setting.help)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class Siblings(_Strict):
    bfloat16: Text
    float16: Text | None = None


_Url = Annotated[str, AfterValidator(checked_url)]
_Block = Annotated[int, Field(ge=1, le=MAX_BLOCK_SIZE), BeforeValidator(_not_a_switch)]


class Server(_Strict):
    """An engine behind OpenAI's routes."""

    name: Annotated[str, AfterValidator(checked_name)]
    url: _Url | None = Field(None, description="Of a server that takes the depth with each request.")
    urls: dict[_Block, _Url] | None = Field(None, description="By block size, where that is set at the start.")
    dialect: Dialect | None = Field(None, description="Default: found from the server's answers.")
    model: Text | None = Field(None, description="For requests. Default: the first that the server lists.")
    against: Text | None = Field(None, description="The server to compare with. Default: the sweep's first engine.")
    note: Text | None = Field(None, description="For reports, such as how it was built and started.")
    lossy: bool = Field(False, description="It accepts drafts by a lossy rule.")
    extra: dict[str, bool | int | float | str] = Field({}, description="More fields for each request.")


class Pin(_Strict):
    """What is opened for a prompt file or a hub id, so that a saved config repeats its run anywhere."""

    source: Text
    to: Text


_of_arms: dict[str, Any] = {
    "model": (_values(Text) | None, Field(None, description=f"{MODEL.help} Default: {MODEL.default}.")),
    **{name: _axis(setting) for name, setting in AXES.items()},
}
NamedArm: Any = create_model(
    "NamedArm", __base__=_Strict, name=(Annotated[Text, Field(max_length=80)], ...), **_of_arms
)
_fields: dict[str, Any] = {
    "format_version": (Annotated[Literal[1], BeforeValidator(lambda value: 1 if value == "1" else value)], 1),
    "model": _of_arms["model"],
    "siblings": (
        _values(Siblings) | None,
        Field(None, description="A BF16 model and its FP16 cast, in place of `model`."),
    ),
    **_of_arms,
    "arms": (_values(NamedArm) | None, Field(None, description="Named settings, each crossed with the other axes.")),
    "servers": (_values(Server, named_servers) | None, Field(None, description="Outside engines, as arms.")),
    "categories": (_values(Text) | None, Field(None, description=f"{CATEGORIES.help} This is not an axis.")),
    **{name: (_value(setting), Field(setting.default, description=setting.help)) for name, setting in STUDY.items()},
    "tags": (_values(Text, _split) | None, Field(None, description=TAGS.help)),
    "pinned": (_values(Pin) | None, Field(None, description="Written by a run: its prompts' copies and hub commits.")),
}
if TYPE_CHECKING:
    _Settings = Any
else:
    _Settings = create_model("Settings", __base__=_Strict, **_fields)


class SweepConfig(_Settings):  # type: ignore[misc]
    """A sweep for mtp-bench. A setting that takes a list is an axis."""

    def as_written(self) -> dict[str, Any]:
        """Its settings, with no list around a single value."""

        def unwrapped(values: dict[str, Any]) -> dict[str, Any]:
            return {key: v[0] if isinstance(v, list) and len(v) == 1 else v for key, v in values.items()}

        arms = [unwrapped(arm.model_dump(mode="json", exclude_unset=True)) for arm in self.arms or ()]
        servers = [server.model_dump(exclude_defaults=True) for server in self.servers or ()]
        return unwrapped(self.model_dump(mode="json")) | {"arms": arms or None, "servers": servers or None}

    @property
    def parts(self) -> list[tuple[str | None, "SweepConfig"]]:
        """The config of each named arm, or else just this one; none if only servers run."""
        if not self.arms:
            return [] if self.servers and not (self.model or self.siblings) else [(None, self)]
        parts: list[tuple[str | None, SweepConfig]] = []
        for arm in self.arms:
            own = {key: getattr(arm, key) for key in arm.model_fields_set - {"name"}}
            parts.append((arm.name, self.model_copy(update=own | ({"siblings": None} if arm.model else {}))))
        return parts

    def pin(self, source: Any) -> Any:
        """What to open for a model, a head or a prompt file."""
        return next((pin.to for pin in self.pinned or () if pin.source == source), source)


def json_schema() -> dict[str, Any]:
    """The config's schema, for editors. It has the plain forms: no numbers in quotes, and keys in lower case."""
    schema = TypeAdapter(SweepConfig).json_schema()
    plugin = {"type": "object", "required": ["name"], "description": "A name, and parameters, which may be lists."}
    for properties in (schema["properties"], schema["$defs"]["NamedArm"]["properties"]):
        for name, described in properties.items():
            forms = described.get("anyOf") or [{k: v for k, v in described.items() if k not in ("default", "title")}]
            if lists := [form for form in forms if form.get("type") == "array"]:
                one = {"anyOf": [lists[0]["items"], plugin]} if name in PLUGINS else lists[0]["items"]
                many = {"type": "array", "items": one, "minItems": 1, "maxItems": MAX_ARMS}
                by_name = [{"type": "object"}] * (name == "servers")
                forms = [one, many, *by_name, {"type": "null"}]
                properties[name] = {"description": described["description"], "anyOf": forms}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
