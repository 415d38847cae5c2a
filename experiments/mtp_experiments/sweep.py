"""Runs every arm on every prompt."""

import os
import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from mtp import Model, MtpError
from mtp.generation import Generation, checked_block_size, prompt_ids
from mtp.model import instantiate
from mtp_kernels.backends import choose_backend
from mtp_runtime.checkpoint import Checkpoint

from . import results, subjects
from .config import SweepConfig, load_config
from .prompts import BUNDLED, Prompt, read_prompts

_WARM_UP_TOKENS = 16


@dataclass
class Sweep:
    """Making one checks everything that can be checked without loading a model."""

    config: SweepConfig
    say: Callable[[str], None] = lambda text: None
    progress: Callable[[int, int], None] = lambda done, total: None

    def __post_init__(self) -> None:
        config = self.config
        self.out: Path | None = None  # known once it runs
        self._backend = choose_backend(config.backend)
        self._source = Path(config.prompts or BUNDLED)
        self._prompts = read_prompts(self._source)
        self._first = subjects.open_first(config)
        self._blocks = sorted({1, *(checked_block_size(self._first, size) for size in config.block_size or [None])})
        self._ids = [self._encode(prompt) for prompt in self._prompts]

    def _encode(self, prompt: Prompt) -> list[int]:
        try:
            return prompt_ids(self._first, prompt.content, self.config.raw, self.config.thinking)
        except MtpError as error:
            raise MtpError(f"{self._source}, line {prompt.line}: {error}") from error

    def _generate(self, model: Model, prompt: int, block_size: int, max_tokens: int) -> Generation:
        generation = Generation(
            model, self._ids[prompt], block_size=block_size, max_tokens=max_tokens, ignore_eos=self.config.ignore_eos
        )
        generation.run()
        return generation

    def _trials(self, resident: list[Checkpoint]) -> Iterator[dict[str, Any]]:
        """A prompt's arms run together in a seeded order, so that drift in speed hits them alike."""
        config = self.config
        models = [
            instantiate(
                c, self._backend, config.dtype, config.threads, config.quantize_activations, config.cheap_drafts
            )
            for c in resident
        ]
        arms = [(model, block_size) for model in models for block_size in self._blocks]
        for model in models:
            if model.backend == "cpu":
                model._checkpoint.touch_pages()
            threads = f", {count} threads" if (count := model._target.ops.threads) else ""
            self.say(f"running {model.dtype} on {model.backend} ({model.simd}{threads})")
        for model, block_size in arms:
            self._generate(model, 0, block_size, min(_WARM_UP_TOKENS, config.max_tokens))
        order = random.Random(config.seed)
        for repeat in range(config.repeats):
            for index, prompt in enumerate(self._prompts):
                for model, block_size in order.sample(arms, len(arms)):
                    generation = self._generate(model, index, block_size, config.max_tokens)
                    yield results.trial_row(self._name(model), model, generation, index, prompt, repeat)

    def _name(self, model: Model) -> str:
        siblings = self.config.siblings
        if siblings is None:
            return self.config.model or "demo"
        return (siblings.float16 if model.dtype == "float16" else None) or siblings.bfloat16

    def run(self) -> pd.DataFrame:
        """Finished trials are saved even if a later one fails or is interrupted."""
        with results.claimed_folder(self.config.out) as self.out:
            self._run_into(self.out)
        return results.read_trials(self.out)

    def _run_into(self, out: Path) -> None:
        config, rows = self.config, []
        try:
            with tempfile.TemporaryDirectory(prefix=".sibling-", dir=out) as scratch:
                checkpoints = [
                    self._first,
                    *filter(None, [subjects.open_second(config, self._first, Path(scratch), self.say)]),
                ]
                groups = [checkpoints]
                if len(checkpoints) > 1 and not subjects.fit_together(checkpoints, self._backend):
                    self.say("the siblings do not fit in memory together, so they run one after the other")
                    groups = [[checkpoint] for checkpoint in checkpoints]
                total = len(checkpoints) * len(self._blocks) * len(self._prompts) * config.repeats
                for resident in groups:
                    for row in self._trials(resident):
                        rows.append(row)
                        self.progress(len(rows), total)
                    for checkpoint in resident:
                        checkpoint.release_pages()
        finally:
            resolved = config.model_copy(
                update={"block_size": tuple(self._blocks), "backend": self._backend, "out": None}
            )
            results.save(out, rows, resolved)


def run_sweep(config: str | os.PathLike[str] | None = None, **settings: Any) -> pd.DataFrame:
    """Runs a sweep, saves it as `mtp-bench` does, and returns its trials.

    Args:
        config: A YAML file.
        settings: Any of that file's keys, such as `block_size=[2, 3]`. They override it.
    """
    return Sweep(load_config(None if config is None else Path(config), settings)).run()
