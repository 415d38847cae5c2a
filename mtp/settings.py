"""Every loading and decoding setting, declared once: name, type, default, bounds and help.

The classes type the keyword arguments. Flags, sweep axes, result columns and the server's fields are made from the
tables at the end. This module imports nothing heavy, so that `--help` is quick.
"""

import inspect
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, make_dataclass, replace
from numbers import Real
from types import NoneType
from typing import Annotated, Any, Generic, Literal, TypedDict, TypeVar, get_args, get_origin, get_type_hints

from mtp_kernels.errors import MtpError

Source = str | os.PathLike[str]
MAX_BLOCK_SIZE = 16
MAX_TREE_NODES = 127
PREFILL_CHUNK = 512


@dataclass(frozen=True)
class Setting:
    default: Any
    help: str
    least: float | None = None
    most: float | None = None
    _: KW_ONLY
    metavar: str | None = None  # what its flag takes, if that may hold commas and spaces, as a path does
    needs_temperature: bool = False  # it cannot change a greedy choice
    # `table_of` fills these in, from the declaration.
    name: str = ""
    kind: type = str  # bool, int, float or str
    words: tuple[str, ...] = ()  # that it takes in place of a number
    nullable: bool = False

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def allowed(self) -> str:
        bounds = f"of {self.least} or more" if self.most is None else f"from {self.least} to {self.most}"
        return ", or ".join([f"a {'whole ' * (self.kind is int)}number {bounds}", *self.words])

    def checked(self, value: Any, as_flag: bool = False) -> Any:
        """The value, if it is a number within the bounds or the setting has none."""
        if self.least is None or (value is None and self.nullable) or (isinstance(value, str) and value in self.words):
            return value
        is_number = hasattr(value, "__index__") if self.kind is int else isinstance(value, Real)
        if isinstance(value, bool) or not (is_number and self.least <= value <= (self.most or value)):
            raise MtpError(f"{self.flag if as_flag else self.name} must be {self.allowed}, not {value!r:.40}")
        return operator.index(value) if self.kind is int else value

    def parsed(self, text: str) -> Any:
        """As `checked`, from a whole number or a word that was typed."""
        word = text.strip().lower()
        return self.checked(int(word) if word.isascii() and word.isdigit() and len(word) < 20 else word, as_flag=True)


MODEL = Setting(
    "demo", "A folder, a GGUF file, a Hugging Face id (ID or ID@REVISION), or demo.", metavar="MODEL", name="model"
)
BATCH_SIZE = Setting(16, "Sequences that are decoded together.", 1, name="batch_size", kind=int)


class LoadOptions(TypedDict, total=False):
    head: Annotated[
        Source | None,
        Setting(
            None, "An MTP, EAGLE-3, DFlash or DSpark head: a folder, file, hub id or bundled name.", metavar="HEAD"
        ),
    ]
    head_norms: Annotated[
        str,
        Setting(
            "auto",
            "Overrule which head norms lack their +1: raw, shifted, or a list such as q_norm,k_norm.",
            metavar="NORMS",
        ),
    ]
    head_wiring: Annotated[
        str,
        Setting(
            "auto",
            "Overrule how the head is fed: any of pre-norm, hidden-first, placeholders and plain-positions; "
            "or taps=1+4+6; or position=next.",
            metavar="WIRING",
        ),
    ]
    mmproj: Annotated[
        Source | None, Setting(None, "A GGUF model's vision tower. Default: mmproj-NAME.gguf, if any.", metavar="FILE")
    ]
    max_image_tokens: Annotated[
        int | None, Setting(None, "Scale each image down to this many tokens. Default: the checkpoint's limit.", 1)
    ]
    backend: Annotated[str | None, Setting(None, "cpu or mlx. Default: mlx on Apple silicon, else cpu.")]
    device: Annotated[str | None, Setting(None, "For mlx: cpu or gpu. Default: the GPU, if MLX has one.")]
    dtype: Annotated[str | None, Setting(None, "bfloat16, float16 or float32. Default: the checkpoint's.")]
    threads: Annotated[
        int | None, Setting(None, "For cpu. Default: the physical cores; on a Mac, the fast ones.", 1, 1024)
    ]
    quantize_activations: Annotated[
        bool, Setting(True, "On cpu, give packed weights 8-bit activations. Never in float32.")
    ]
    cheap_drafts: Annotated[
        bool, Setting(True, "On cpu, shortlist draft tokens with a one-bit lm_head. The output is the same.")
    ]
    kv_type: Annotated[
        str,
        Setting(
            "auto", "The KV cache's type, or K/V: auto (the dtype), f16, bf16, f32, q8_0, q4_0, q4_0r, turbo4, turbo3."
        ),
    ]
    expert_cache: Annotated[
        int | str | None,
        Setting(None, "Stream routed experts from disk into this many slots per layer, or this much memory (2GB)."),
    ]
    file_cache: Annotated[
        bool, Setting(True, "Let the system cache the experts that are streamed. Turn it off to time the disk.")
    ]
    expert_lookahead: Annotated[
        bool, Setting(True, "Read streamed experts ahead, and share slots by need. Off, each layer has an LRU cache.")
    ]


