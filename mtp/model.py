"""Loading a model."""

import math
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import ArrayLike

from mtp_kernels.backends import BACKENDS, choose_backend, make_ops, parse_device
from mtp_kernels.errors import MtpError, MtpWarning
from mtp_kernels.kv_types import KvTypes, canonical_kv_type, resolve_kv_types
from mtp_kernels.ops import Ops
from mtp_kernels.weights import FLOAT_TYPES, Floats
from mtp_runtime.checkpoint import SYNTHETIC_NOTICE, Checkpoint
from mtp_runtime.footprint import (
    expansion_notice,
    leaner_backend,
    memory_limit,
    refuse_oversized,
    size_text,
    streaming_advice,
    weight_bytes,
)
from mtp_runtime.layers import Hidden
from mtp_runtime.pages import READ_IN, advise, joined, release
from mtp_runtime.read.head_fit import parse_norms, parse_wiring
from mtp_runtime.read.opening import open_checkpoint
from mtp_runtime.savings import IN_MEMORY, Savings
from mtp_runtime.streaming.budget import canonical_expert_cache, slots_for
from mtp_runtime.streaming.experts import ExpertStream
from mtp_runtime.target import Target
from mtp_runtime.tokenizer import Tokenizer
from mtp_runtime.vision.images import opened
from mtp_runtime.vision.placing import Placed, images_of, place, with_images
from mtp_runtime.vision.rows import ImageFeed
from mtp_runtime.vision.tower import Tower
from mtp_runtime.watch import watch
from mtp_runtime.write.in_memory import quantized

from .head import Head, make_head
from .predictors import ModelPredictor, Predictor, StagedPredictor, predictor_of
from .settings import LOADING, MODEL, PREFILL_CHUNK, LoadOptions, Source, resolved, show_settings

DEMO = Path(__file__).parent / "demo"
_HEADS = ("smollm2-135m", "granite-1b-a400m", "demo-dflash", "demo-eagle3")
_BUNDLED = {"demo": DEMO, **{name: Path(__file__).parent / "heads" / name for name in _HEADS}}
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


def _if_valid(parse: Callable[[str], object]) -> Callable[[str], str]:
    def as_it_is(text: str) -> str:
        parse(text)
        return text

    return as_it_is


# For the loading settings whose values are names: each checks a value, and spells it in one way.
SPELLINGS: dict[str, Callable[[Any], Any]] = {
    "backend": choose_backend,
    "device": parse_device,
    "dtype": parse_dtype,
    "kv_type": canonical_kv_type,
    "expert_cache": lambda size: None if str(size).lower() == "none" else canonical_expert_cache(size),
    "head_norms": _if_valid(parse_norms),
    "head_wiring": _if_valid(parse_wiring),
}


class Shape(NamedTuple):
    """A model's sizes."""

    layers: int
    width: int
    vocabulary: int
    context: int
    heads: int
    kv_heads: int
    head_size: int
    experts: int  # routed ones in a layer; 0 for a dense model
    experts_per_token: int
    recurrent: tuple[bool, ...]  # for each layer, whether it is Gated DeltaNet


