"""Loading a model."""

import operator
import warnings
from collections.abc import Hashable, Iterable
from pathlib import Path

import numpy as np

from mtp_kernels.backends import choose_backend, make_ops
from mtp_kernels.errors import MtpError, MtpWarning
from mtp_kernels.kv_types import KvTypes, canonical_kv_type, resolve_kv_types
from mtp_kernels.ops import Ops
from mtp_kernels.weights import FLOAT_TYPES, Floats
from mtp_runtime.checkpoint import SYNTHETIC_NOTICE, Checkpoint
from mtp_runtime.footprint import expansion_notice, refuse_oversized, size_text, streaming_advice, weight_bytes
from mtp_runtime.layers import IN_MEMORY, Storage
from mtp_runtime.read.opening import Source, open_checkpoint
from mtp_runtime.streaming.budget import canonical_expert_cache, slots_for
from mtp_runtime.streaming.experts import ExpertStream
from mtp_runtime.target import Target

from .head import Head
from .loop import PREFILL_CHUNK
from .speculation import DepthPolicy

DEMO = Path(__file__).parent / "demo"
_BUNDLED = {"demo": DEMO, "smollm2-135m": Path(__file__).parent / "heads" / "smollm2-135m"}
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "fp32": "float32", "f32": "float32"}


def resolve(model: Source) -> Source:
    return _BUNDLED.get(model, model) if isinstance(model, str) else model


def is_bundled(name: str) -> bool:
    return resolve(name) != name


def parse_dtype(name: str) -> str:
    dtype = _DTYPE_ALIASES.get(name.lower(), name.lower())
    if dtype not in FLOAT_TYPES:
        raise MtpError(f"unknown dtype {name!r}; use {', '.join(FLOAT_TYPES)}")
    return dtype


