"""A sweep's settings. Each one that changes a result is an axis: one value, or a list to sweep."""

import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, WithJsonSchema

from mtp import MtpError, roles, terminal
from mtp.request import MAX_BLOCK_SIZE
from mtp.terminal import HELP

FORMAT_VERSION = 1
MAX_ARMS, MAX_TRIALS = 1_000, 1_000_000
T = TypeVar("T")
_THOUSANDS = re.compile(r"[1-9](,\d{3})+|(16,384|32,768|65,536|131,072|262,144)|\d{1,3}(,0\d\d)+")


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number, not true or false")
    return value


def _listed(value: Any) -> Any:
    values = value if isinstance(value, list | tuple | range) else [value]
    if not 1 <= len(values) <= MAX_ARMS:
        raise ValueError(f"give from 1 to {MAX_ARMS:,} values")
    return values


def _split(value: Any) -> Any:
    """As `_listed`, but `2, 3` is two values."""
    if any(isinstance(v, str) and _THOUSANDS.fullmatch(v.strip()) for v in _listed(value)):
        raise ValueError("that could be one number or several; leave out the comma, or put a space after it")
    words = [v.strip("[] ").replace(",", " ").split() if isinstance(v, str) else [v] for v in _listed(value)]
    return _listed([word for some in words for word in some])


def _sizes(value: Any) -> Any:
    """As `_split`, but `2 GB` is one value."""
    return _split(
        [re.sub(r"(?i)(?<=\d) +(?=[kmgt]i?b?\b)", "", v) if isinstance(v, str) else v for v in _listed(value)]
    )


def _cache(value: Any) -> Any:
    return (
        None
        if value is False or (isinstance(value, str) and value.lower() in ("none", "null", "off"))
        else _not_a_switch(value)
    )


def _block_size(value: Any) -> Any:
    if isinstance(value, list | tuple | dict | set):  # which aliases can make too large to print
        raise ValueError("it must be a value, or a plain list of values")
    try:
        return terminal.block_size(str(_not_a_switch(value)).removesuffix(".0"))
    except MtpError:
        raise ValueError(f"it must be a whole number from 1 to {MAX_BLOCK_SIZE}, or auto") from None


Count = Annotated[int, Field(ge=1, le=2**31), BeforeValidator(_not_a_switch)]
Number = Annotated[float, BeforeValidator(_not_a_switch)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_switch)]
Text = Annotated[str, Field(min_length=1)]
Word = Annotated[str, AfterValidator(str.lower)]
BlockSize = Annotated[
    int | Literal["auto"],
    BeforeValidator(_block_size),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1, "maximum": MAX_BLOCK_SIZE}, {"const": "auto"}]}),
]
Axis = Annotated[tuple[T, ...], BeforeValidator(_listed)]
WordAxis = Annotated[tuple[T, ...], BeforeValidator(_split)]  # for values that hold no comma or space


