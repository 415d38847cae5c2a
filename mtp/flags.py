"""The flags that `mtp generate`, `mtp chat` and `mtp serve` share. A command gets them with `with_model_flags`."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

from . import terminal
from .terminal import HELP, Backend, Dtype, Head, Thinking, Threads

if TYPE_CHECKING:
    from .model import Model
    from .request import Options

HeadNorms = Annotated[str, Option(help=terminal.HEAD_NORMS_HELP)]
HeadWiring = Annotated[str, Option(help=terminal.HEAD_WIRING_HELP)]
KvType = Annotated[str, Option(help=HELP["kv_type"])]
ExpertCache = Annotated[str | None, Option(help=HELP["expert_cache"])]
PrefixCache = Annotated[int, Option(min=0, max=10**9, help="Memory for the states of earlier turns; 0 keeps none.")]


@dataclass(frozen=True)
class ModelFlags:
    model: Annotated[str, Option(help=terminal.MODEL_HELP)] = "demo"
    head: Head = None
    thinking: Thinking = None
    block_size: Annotated[
        str | None, Option(help="Rows verified per round (drafts + 1), or auto. Default: 3 with a drafter, else 1.")
    ] = None
    top_k: Annotated[int, Option(help=HELP["top_k"])] = 0
    top_p: Annotated[float, Option(help=HELP["top_p"])] = 1
    min_p: Annotated[float, Option(help=HELP["min_p"])] = 0
    repetition_penalty: Annotated[float, Option(help=HELP["repetition_penalty"])] = 1
    presence_penalty: Annotated[float, Option(help=HELP["presence_penalty"])] = 0
    seed: Annotated[int | None, Option(help="For sampling. Default: a new one each time.")] = None
    drafter: Annotated[str | None, Option(help=HELP["drafter"])] = None
    draft_model: Annotated[str | None, Option(help=HELP["draft_model"])] = None
    verifier: Annotated[str, Option(help=HELP["verifier"])] = "coupled"
    policy: Annotated[str | None, Option(help=HELP["policy"])] = None
    min_confidence: Annotated[float, Option(help=HELP["min_confidence"])] = 0
    backend: Backend = None
    dtype: Dtype = None
    threads: Threads = None
    kv_type: KvType = "auto"
    expert_cache: ExpertCache = None
    file_cache: Annotated[bool, Option(help=HELP["file_cache"])] = True
    prefill_chunk: Annotated[int, Option(min=1, help="Prompt tokens per pass.")] = 512
    quantize_activations: Annotated[bool, Option(help=terminal.QUANTIZE_HELP)] = True
    cheap_drafts: Annotated[bool, Option(help=terminal.CHEAP_DRAFTS_HELP)] = True
    head_norms: HeadNorms = "auto"
    head_wiring: HeadWiring = "auto"

    def _some(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def load(self, temperature: float, **more: Any) -> tuple["Model", "Options"]:
        """The model, and the options to generate with. What needs no model is checked first."""
        from . import roles
        from .model import load
        from .sampling import Sampling

        size = None if self.block_size is None else terminal.block_size(self.block_size)
        sampling = Sampling(
            temperature, self.top_k, self.top_p, self.min_p, self.repetition_penalty, self.presence_penalty
        )
        chosen: dict[roles.Role, str | None] = {
            "drafter": self.drafter,
            "verifier": self.verifier,
            "policy": self.policy,
        }
        options = asdict(sampling) | {role: roles.known_name(role, name) for role, name in chosen.items() if name}
        options |= self._some("thinking", "seed", "min_confidence", "prefill_chunk") | {"block_size": size} | more
        alike = self._some("backend", "threads", "quantize_activations")
        own = self._some("head", "dtype", "kv_type", "expert_cache", "file_cache", "cheap_drafts")
        model = load(self.model, **alike, **own, **self._some("head_norms", "head_wiring"))
        options["draft_model"] = load(self.draft_model, dtype=model.dtype, **alike) if self.draft_model else None
        return model, cast("Options", options)


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each field of `ModelFlags` in place of the command's first parameter, which gets them as one."""
    shared, own = (list(inspect.signature(source).parameters.values()) for source in (ModelFlags, command))

    def run(**values: Any) -> None:
        command(ModelFlags(**{field.name: values.pop(field.name) for field in fields(ModelFlags)}), **values)

    parameters = [*shared[:2], *own[1:], *shared[2:]]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