class Model:
    """A target and its head, on one back end. Make one with `mtp.load`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Ops,
        cheap_drafts: bool = False,
        storage: Storage = IN_MEMORY,
        kv_type: str = "auto",
    ) -> None:
        self._checkpoint = checkpoint
        self._kv_type = kv_type  # as it was asked for
        self._target = Target(ops, checkpoint.config, checkpoint.tensors, storage)
        self._head = Head(self._target, checkpoint.head, cheap_drafts) if checkpoint.head else None
        self._learnt: dict[Hashable, DepthPolicy] = {}  # the `auto` policies, by what they were used with

    def __repr__(self) -> str:
        return f"<mtp.Model {self._checkpoint.path}: {self.dtype} on {self.backend} ({self.simd})>"

    @property
    def backend(self) -> str:
        return self._target.ops.name

    @property
    def simd(self) -> str:
        return self._target.ops.simd

    @property
    def dtype(self) -> str:
        return self._target.ops.dtype

    @property
    def has_head(self) -> bool:
        return self._head is not None

    def logits(self, token_ids: Iterable[int]) -> Floats:
        """Float32 [tokens, vocabulary]: row i scores the token after `token_ids[i]`."""
        ids, target = checked_ids(self._checkpoint, token_ids), self._target
        state = target.new_state()
        with target.ops.running():
            chunks = (target.ops.tokens(ids[at : at + PREFILL_CHUNK]) for at in range(0, len(ids), PREFILL_CHUNK))
            logits = np.concatenate([target.logits(target.forward(chunk, state)) for chunk in chunks])
        if not np.isfinite(logits).all():
            raise non_finite_error(self, "model")
        return logits


def checked_ids(checkpoint: Checkpoint, token_ids: Iterable[int]) -> list[int]:
    config = checkpoint.config
    try:
        ids = [operator.index(token) for token in token_ids]
    except TypeError as error:
        raise MtpError("a prompt must be text, a list of messages or a list of whole-number token ids") from error
    if not ids:
        raise MtpError("the prompt is empty; give at least one token")
    for token in ids:
        if not 0 <= token < config.vocabulary:
            raise MtpError(f"token id {token} is out of range; use ids from 0 to {config.vocabulary - 1}")
    if len(ids) > config.context:
        raise MtpError(f"the prompt has {len(ids)} tokens, beyond the model's context of {config.context}; shorten it")
    return ids


def non_finite_error(model: Model, whose: str) -> MtpError:
    if broken := model._checkpoint.broken_tensor():
        cause = f"tensor {broken} of {model._checkpoint.path} holds a NaN or an infinity; download or convert it again"
    elif model.dtype == "float16":
        cause = "FP16 overflow (a value passed 65504); use the BF16 sibling, or --dtype bfloat16"
    else:
        cause = f"a value passed the range of {model.dtype}, so the weights are probably damaged; download them again"
    return MtpError(f"the {whose}'s logits are not finite: {cause}")


def notices(checkpoint: Checkpoint, backend: str, dtype: str) -> list[str]:
    """What a user should know before running the checkpoint."""
    expansion = expansion_notice(checkpoint, backend, dtype)
    return [SYNTHETIC_NOTICE] * checkpoint.synthetic + checkpoint.warnings + ([expansion] if expansion else [])


def savings(
    checkpoint: Checkpoint, backend: str, dtype: str, kv_type: str, expert_cache: int | str | None
) -> tuple[KvTypes, int | None]:
    """What those requests come to on this model: the KV cache's types, and the slots for experts."""
    config = checkpoint.config
    slots = None if expert_cache is None else slots_for(checkpoint, expert_cache, backend, dtype)
    return resolve_kv_types(kv_type, dtype, config.heads // config.kv_heads, config.head_size), slots


def instantiate(
    checkpoint: Checkpoint,
    backend: str | None,
    dtype: str | None,
    threads: int | None,
    quantize_activations: bool = True,
    cheap_drafts: bool = True,
    kv_type: str = "auto",
    expert_cache: int | str | None = None,
    file_cache: bool = True,
) -> Model:
    backend, dtype = choose_backend(backend), parse_dtype(dtype or checkpoint.dtype)
    kv_types, slots = savings(checkpoint, backend, dtype, kv_type, expert_cache)
    refuse_oversized(checkpoint, backend, dtype, slots)
    for notice in notices(checkpoint, backend, dtype):
        warnings.warn(notice, MtpWarning, stacklevel=3)
    ops = make_ops(backend, dtype, threads, quantize_activations)
    if ops.working_set and (needed := weight_bytes(checkpoint, backend, dtype, slots)) > ops.working_set:
        notice = f"the weights take {size_text(needed)}, and the GPU keeps {size_text(ops.working_set)} resident"
        fix = streaming_advice(checkpoint, backend, dtype, ops.working_set) or "use a smaller quantization"
        warnings.warn(f"{notice}; expect paging, or {fix}", MtpWarning, stacklevel=3)
    stream = ExpertStream(checkpoint, ops, slots, file_cache) if slots else None
    if stream:
        checkpoint.release_pages()  # reading the headers has mapped some experts too
    if backend == "cpu":
        checkpoint.map_pages(streamed=bool(stream))
    model = Model(checkpoint, ops, cheap_drafts, Storage(kv_types, stream), canonical_kv_type(kv_type))
    if backend == "mlx":  # it holds its own copy
        checkpoint.release_pages()
    return model


def load(
    model: Source = "demo",
    *,
    head: Source | None = None,
    backend: str | None = None,
    dtype: str | None = None,
    threads: int | None = None,
    quantize_activations: bool = True,
    cheap_drafts: bool = True,
    head_norms: str = "auto",
    head_wiring: str = "auto",
    kv_type: str = "auto",
    expert_cache: int | str | None = None,
    file_cache: bool = True,
) -> Model:
    """Loads a folder, a GGUF file, a Hugging Face id (`ID` or `ID@REVISION`), or `"demo"`.

    Args:
        head: A drafter folder, sidecar file, hub id or `"smollm2-135m"`, to use instead of the model's own head.
        backend: `"cpu"` or `"mlx"`. The default is `mlx` on Apple silicon and `cpu` elsewhere.
        dtype: The type of activations. The default is the checkpoint's.
        threads: For `cpu`. The default is the physical cores that this process may use.
        quantize_activations: On `cpu`, whether packed weights meet 8-bit activations. Never in float32.
        cheap_drafts: On `cpu`, whether drafts shortlist tokens with a one-bit `lm_head`. Never in float32.
        head_norms: `"raw"`, `"shifted"`, or the raw norms' names, to overrule the loader's verdict.
        head_wiring: Such as `"pre-norm,hidden-first"`, for a head that is not fed as Qwen's are.
        kv_type: `"q8_0"`, `"q4_0"`, `"turbo4"`, `"turbo3"` or a float type; or two as `"K/V"`. `"auto"` is `dtype`.
        expert_cache: Streams routed experts from disk, into that many slots per layer or a size such as `"2GB"`.
        file_cache: Whether the system may cache the experts that are streamed.
    """
    kv_type = canonical_kv_type(kv_type)  # before any download
    expert_cache = None if str(expert_cache).lower() == "none" else canonical_expert_cache(str(expert_cache))
    checkpoint = open_checkpoint(resolve(model), None if head is None else resolve(head), head_norms, head_wiring)
    return instantiate(
        checkpoint, backend, dtype, threads, quantize_activations, cheap_drafts, kv_type, expert_cache, file_cache
    )
