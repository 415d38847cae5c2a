"""mlx-lm and mlx-vlm behind one interface, each through its own decode loop. Importing this needs MLX."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

from mtp.settings import SAMPLING
from mtp_runtime.families import family_of
from mtp_runtime.read.opening import open_checkpoint

Settings = Mapping[str, Any]  # the sampling settings that are off their defaults; the peers use our names for them


def _penalties(sampling: Settings, length: int) -> dict[str, Any]:
    """The penalties, over a window of that length. The peers' own is 20 tokens, and ours has no end."""
    given = {name: value for name, value in sampling.items() if name.endswith("_penalty")}
    return given | {name.replace("penalty", "context_size"): length for name in given}


def _cuts(sampling: Settings) -> dict[str, Any]:
    return {name: value for name, value in sampling.items() if SAMPLING[name].needs_temperature}


def _kv(bits: int | None) -> dict[str, Any]:
    return {"kv_bits": bits, "kv_group_size": 32, "quantized_kv_start": 0} if bits else {}


class MlxLm:
    def __init__(self, model: str) -> None:
        from mlx_lm.utils import load_model

        self.model, _ = load_model(Path(model))

    def tokens(
        self, ids: Sequence[int], count: int, drafts: int, sampling: Settings, kv_bits: int | None = None
    ) -> Iterator[Any]:
        """Yields each token once the host has it."""
        from mlx_lm.generate import generate_step
        from mlx_lm.sample_utils import make_logits_processors, make_sampler

        sampler = make_sampler(sampling.get("temperature", 0), **_cuts(sampling))
        processors = make_logits_processors(**_penalties(sampling, len(ids) + count))
        yield from generate_step(
            mx.array(ids), self.model, max_tokens=count, sampler=sampler, logits_processors=processors, **_kv(kv_bits)
        )

    def rounds(self) -> list[tuple[int, int]]:
        """The drafts made and accepted in each round of its latest run with drafts."""
        return []


def _drafter_folder(model: Path, scratch: Path) -> Path:
    """Where mlx-vlm can load the head. It finds `mtp.*` tensors itself, but needs `language_model.mtp.*` split out."""

    def head_part(named: dict[str, Any]) -> dict[str, Any]:
        prefix = "language_model.mtp."
        return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}

    head = head_part(
        {name: array for file in model.glob("model*.safetensors") for name, array in mx.load(str(file)).items()}
    )
    if not head:
        return model
    config = json.loads((model / "config.json").read_text(encoding="utf-8-sig"))
    kind = family_of(open_checkpoint(model).config).drafter_type
    settings = {"model_type": kind, "text_config": config.get("text_config", config)}
    if quantization := config.get("quantization"):
        settings["quantization"] = {key: value for key, value in quantization.items() if "." not in key} | head_part(
            quantization
        )
    mx.save_safetensors(str(scratch / "model.safetensors"), head, {"format": "mlx"})
    (scratch / "config.json").write_text(json.dumps(settings))
    return scratch


class MlxVlm:
    def __init__(self, model: str, head: str | None = None, drafts: bool = False) -> None:
        from mlx_vlm.speculative.drafters import load_drafter
        from mlx_vlm.utils import load_model

        self.model = load_model(Path(model))
        if drafts:
            with tempfile.TemporaryDirectory() as scratch:
                self._drafter, self._kind = load_drafter(head or str(_drafter_folder(Path(model), Path(scratch))))

    def tokens(
        self, ids: Sequence[int], count: int, drafts: int, sampling: Settings, kv_bits: int | None = None
    ) -> Iterator[Any]:
        from mlx_vlm.generate import generate_step

        options = {"temperature": 0, **sampling, **_penalties(sampling, len(ids) + count), **_kv(kv_bits)}
        if sampling.get("temperature"):
            options["seed"] = 0  # with a seed, it draws a block's tokens at once
        if drafts:
            options |= {"draft_model": self._drafter, "draft_kind": self._kind, "draft_block_size": drafts + 1}
            options["prefill_step_size"] = None  # or it primes the head with the last prompt token only
        yield from generate_step(mx.array([ids]), self.model, None, None, max_tokens=count, **options)

    def rounds(self) -> list[tuple[int, int]]:
        return list(zip(self._drafter.draft_lens, map(int, self._drafter.accept_lens), strict=True))