def _set(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class Siblings(_Strict):
    bfloat16: Text
    float16: Text | None = None


class SweepConfig(_Strict):
    """A sweep for mtp-bench. A setting that takes a list is an axis."""

    format_version: Annotated[Literal[1], BeforeValidator(lambda value: 1 if value == "1" else value)] = 1

    model: Axis[Text] | None = _set(None, f"{terminal.MODEL_HELP} Default: demo.")
    siblings: Axis[Siblings] | None = _set(None, "A BF16 model and its FP16 cast, in place of `model`.")
    derive_sibling: bool = _set(False, "Also run the model's FP16 cast.")
    head: Axis[Text | None] = _set((None,), terminal.HEAD_HELP)
    head_norms: Axis[str] = _set(("auto",), terminal.HEAD_NORMS_HELP)
    head_wiring: Axis[str] = _set(("auto",), terminal.HEAD_WIRING_HELP)
    backend: WordAxis[Word | None] = _set((None,), "cpu or mlx. Default: mlx on Apple silicon, else cpu.")
    dtype: WordAxis[Word | None] = _set((None,), "bfloat16, float16 or float32. Default: the checkpoint's.")
    threads: WordAxis[Count | None] = _set((None,), "For cpu. Default: the physical cores.")
    quantize_activations: WordAxis[bool] = _set((True,), terminal.QUANTIZE_HELP)
    cheap_drafts: WordAxis[bool] = _set((True,), terminal.CHEAP_DRAFTS_HELP)
    kv_type: WordAxis[Text] = _set(("auto",), HELP["kv_type"])
    expert_cache: Annotated[
        tuple[Annotated[int | Text | None, BeforeValidator(_cache)], ...], BeforeValidator(_sizes)
    ] = _set((None,), HELP["expert_cache"] + " none loads them all.")
    file_cache: WordAxis[bool] = _set((True,), HELP["file_cache"])

    prompts: Axis[Text | None] = _set((None,), "A JSON Lines, CSV or text file. Default: 24 bundled prompts.")
    categories: Axis[Text] | None = _set(None, "Keep only the prompts of these categories. This is not an axis.")
    sample: Count | None = _set(None, "Keep this many prompts, each category in proportion.")
    max_turns: Count | None = _set(None, "Of a prompt with several turns. Default: all.")
    context_length: WordAxis[Count | None] = _set((None,), "Pad or cut each prompt to this many tokens.")
    max_tokens: WordAxis[Count] = _set((96,), "New tokens per trial at most. Default: 96.")
    raw: WordAxis[bool] = _set((False,), "Skip the chat template.")
    thinking: WordAxis[bool | None] = _set((None,), "Default: the chat template's.")
    ignore_eos: WordAxis[bool] = _set((False,), "Go on past stop tokens.")
    prefill_chunk: WordAxis[Count] = _set((512,), "Prompt tokens per pass.")
    batch_size: WordAxis[Annotated[Count, Field(le=256)]] = _set((1,), "Prompts that are decoded together.")

    temperature: WordAxis[Annotated[Number, Field(ge=0, le=100)]] = _set((0.0,), HELP["temperature"])
    top_k: WordAxis[Annotated[int, Field(ge=0, le=2**31), BeforeValidator(_not_a_switch)]] = _set((0,), HELP["top_k"])
    top_p: WordAxis[Share] = _set((1.0,), HELP["top_p"])
    min_p: WordAxis[Share] = _set((0.0,), HELP["min_p"])
    repetition_penalty: WordAxis[Annotated[Number, Field(ge=0.01, le=100)]] = _set((1.0,), HELP["repetition_penalty"])
    presence_penalty: WordAxis[Annotated[Number, Field(ge=-100, le=100)]] = _set((0.0,), HELP["presence_penalty"])

    block_size: WordAxis[BlockSize] | None = _set(None, "Rows verified per round (drafts + 1), or auto. Default: 3.")
    drafter: WordAxis[Text | None] = _set((None,), HELP["drafter"])
    draft_model: Axis[Text | None] = _set((None,), HELP["draft_model"])
    verifier: WordAxis[Text] = _set(("coupled",), HELP["verifier"])
    policy: WordAxis[Text] = _set(("fixed",), HELP["policy"])
    min_confidence: WordAxis[Share] = _set((0.0,), HELP["min_confidence"])

    repeats: Annotated[Count, Field(le=10_000)] = _set(1, "Trials per prompt and arm. Default: 1.")
    seed: Annotated[int, BeforeValidator(_not_a_switch)] = _set(0, "For the order of arms, the sample and sampling.")
    control: bool = _set(False, "Run plain decoding twice, to show what speed-up noise alone gives.")
    quality: bool = _set(False, "Score each plain arm against the first, on the same tokens: KL and top-1 agreement.")
    fresh_process: bool = _set(False, "Give each arm a process of its own.")
    record: Annotated[Count, Field(lt=MAX_BLOCK_SIZE)] | None = _set(
        None, "Record this many drafts at every position, for `mtp-bench replay`."
    )
    scheduler: Text | None = _set(None, "The address of a Dask scheduler to run on.")
    out: Text | None = _set(None, "A folder for the results. Default: results/DATE-TIME.")

    def as_written(self) -> dict[str, Any]:
        """With no list around a single value."""
        values = self.model_dump(mode="json")
        return {key: v[0] if isinstance(v, list) and len(v) == 1 else v for key, v in values.items()}


ROLES: tuple[roles.Role, ...] = ("drafter", "verifier", "policy")


def json_schema() -> dict[str, Any]:
    """For editors. It has the plain forms: no numbers in quotes, and keys in lower case."""
    schema = TypeAdapter(SweepConfig).json_schema()
    for name, described in schema["properties"].items():
        forms = described.get("anyOf") or [{k: v for k, v in described.items() if k not in ("default", "title")}]
        if lists := [form for form in forms if form.get("type") == "array"]:
            many = {"type": "array", "items": lists[0]["items"], "minItems": 1, "maxItems": MAX_ARMS}
            forms = [lists[0]["items"], many, {"type": "null"}]
            schema["properties"][name] = {"description": described["description"], "anyOf": forms}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