class PromptOptions(TypedDict, total=False):
    max_tokens: Annotated[int, Setting(256, "New tokens at most.", 1)]
    raw: Annotated[bool, Setting(False, "Skip the chat template.")]
    thinking: Annotated[bool | None, Setting(None, "Let the model reason first. Default: the chat template's.")]
    ignore_eos: Annotated[bool, Setting(False, "Go on past stop tokens.")]
    prefill_chunk: Annotated[int, Setting(PREFILL_CHUNK, "Prompt tokens per pass.", 1)]


class SamplingOptions(TypedDict, total=False):
    temperature: Annotated[float, Setting(0.0, "0 is greedy.", 0, 100)]
    top_k: Annotated[int, Setting(0, "Keep this many tokens; 0 keeps all.", 0, 2**31, needs_temperature=True)]
    top_p: Annotated[
        float, Setting(1.0, "Keep the likeliest tokens that add up to this probability.", 0, 1, needs_temperature=True)
    ]
    min_p: Annotated[
        float, Setting(0.0, "Drop tokens less likely than this share of the likeliest.", 0, 1, needs_temperature=True)
    ]
    repetition_penalty: Annotated[
        float, Setting(1.0, "Divides the logits of tokens in the prompt or the answer; 1 is none.", 0.01, 100)
    ]
    presence_penalty: Annotated[
        float, Setting(0.0, "Taken from the logits of tokens already in the answer.", -100, 100)
    ]
    frequency_penalty: Annotated[
        float, Setting(0.0, "Taken from a token's logit for each time that it is in the answer.", -100, 100)
    ]


# These four are defined above this module in the order of imports.
ModelT = TypeVar("ModelT")
DrafterT = TypeVar("DrafterT")
VerifierT = TypeVar("VerifierT")
PolicyT = TypeVar("PolicyT")


