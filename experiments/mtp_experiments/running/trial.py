"""One trial: a job and a loaded model in, and what was measured out."""

import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mtp import Model, load
from mtp.engine.generation import Generation, decode_round
from mtp.prompt_files import Content, PromptRecord
from mtp.settings import DECODING, LOADING, only
from mtp.speculation.registry import ROLES
from mtp_kernels.backends import BACKENDS

from ..analysis import quality
from ..planning.arms import Arm
from ..planning.config_file import Plugins
from ..planning.prompt_sets import token_ids
from . import hardware, untimed_passes
from .failures import failure

_WARM_UP_TOKENS, _WARM_UP_PROMPT = 16, 64


@dataclass(frozen=True)
class Job:
    arm: Arm
    source: str  # the arm's model, or where its cast is
    prompt: PromptRecord
    content: Content  # the conversation up to this turn
    padding: str
    seed: int
    record: int = 0  # depths, for the untimed passes
    calibrate: int = 0
    keep_pieces: bool = False
    companions: Sequence[PromptRecord] = ()  # the rest of its batch
    reference: str | None = None  # a file of logits to score against
    writes_reference: bool = False  # it makes that file, and is no trial


def repeated_fourgrams(tokens: Sequence[int]) -> tuple[int, int]:
    """How many of a text's 4-grams of tokens occurred earlier in it, and how many it has."""
    grams = [tuple(tokens[at : at + 4]) for at in range(len(tokens) - 3)]
    return len(grams) - len(set(grams)), len(grams)


def _outputs(model: Model, generation: Generation, keep_pieces: bool) -> dict[str, Any]:
    result, ops, rounds = generation.result(), model.ops, generation.rounds
    row = asdict(result) | dict(
        zip(("repeated_4grams", "all_4grams"), repeated_fourgrams(result.token_ids), strict=True)
    )
    del row["policy"]
    row |= {
        "checkpoint_digest": model.checkpoint.digest,
        "threads": ops.threads,
        "quantize_activations": ops.quantizes_activations,
        "shortlisted": bool(result.drafted and model.head and model.head.is_cheap),
        "round_drafted": [len(finished.drafts) for finished in rounds],
        "round_s": [finished.seconds for finished in rounds],
        "dropped": sum(len(finished.dropped) for finished in rounds),
    }
    for cost in ("draft_s", "verify_s", "rollback_s", "distinct_experts"):
        row[cost] = None if ops.lazy else sum(getattr(finished, cost) or 0 for finished in rounds)
    for phase, spent in generation.costs.items():
        row |= {f"phase_{phase}_s": spent.seconds, f"phase_{phase}_bytes": spent.bytes}
    if keep_pieces and (tokenizer := model.checkpoint.tokenizer):
        # A drafted stop token ends its round without counting as accepted, but it was not wrong.
        unused = ((r.drafts[r.accepted :], r.tokens[-1:]) for r in rounds)
        rejected = [tokenizer.decode(drafts if drafts[:1] != last else ()) for drafts, last in unused]
        row |= {"pieces": tokenizer.token_texts(result.token_ids), "round_rejected": rejected}
    return row


def _run_beside(generation: Generation, companions: Sequence[Generation]) -> int:
    """Decodes it in a batch with its companions. Returns the tokens that those decoded meanwhile."""
    batch = [generation, *companions]
    with generation.model.ops.running():
        for each in batch:
            deque(each.prefill(), 0)
        with generation.profiled():
            while not generation.done:
                decode_round([each for each in batch if not each.done])
                for each in batch:
                    each.raise_failure()
    return sum(len(each.token_ids) - 1 for each in companions)


class Host:
    """Holds one loaded model in this process, for the arms that can share it."""

    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._model: Model | None = None
        self._warm: set[Arm] = set()
        self._learnt: dict[Arm, dict[Any, Any]] = {}  # so that no arm's `auto` learns from another's

    def model(self, job: Job) -> Model:
        if self._model is None:
            self._model = load(job.source, **only(LOADING, vars(job.arm)))
            checkpoint, streamed = self._model.checkpoint, bool(job.arm.expert_cache)
            if streamed and checkpoint.digest:  # which maps a little of every layer's experts
                checkpoint.release_pages()
            if BACKENDS[self._model.backend].maps_weights:
                checkpoint.touch_pages(streamed)
        return self._model

    def prompt_ids(self, job: Job) -> list[int]:
        return token_ids(self.model(job).checkpoint, job.arm, job.prompt, job.content, job.padding)

    def generation(self, job: Job, ids: list[int], **changes: Any) -> Generation:
        arm = job.arm
        options: Any = only(DECODING, vars(arm)) | {"seed": job.seed}
        options |= {role: self._plugins.get(f"{role}:{options[role]}", options[role]) for role in ROLES}
        self.model(job).lasting = self._learnt.setdefault(arm, {})
        return Generation(self.model(job), ids, **options | changes)

    def _companions(self, job: Job) -> list[Generation]:
        """The rest of its batch. They go on past their stop tokens, so that the batch stays full."""
        checkpoint, arm = self.model(job).checkpoint, job.arm
        endless = {"ignore_eos": True, "max_tokens": arm.max_tokens * (arm.block_size or 1)}
        prompts = (token_ids(checkpoint, arm, prompt, prompt.content, job.padding) for prompt in job.companions)
        return [self.generation(job, ids, seed=job.seed + at, **endless) for at, ids in enumerate(prompts, 1)]

    def _measure(self, job: Job) -> dict[str, Any]:
        model, ids, arm = self.model(job), self.prompt_ids(job), job.arm

        def start(**changes: Any) -> Generation:
            return self.generation(job, ids, **changes)

        if job.reference and job.writes_reference:
            answer = start(max_tokens=min(arm.max_tokens, quality.MOST_TOKENS)).run().token_ids
            quality.write_reference(model, ids, answer, Path(job.reference))
            return {"status": "ok"}
        if arm not in self._warm:
            tokens = min(_WARM_UP_TOKENS, arm.max_tokens)
            self.generation(job, ids[-_WARM_UP_PROMPT:], max_tokens=tokens, ignore_eos=True).run()
            self._warm.add(arm)
        generation, companions, ops = start(), self._companions(job), model.ops
        ops.take_peak_bytes()
        with hardware.watching() as watched:
            beside = _run_beside(generation, companions)
        peak = ops.take_peak_bytes()
        row = {"status": "ok", **_outputs(model, generation, job.keep_pieces), **watched}
        row["peak_mlx_mb"] = None if peak is None else peak / 1e6
        row["companion_tokens"] = beside
        if beside:
            row["decode_tok_s"] += beside / row["decode_s"]
        del generation, companions
        if job.reference:
            row |= quality.against_reference(model, Path(job.reference))
        if job.record:
            row |= untimed_passes.trace(model, start, job.record)
        if job.calibrate:
            row |= untimed_passes.calibration(model, start, job.calibrate, arm.max_tokens, job.seed)
        return row

    def measure(self, job: Job) -> dict[str, Any]:
        """The job's row. A failure is a result too, and `warnings` is for the caller to pass on."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                row = self._measure(job)
            except Exception as error:  # such as a bug in a researcher's drafter
                row = failure(error)
        return row | {"warnings": [str(warning.message) for warning in caught]}

    def close(self) -> None:
        if self._model:
            self._model.checkpoint.release_pages()
        self._model = None
