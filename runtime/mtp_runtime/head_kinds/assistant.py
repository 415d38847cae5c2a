"""Gemma 4's assistant: a few narrow layers with queries only, which read the target's own KV cache."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..config import ModelConfig
from ..families.gemma4 import ASSISTANT_TYPES, Gemma4
from ..keys import Keys
from ..schema import Spec, layer_schema
from .base import Design

CENTROIDS, ORDERING = "masked_embedding.centroids", "masked_embedding.token_ordering"
FOLDER = "assistant"  # where a model's own folder may hold it
POSITIONS = ("last", "next")  # for RoPE: that of the last token in the cache, or of the token that it is given
_STORED = {"fc": "pre_projection", "lm_head": "embed_tokens"}  # its own embedding is only an output matrix


@dataclass(frozen=True, kw_only=True)
class AssistantDesign(Design):
    kind = "assistant"
    title = "Gemma 4 assistant"
    section_keys = ""
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {"tie_word_embeddings": (True,)}
    unread = ("lm_head.",)  # a copy of the embedding

    target_width: int
    clusters: int = 0  # of the vocabulary, if only the tokens of the best few are scored
    kept_clusters: int = 0

    @classmethod
    def of(cls, body: ModelConfig, target_width: int, clusters: int = 0, kept: int = 0) -> "AssistantDesign":
        shared: dict[str, Any] = {"taps": (), "draft_vocabulary": body.vocabulary, "speculators": False}
        body = replace(body, logit_cap=0.0)  # no engine applies it
        return cls(body=body, target_width=target_width, clusters=clusters, kept_clusters=kept, **shared)

    @classmethod
    def claims(cls, keys: Keys) -> bool:
        return keys.values.get("model_type") in ASSISTANT_TYPES

    @classmethod
    def target_sizes(cls, top: Keys) -> dict[str, int]:
        text = Keys(top.section("text_config"), top.origin)
        return {"width": top.width("backbone_hidden_size"), "vocabulary": text.size("vocab_size", 2**18, most=2**24)}

    @classmethod
    def body_settings(cls, top: Keys) -> dict[str, Any]:
        text = Keys({"hidden_size_per_layer_input": 0} | top.section("text_config"), top.origin)
        layers = text.size("num_hidden_layers", most=1024)
        text.choice("num_kv_shared_layers", layers, 0)
        for key in ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp"):
            text.choice(key, False)
        return {"model_type": Gemma4.name, "text_config": text.values | {"num_kv_shared_layers": layers}}

    @classmethod
    def fields(cls, keys: Keys, body: ModelConfig, depth: int) -> dict[str, Any]:
        clusters = kept = 0
        if keys.switch("use_ordered_embeddings", False):
            clusters = keys.size("num_centroids", 2048, most=body.vocabulary)
            kept = keys.size("centroid_intermediate_top_k", 32, most=clusters)
            if body.vocabulary % clusters:
                raise keys.refuse("num_centroids", f"a divisor of the vocabulary, {body.vocabulary}")
        return dict(vars(cls.of(body, keys.width("backbone_hidden_size"), clusters, kept)))

    def misfit(self, trunk: ModelConfig) -> str | None:
        if trunk.architecture != Gemma4.name:
            return f"it drafts for Gemma 4, and this model is {trunk.architecture}"
        for layer, sight in enumerate(self.body.sights):
            kind, source = "sliding" if sight.window else "global", trunk.last_cache(sight)
            if source is None:
                return f"it reads a {kind} layer, and this model has none"
            its, ours = (
                f"{c.kv_heads} KV heads of {c.head_size}" for c in (self.body.of_layer(layer), trunk.of_layer(source))
            )
            if its != ours:
                return f"its {kind} layers read {its}, and this model's have {ours}"
            if sight.window > trunk.window:
                return f"its window is {sight.window}, this model's {trunk.window}"
        return None

    def schema(self) -> dict[str, Spec]:
        body = self.body
        specs = {
            "fc": Spec("matrix", (body.width, 2 * self.target_width)),
            "post_projection": Spec("matrix", (self.target_width, body.width)),
            "lm_head": Spec("matrix", (body.vocabulary, body.width)),
            "norm": Spec("norm", (body.width,)),
        }
        for index in range(len(body.recurrent)):
            specs |= layer_schema(body, index)
        if self.clusters:
            specs[CENTROIDS] = Spec("matrix", (self.clusters, body.width))
            specs[ORDERING] = Spec("ids", (body.vocabulary,))
        return specs

    def tables(self) -> dict[str, Spec]:
        return {}

    def stored_names(self, ours: str) -> list[str]:
        bare = _STORED.get(ours, ours)
        return [f"model.{bare}", bare] if bare.startswith(("layers.", "norm", "embed_tokens")) else [bare]