class SpeculationOptions(TypedDict, Generic[ModelT, DrafterT, VerifierT, PolicyT], total=False):
    drafter: Annotated[
        str | Callable[[ModelT], DrafterT] | None,
        Setting(None, "head, lookup, head+lookup, suffix, self, or one from an installed package. Default: head."),
    ]
    draft_model: Annotated[
        ModelT | Source | None, Setting(None, "A small model with the same tokens, to draft with.", metavar="MODEL")
    ]
    draft_drafter: Annotated[
        str | None, Setting(None, "What helps the draft model: lookup, its own head, or head+lookup.")
    ]
    draft_head: Annotated[Source | None, Setting(None, "The draft model's MTP head, as for --head.", metavar="HEAD")]
    draft_bits: Annotated[int | None, Setting(None, "Quantize the draft model to this many bits on loading.", 2, 8)]
    verifier: Annotated[
        str | VerifierT,
        Setting(
            "coupled",
            "For sampling: coupled (the same text at every block size), rejection or block. "
            "Lossy, even when greedy: top_k, typical or ratio, with parameters as in top_k:k=2.",
        ),
    ]
    block_size: Annotated[
        int | Literal["auto"] | None,
        Setting(
            None, "Rows verified per round (drafts + 1), or auto. Default: 3 with a drafter, else 1.", 1, MAX_BLOCK_SIZE
        ),
    ]
    tree_nodes: Annotated[
        int | None,
        Setting(None, "Draft a tree of this many tokens. The block size bounds its depth.", 1, MAX_TREE_NODES),
    ]
    policy: Annotated[
        str | Callable[[int], PolicyT] | None,
        Setting(None, "Chooses each round's depth within the block size: fixed, auto, priced, or one from a package."),
    ]
    min_confidence: Annotated[float, Setting(0.0, "Stop drafting at the first draft less confident than this.", 0, 1)]
    expert_budget: Annotated[
        int | None, Setting(None, "Lossy: a block reads at most this many experts in each layer.", 1, 4096)
    ]


class CallOptions(TypedDict, total=False):
    """Those that belong to one call, and are no axis of a sweep."""

    seed: Annotated[int | None, Setting(None, "For sampling. Default: a new one each time.", 0, 2**63 - 1)]
    tools: Annotated[Sequence[Mapping[str, Any]] | None, Setting(None, "In OpenAI's form, for the chat template.")]
    images: Annotated[
        Sequence[Any] | None, Setting(None, "Paths, data URLs, bytes or Pillow's images, to go before the question.")
    ]
    record_routing: Annotated[bool, Setting(False, "Keep each row's experts and router weights, by layer.")]


Table = dict[str, Setting]


def table_of(options: type) -> Table:
    """The settings of such a class, by name."""
    table = {}
    for name, hint in get_type_hints(options, include_extras=True).items():
        annotation, setting = get_args(hint)
        members = (annotation,) if isinstance(annotation, type) else get_args(annotation)
        kind = next((kind for kind in (str, bool, int, float) if kind in members), str)
        words = tuple(word for member in members if get_origin(member) is Literal for word in get_args(member))
        table[name] = replace(setting, name=name, kind=kind, words=words, nullable=NoneType in members)
    return table


def resolved(table: Table, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting of the table: checked if it is given, and else its default."""
    if unknown := given.keys() - table.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(table)}")
    return {name: setting.checked(given[name]) if name in given else setting.default for name, setting in table.items()}


def defaults(table: Table) -> dict[str, Any]:
    return {name: setting.default for name, setting in table.items()}


def only(table: Table, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the values that the table declares."""
    return {name: value for name, value in values.items() if name in table}


def show_settings(function: Callable[..., Any], table: Table) -> None:
    """Spells out a function's `**options` in its signature and its docstring, for `help` and notebooks."""
    *own, _ = (signature := inspect.signature(function)).parameters.values()
    listed = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=s.default) for name, s in table.items()]
    function.__signature__ = signature.replace(parameters=[*own, *listed])  # type: ignore[attr-defined]
    lines = (f"    {name}: {setting.help}" for name, setting in table.items())
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *lines])


def record_class(table: Table) -> Any:
    """A frozen dataclass with a field for each setting, to derive from."""
    members = [(name, setting.kind, field(default=setting.default)) for name, setting in table.items()]
    return make_dataclass("Settings", members, frozen=True)


LOADING = table_of(LoadOptions)
PROMPTING = table_of(PromptOptions)
SAMPLING = table_of(SamplingOptions)
SPECULATION = table_of(SpeculationOptions)
DECODING = PROMPTING | SAMPLING | SPECULATION | table_of(CallOptions)
