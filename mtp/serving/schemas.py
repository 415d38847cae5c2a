"""What a request's body may hold. A field that would change the answer is either honoured or refused."""

from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model

from ..chat.calls import strict_json
from ..settings import SAMPLING
from .errors import ApiError, unsupported

_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt"),
}
_NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "logit_bias": {},
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "echo": False,
    "suffix": "",
    "best_of": 1,
    "functions": [],
    "verbosity": "medium",
}
_Count = Annotated[int, Field(ge=1, le=2**31)]
_Stop = Annotated[str, Field(max_length=256)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _text(content: Any) -> Any:
    for part in content if isinstance(content, list) else ():
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f"only text is supported, and this has a part of type {kind!s:.40}; remove that part")
    return "".join(part["text"] for part in content) if isinstance(content, list) else content or ""


def _arguments(value: Any) -> Any:
    try:
        return (strict_json(value.strip() or "{}") if isinstance(value, str) else value) or {}
    except ValueError:
        raise ValueError("a call's arguments must be a JSON object; repair or remove that call") from None


def _prompts(value: Any) -> Any:
    return [value] if isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int) else value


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
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class _Function(_Strict):
    name: Annotated[str, Field(pattern=r"^[^<>\s]+$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(_Strict):
    type: Literal["function"] = "function"
    function: _Function


class _StreamOptions(_Strict):
    include_usage: bool | None = None


# Left out, each takes the server's default. Their bounds are checked with the rest of the request.
_SAMPLING_FIELDS: dict[str, Any] = {name: (setting.kind | None, None) for name, setting in SAMPLING.items()}
_Sampled: Any = create_model("Sampled", __base__=_Strict, **_SAMPLING_FIELDS)


class Common(_Sampled):  # type: ignore[misc]
    model: str = ""  # any name will do
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: Annotated[int, Field(ge=1, le=128)] = 1
    max_tokens: _Count | None = None
    stop: Annotated[list[_Stop], BeforeValidator(_listed), Field(max_length=16, default_factory=list)]
    seed: int | None = None
    ignore_eos: bool = False


class ChatBody(Common):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: dict[str, bool | int | str | None] = Field(default_factory=dict)


class CompletionBody(Common):
    prompt: Annotated[list[str | list[int]], BeforeValidator(_prompts), Field(min_length=1, max_length=128)]
    logprobs: Annotated[int, Field(ge=0, le=20)] | Literal[False] | None = None


Body = TypeVar("Body", bound=Common)


def parse_body(kind: type[Body], raw: bytes) -> Body:
    try:
        content = strict_json(raw)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON ({error!s:.120}); send one JSON object") from None
    if not isinstance(content, dict):
        raise ApiError(400, "the body must be a JSON object")
    given = {name: value for name, value in content.items() if value is not None and name not in _HARMLESS}
    for name, value in given.items():
        if name not in kind.model_fields and value != _NEUTRAL.get(name):
            raise unsupported(name, "leave it out")
    try:
        return cast(Body, kind.model_validate(given))
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"]))[:120]
        raise ApiError(400, f"{param}: {first['msg'].removeprefix('Value error, ')}", param) from None