class Model:
    """A target and its head, on one back end. Make one with `mtp.load`.

    The attributes that `__init__` sets are for mtp-bench's own modules, and may change in any release.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Ops,
        cheap_drafts: bool = False,
        savings: Savings = IN_MEMORY,
        kv_type: str = "auto",
    ) -> None:
        self.checkpoint = checkpoint
        self.kv_type = kv_type  # as it was asked for
        arrays = (array for _, weight in checkpoint.weights() for array in weight.arrays)
        files = watch(arrays, ops) if BACKENDS[ops.name].maps_weights or savings.stream else []
        self.target = Target(ops, checkpoint.config, checkpoint.tensors, savings, files)
        self.head = make_head(self.target, checkpoint.head, cheap_drafts) if checkpoint.head else None
        self.ops = ops
        self.lasting: dict[Any, Any] = {}  # what drafters and policies keep from one sequence to the next, by owner
        self.draft_models: dict[Any, Model] = {}
        self._tower: Tower | None = None

    def __repr__(self) -> str:
        return f"<mtp.Model {self.checkpoint.path}: {self.dtype} on {self.backend} ({self.simd})>"

    @property
    def backend(self) -> str:
        return self.ops.name

    @property
    def simd(self) -> str:
        return self.ops.simd

    @property
    def dtype(self) -> str:
        return self.ops.dtype

    @property
    def has_head(self) -> bool:
        return self.head is not None

    @property
    def streams_experts(self) -> bool:
        return self.target.savings.stream is not None

    @property
    def shape(self) -> Shape:
        c = self.checkpoint.config
        attention, experts = (c.heads, c.kv_heads, c.head_size), (c.moe.experts, c.moe.top_k) if c.moe else (0, 0)
        return Shape(len(c.recurrent), c.width, c.vocabulary, c.context, *attention, *experts, c.recurrent)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.checkpoint.tokenizer

    def embed(self, token_ids: Iterable[int]) -> Floats:
        """Float32 [tokens, width]: their rows of the embedding."""
        tokens = self.ops.tokens(checked_ids(self.checkpoint, token_ids))
        return self.ops.read_floats(self.target.embed(self.target.embedding, tokens))

    def lm_head(self, hidden: ArrayLike) -> Floats:
        """Float32 logits [..., vocabulary], from rows [..., width] that have passed the final norm."""
        rows, width = np.asarray(hidden, np.float32), self.checkpoint.config.width
        if rows.shape[-1:] != (width,) or not rows.size:
            raise MtpError(f"lm_head takes rows of {width} values, not an array of shape {rows.shape}")
        logits = self.target.logits(Hidden(self.ops.activations(rows.reshape(-1, width)), None))
        return logits.reshape(*rows.shape[:-1], -1)

    def predictor(self, target: "Model | None" = None, with_head: bool = False) -> Predictor:
        """Follows one sequence with this model, to draft for `target`, whose vocabulary may be padded otherwise.

        `with_head` lets its MTP head guess ahead, which spares `branch` some passes.
        """
        vocabulary = (target or self).target.config.vocabulary
        if not with_head:
            return ModelPredictor(self.target, vocabulary)
        if not isinstance(self.head, Head):
            raise MtpError(f"the draft model {self.checkpoint.path} has no MTP head; give one with --draft-head")
        self.head.prepare()
        return StagedPredictor(self.target, vocabulary, self.head)

    def head_predictor(self) -> Predictor:
        """Follows one sequence with the head, of whichever kind."""
        if self.head is None:
            raise MtpError(f"{self.checkpoint.path} has no MTP head; give one with --head")
        return predictor_of(self.head)

    def image_feed(self, images: Sequence[Placed]) -> ImageFeed:
        """What gives one prompt's passes its images. The first prompt that has any loads the tower."""
        if images and self._tower is None:
            vision, files = self.checkpoint.vision, []
            arrays = [array for weight in vision.tensors.values() for array in weight.arrays]
            if BACKENDS[self.backend].maps_weights:
                files = watch(arrays, self.ops)
                advise(joined(arrays), READ_IN)
            with self.ops.loading(release):
                self._tower = Tower(self.ops, vision, files)
        return ImageFeed(self._tower, images)

    def logits(self, token_ids: Iterable[int], images: Sequence[Any] | None = None) -> Floats:
        """Float32 [tokens, vocabulary]: row i scores the token after `token_ids[i]`.

        With `images`, the ids hold each image's run of placeholders, or a single one, which is widened to that.
        """
        ids, target = checked_ids(self.checkpoint, token_ids), self.target
        if given := opened(images):
            ids = place(self.checkpoint.vision, ids, given, self.checkpoint.config.context)
        state, feed, chunks = target.new_state(), self.image_feed(images_of(ids)), []
        with target.ops.running():
            for at in range(0, len(ids), PREFILL_CHUNK):
                tokens, shown = target.ops.tokens(ids[at : at + PREFILL_CHUNK]), feed.rows(at, at + PREFILL_CHUNK)
                chunks.append(target.logits(target.prefill(tokens, state, shown)))
        logits = np.concatenate(chunks)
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
    return with_images(ids, images_of(token_ids))


def non_finite_error(model: Model, whose: str) -> MtpError:
    if broken := model.checkpoint.broken_tensor():
        cause = f"tensor {broken} of {model.checkpoint.path} holds a NaN or an infinity; download or convert it again"
    elif model.dtype == "float16":
        cause = "FP16 overflow (a value passed 65504); use the BF16 sibling, or --dtype bfloat16"
    else:
        cause = f"a value passed the range of {model.dtype}, so the weights are probably damaged; download them again"
    return MtpError(f"the {whose}'s logits are not finite: {cause}")


def notices(checkpoint: Checkpoint, backend: str, dtype: str) -> list[str]:
    """What a user should know before running the checkpoint."""
    expansion = expansion_notice(checkpoint, backend, dtype)
    return [SYNTHETIC_NOTICE] * checkpoint.synthetic + checkpoint.warnings + ([expansion] if expansion else [])


