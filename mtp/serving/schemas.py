"""What a request's body may hold. A field that would change the answer is either honoured or refused."""

from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model

from mtp_kernels.errors import MtpError
from mtp_runtime.vision.images import is_data_url
from mtp_runtime.vision.parts import is_image_part, source_of, url_part, wants_low_detail

from ..chat.arguments import strict_json
from ..settings import MAX_BLOCK_SIZE, SAMPLING
from .errors import ApiError, unsupported
from .foreign import HARMLESS, NEUTRAL

MOST_CHOICES, MOST_MESSAGES, MOST_TOOLS, MOST_BIASES = 128, 20_000, 1024, 30_000
# For each of these marks, the bytes of --max-body-mb (8 MB at the least) that allow one. Parsing JSON holds up every
# other thread, for a time that goes by its values more than by its length.
_BYTES_EACH = {b",": 16, b"[{:": 80}


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _unlimited(value: Any) -> Any:
    return None if value == -1 else value  # llama.cpp's way to set no limit


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _part(part: Any) -> dict[str, Any]:
    """A part in its plainest form. An image is a data URL, so nothing that a client names is ever opened."""
    if is_image_part(part):
        try:
            source = source_of(part)
        except MtpError as error:
            raise ValueError(str(error)) from None
        if not (isinstance(source, str) and is_data_url(source)):
            raise ValueError("an image must be a data URL, as nothing is fetched; send data:image/png;base64,...")
        return url_part(source, wants_low_detail(part))
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
        raise ValueError(f"only text and images are supported, and this has a part of type {kind!s:.40}; remove it")
    return {"type": "text", "text": part[kind]}


def _content(content: Any) -> Any:
    """Text, or if it has images, its parts."""
    if not isinstance(content, list):
        if content and not isinstance(content, str):
            raise ValueError("it must be text, or a list of parts")
        return content or ""
    parts = list(map(_part, content))
    return parts if any(map(is_image_part, parts)) else "".join(part["text"] for part in parts)


def _arguments(value: Any) -> Any:
    try:
        return (strict_json(value.strip() or "{}") if isinstance(value, str) else value) or {}
    except ValueError:
        raise ValueError("a call's arguments must be a JSON object; repair or remove that call") from None


def _prompts(value: Any) -> Any:
    one = isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) in (int, float))
    return [value] if one else value


def _biases(value: Any) -> Any:
    if isinstance(value, dict) and len(value) > MOST_BIASES:
        raise ValueError(f"it may have {MOST_BIASES:,} tokens, not {len(value):,}; list fewer")
    return {} if value == [] else value


def _at_most(count: int) -> Any:
    """Refuses a longer list before any of its items is read."""

    def check(value: Any) -> Any:
        if isinstance(value, list) and len(value) > count:
            raise ValueError(f"it may have {count:,} items, not {len(value):,}; send fewer")
        return value

    return BeforeValidator(check)


_Int = Annotated[int, BeforeValidator(_whole)]
_Count = Annotated[int, Field(ge=0, le=2**31), BeforeValidator(_whole)]
_Limit = Annotated[Annotated[_Count, Field(ge=1)] | None, BeforeValidator(_unlimited)]
_Choices = Annotated[int, Field(ge=1, le=MOST_CHOICES), BeforeValidator(_whole)]
_Top = Annotated[int, Field(ge=0, le=20), BeforeValidator(_whole)]
_Stop = Annotated[str, Field(max_length=256)]
_Biases = dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]]
_FIRST_ERROR = Field(fail_fast=True)


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _Called(_Strict):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_arguments)] = {}


