"""DSpark: DFlash with a Markov head, which biases each draft by the one before, and a head for confidence."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ..config import ModelConfig
from ..keys import Keys
from ..schema import Spec
from .base import is_speculators, names_architecture
from .dflash import DFlashDesign


def _biased(module: str, rows: int, columns: int) -> dict[str, Spec]:
    return {module: Spec("matrix", (rows, columns)), f"{module}.bias": Spec("vector", (rows,))}


@dataclass(frozen=True, kw_only=True)
class DSparkDesign(DFlashDesign):
    kind = "dspark"
    title = "DSpark"
    section_keys = f"""{DFlashDesign.section_keys} markov_rank markov_head_type enable_confidence_head
        confidence_head_with_markov confidence_head_alpha"""
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = DFlashDesign.fixed | {"projector_type": ("dspark",)}

    markov_rank: int  # 0 without that head
    markov_type: str  # "vanilla", "gated" or "rnn"
    has_confidence: bool
    confidence_reads_markov: bool

    @classmethod
    def claims(cls, keys: Keys) -> bool:
        named = names_architecture(keys, "dspark") or keys.values.get("projector_type") == "dspark"
        return named or (DFlashDesign.claims(keys) and bool(keys.values.get("markov_rank")))

    @classmethod
    def drafts_from_anchor(cls, keys: Keys) -> bool:
        return keys.switch("sample_from_anchor", not keys.switch("dspark_bonus_anchor", False))

    @classmethod
    def fields(cls, keys: Keys, body: ModelConfig, depth: int) -> dict[str, Any]:
        has_confidence = keys.switch("enable_confidence_head", is_speculators(keys))
        reads_markov = has_confidence and keys.switch("confidence_head_with_markov", True)
        return super().fields(keys, body, depth) | {
            "markov_rank": keys.size("markov_rank", 256, least=int(reads_markov)),
            "markov_type": keys.choice("markov_head_type", "vanilla", "gated", "rnn"),
            "has_confidence": has_confidence,
            "confidence_reads_markov": reads_markov,
        }

    def schema(self) -> dict[str, Spec]:
        specs, width, rank = super().schema(), self.body.width, self.markov_rank
        if rank:
            specs["markov_head.markov_w1"] = Spec("matrix", (self.body.vocabulary, rank))
            specs["markov_head.markov_w2"] = Spec("matrix", (self.draft_vocabulary, rank))
        if rank and self.markov_type == "gated":
            specs |= _biased("markov_head.gate_proj", rank, width + rank)
        if rank and self.markov_type == "rnn":
            specs |= _biased("markov_head.joint_proj", 3 * rank, 2 * rank + width)
        if self.has_confidence:
            specs |= _biased("confidence_head.proj", 1, width + rank * self.confidence_reads_markov)
        return specs