def resolve_savings(
    checkpoint: Checkpoint, backend: str, dtype: str, kv_type: str, expert_cache: int | str | None
) -> tuple[KvTypes, int | None]:
    """What those requests come to on this model: the KV cache's types, and the slots for experts."""
    config = checkpoint.config
    slots = None if expert_cache is None else slots_for(checkpoint, expert_cache, backend, dtype)
    layers = list(map(config.of_layer, range(len(config.recurrent))))
    sharing, size = max(own.heads // own.kv_heads for own in layers), math.gcd(*(own.head_size for own in layers))
    return resolve_kv_types(kv_type, dtype, sharing, size), slots


def checked_options(options: LoadOptions) -> dict[str, Any]:
    """Every loading setting, checked and in its one spelling."""
    values = resolved(LOADING, options)
    return values | {name: spell(values[name]) for name, spell in SPELLINGS.items() if values[name] is not None}


def open_with(model: Source, options: LoadOptions, sketch_in: Path | None = None) -> Checkpoint:
    """The checkpoint that those settings name. They are all checked before any download."""
    values = checked_options(options)
    head = None if values["head"] is None else resolve(values["head"])
    seeing = (values["mmproj"], values["max_image_tokens"])
    return open_checkpoint(resolve(model), head, values["head_norms"], values["head_wiring"], sketch_in, *seeing)


def default_backend(checkpoint: Checkpoint, dtype: str, expert_cache: int | str | None = None) -> str:
    """The machine's default back end, unless the weights are too large for it and smaller on another."""
    backend = choose_backend(None)
    if BACKENDS[backend].maps_weights:
        return backend
    slots = None if expert_cache is None else slots_for(checkpoint, expert_cache, backend, dtype)
    room = min(filter(None, [memory_limit(), make_ops(backend, dtype).working_set]))
    if leaner := leaner_backend(checkpoint, backend, dtype, slots, room):
        before, after = (size_text(weight_bytes(checkpoint, name, dtype, slots)) for name in (backend, leaner))
        notice = f"using the {leaner} back end, on which the weights take {after}; on {backend} they take {before}"
        warnings.warn(f"{notice}, and it has room for {size_text(room)}", MtpWarning, stacklevel=4)
    return leaner or backend


def instantiate(checkpoint: Checkpoint, **options: Unpack[LoadOptions]) -> Model:
    """Puts an opened checkpoint on a back end."""
    values = checked_options(options)
    dtype, device = values["dtype"] or checkpoint.dtype, values["device"]
    named = values["backend"] or device
    backend = (
        choose_backend(values["backend"], device)
        if named
        else default_backend(checkpoint, dtype, values["expert_cache"])
    )
    kv_types, slots = resolve_savings(checkpoint, backend, dtype, values["kv_type"], values["expert_cache"])
    refuse_oversized(checkpoint, backend, dtype, slots)
    for notice in notices(checkpoint, backend, dtype):
        warnings.warn(notice, MtpWarning, stacklevel=3)
    ops = make_ops(backend, dtype, values["threads"], values["quantize_activations"], device)
    if ops.working_set and (needed := weight_bytes(checkpoint, backend, dtype, slots)) > ops.working_set:
        notice = f"the weights take {size_text(needed)}, and the GPU keeps {size_text(ops.working_set)} resident"
        fix = streaming_advice(checkpoint, backend, dtype, ops.working_set) or "use a smaller quantization"
        warnings.warn(f"{notice}; expect paging, or {fix}", MtpWarning, stacklevel=3)
    stream = ExpertStream(checkpoint, ops, slots, values["file_cache"], values["expert_lookahead"]) if slots else None
    if stream:
        checkpoint.release_pages()  # reading the headers has mapped some experts too
    if BACKENDS[backend].maps_weights:
        checkpoint.map_pages(streamed=bool(stream))
    with ops.loading(release):
        model = Model(checkpoint, ops, values["cheap_drafts"], Savings(kv_types, stream), values["kv_type"])
    if not BACKENDS[backend].maps_weights:
        checkpoint.release_pages()
    return model


def load(model: Source = MODEL.default, **options: Unpack[LoadOptions]) -> Model:
    """Loads a folder, a GGUF file, a Hugging Face id (`ID` or `ID@REVISION`), or `"demo"`."""
    return instantiate(open_with(model, options), **options)


show_settings(load, LOADING)


def load_draft_model(source: Source, target: Model, head: Source | None = None, bits: int | None = None) -> Model:
    """Loads a model to run as `target` does, once. With `bits`, its float matrices are quantized."""
    if (key := (source, head, bits)) not in target.draft_models:
        options: LoadOptions = {"backend": target.backend, "dtype": target.dtype, "threads": target.ops.threads}
        options |= {"quantize_activations": target.ops.quantizes_activations, "head": head, "device": target.ops.device}
        checkpoint = open_with(source, options)
        target.draft_models[key] = instantiate(quantized(checkpoint, bits) if bits else checkpoint, **options)
    return target.draft_models[key]