class _ToolCall(_Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Called


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str | list[dict[str, Any]], BeforeValidator(_content)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: Annotated[list[_ToolCall], _FIRST_ERROR] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: _Called | None = None


class _Named(_Strict):
    name: str


class Function(_Strict):
    name: Annotated[str, Field(pattern=r"^[^<>\s]+$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, exclude=True)


class Tool(_Strict):
    type: Literal["function"] = "function"
    function: Function


class _Chosen(_Strict):
    type: Literal["function"] = "function"
    function: _Named


class _Allowed(_Strict):
    mode: Literal["none", "auto", "required"]
    tools: Annotated[list[_Chosen], _FIRST_ERROR] | None = None  # None is all
    one: bool = False  # a function that is named alone is called once


def _allowed(choice: Any) -> Any:
    """Any form of `tool_choice` or `function_call`, in that of `allowed_tools`."""
    if not isinstance(choice, dict):
        return {"mode": choice}
    if choice.get("type") == "allowed_tools":
        return choice.get("allowed_tools")
    return {"mode": "required", "one": True, "tools": [{"function": choice} if "name" in choice else choice]}


class _JsonSchema(_Strict):
    content: dict[str, Any] | None = Field(None, alias="schema")


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    beside: dict[str, Any] | None = Field(None, alias="schema")  # where llama.cpp takes it


class _StreamOptions(_Strict):
    include_usage: bool | None = None


# Left out, each takes the server's default. Their bounds are checked with the rest of the request.
_SAMPLING_FIELDS: dict[str, Any] = {
    name: ((_Int if setting.kind is int else setting.kind) | None, None) for name, setting in SAMPLING.items()
}
_Sampled: Any = create_model("Sampled", __base__=_Strict, **_SAMPLING_FIELDS)


class Common(_Sampled):  # type: ignore[misc]
    model: str = ""  # any name will do
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: _Choices = 1
    min_tokens: _Count = 0
    stop: Annotated[list[_Stop], _at_most(16), BeforeValidator(_listed), Field(default_factory=list)]
    seed: _Int | None = None
    ignore_eos: bool = False
    block_size: Annotated[_Int, Field(ge=1, le=MAX_BLOCK_SIZE)] | Literal["auto"] | None = None
    cache_prompt: bool = True
    return_rounds: bool = False
    logit_bias: Annotated[_Biases, BeforeValidator(_biases), Field(default_factory=dict)]
    response_format: _Format = _Format(type="text", schema=None)

    @property
    def per_prompt(self) -> int:
        """The sequences to decode for each prompt."""
        return self.n

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        """The JSON schema that the answer must fit."""
        given = self.response_format
        if given.type == "text":
            return None
        schema = given.json_schema.content if given.json_schema else given.beside
        if given.type == "json_schema" and schema is None and not given.json_schema:
            raise ApiError(400, "response_format lacks its json_schema; add one", "response_format")
        return {"type": "object"} if schema is None else schema


class ChatBody(Common):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True), _at_most(MOST_MESSAGES)]
    max_tokens: _Limit = None
    max_completion_tokens: _Limit = None
    tools: Annotated[list[Tool], _FIRST_ERROR, _at_most(MOST_TOOLS), Field(default_factory=list)]
    tool_choice: Annotated[_Allowed, BeforeValidator(_allowed)] | None = None
    functions: Annotated[list[Function], _FIRST_ERROR, _at_most(MOST_TOOLS), Field(default_factory=list)]
    function_call: Annotated[_Allowed, BeforeValidator(_allowed)] | None = None  # these two are the older forms
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: _Top = 0
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_special_tokens: Literal[False] = False  # the template has added them

    @property
    def many_calls(self) -> bool:
        return self.parallel_tool_calls and not self.functions


class CompletionBody(Common):
    prompt: Annotated[
        list[str | Annotated[list[_Int], _FIRST_ERROR]],
        Field(min_length=1, fail_fast=True),
        _at_most(MOST_CHOICES),
        BeforeValidator(_prompts),
    ]
    max_tokens: Annotated[_Count | None, BeforeValidator(_unlimited)] = None
    logprobs: _Top | Literal[False] | None = None
    echo: bool = False
    best_of: _Choices = 1
    add_special_tokens: bool = True

    @property
    def per_prompt(self) -> int:
        return max(self.n, self.best_of)


Body = TypeVar("Body", bound=Common)


def _check_marks(raw: bytes, limit: int) -> None:
    for marks, each in _BYTES_EACH.items():
        if sum(map(raw.count, marks)) > (most := max(limit, 8 * 10**6) // each):
            listed = " ".join(marks.decode())
            message = f"the body has over {most:,} of the marks {listed}; shorten it, or raise --max-body-mb"
            raise ApiError(400, message)


def parse_body(kind: type[Body], raw: bytes, limit: int) -> Body:
    """The checked body. `limit` is the size that the server allows one."""
    _check_marks(raw, limit)
    try:
        content = strict_json(raw)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON ({error!s:.120}); send one JSON object") from None
    if not isinstance(content, dict):
        raise ApiError(400, "the body must be a JSON object")
    given = {name: value for name, value in content.items() if value is not None and name not in HARMLESS}
    for name, value in given.items():
        is_neutral = value in NEUTRAL.get(name, ()) or (name == "best_of" and value == given.get("n"))
        if name not in kind.model_fields and not is_neutral:
            raise unsupported(name, "leave it out")
    try:
        return cast(Body, kind.model_validate(given))
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"]))[:120]
        raise ApiError(400, f"{param}: {first['msg'].removeprefix('Value error, ')}", param) from None
