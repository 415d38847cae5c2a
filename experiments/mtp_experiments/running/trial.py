"""One trial: a job and a loaded model in, and what was measured out."""

import base64
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mtp import Model, Round, load
from mtp.engine.generation import Generation
from mtp.prompt_files import Content, PromptRecord
from mtp.settings import DECODING, LOADING, only
from mtp.speculation.paths import chain
from mtp.speculation.registry import ROLES
from mtp_kernels.backends import BACKENDS

from ..analysis import quality
from ..planning.arms import Arm
from ..planning.config_file import Plugins
from ..planning.prompt_sets import token_ids
from . import hardware, untimed_passes
from .failures import failure
from .memories import Memories, Memory, drafters_copy
from .routing_recorder import RoutingRecorder
from .token_pass import Script, token_notes
from .untimed_passes import run_beside

WARM_UP_TOKENS, _WARM_UP_PROMPT = 16, 64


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
    leads: bool = True  # else those are run only if a deeper arm's cannot stand for its own
    notes_tokens: bool = False
    records_routing: bool = False
    repeat: int = 0
    trials_before: int = 0  # of its arm and repeat
    keep_pieces: bool = False
    companions: Sequence[PromptRecord] = ()  # the rest of its batch
    reference: str | None = None  # a file of logits to score against
    writes_reference: bool = False  # it makes that file, and is no trial


def repeated_fourgrams(tokens: Sequence[int]) -> tuple[int, int]:
    """How many of a text's 4-grams of tokens occurred earlier in it, and how many it has."""
    grams = [tuple(tokens[at : at + 4]) for at in range(len(tokens) - 3)]
    return len(grams) - len(set(grams)), len(grams)


def _wrong(finished: Round) -> Sequence[int]:
    """The first line of drafts that the accepted ones lead to."""
    parents, wrong = finished.parents or chain(len(finished.drafts)), []
    node = finished.path[-1] if finished.accepted else -1
    while node in parents:
        wrong.append(finished.drafts[node := parents.index(node)])
    # A drafted stop token ends its round without counting as accepted, but it was not wrong.
    return () if wrong[:1] == [finished.tokens[-1]] else wrong


def _outputs(model: Model, generation: Generation, keep_pieces: bool) -> dict[str, Any]:
    result, ops, rounds = generation.result(), model.ops, generation.rounds
    row = asdict(result) | dict(
        zip(("repeated_4grams", "all_4grams"), repeated_fourgrams(result.token_ids), strict=True)
    )
    del row["policy"], row["lossy"]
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
    if result.round_parents:
        row["round_judged"] = [finished.judged for finished in rounds]
        paths = ((set(finished.path), len(finished.drafts)) for finished in rounds)
        row["draft_accepted"] = [index in path for path, count in paths for index in range(count)]
    if result.drafted and (tokenizer := model.tokenizer):
        drafts = [token for finished in rounds for token in finished.drafts]
        texts = {token: tokenizer.token_bytes(token).decode(errors="backslashreplace") for token in set(drafts)}
        row["draft_texts"] = [texts[token] for token in drafts]
    if keep_pieces and (tokenizer := model.tokenizer):
        rejected = [tokenizer.decode(_wrong(finished)) for finished in rounds]
        row |= {"pieces": tokenizer.token_texts(result.token_ids), "round_rejected": rejected}
    return row


class Host:
    """Holds one loaded model in this process, for the arms that can share it."""

    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._model: Model | None = None
        self._warm: set[Arm] = set()
        self._memories = Memories()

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

    def generation(self, job: Job, ids: list[int], memory: Memory | None = None, **changes: Any) -> Generation:
        """A sequence of the job's arm. Without a memory, its drafter starts empty, and what it learns is lost."""
        arm = job.arm
        options: Any = only(DECODING, vars(arm)) | {"seed": job.seed}
        options |= {role: self._plugins.get(f"{role}:{options[role]}", options[role]) for role in ROLES}
        self.model(job).lasting = self._memories.empty(arm) if memory is None else memory
        return Generation(self.model(job), ids, **options | changes)

    def _batch(self, job: Job, ids: list[int], memory: Memory, **changes: Any) -> list[Generation]:
        """Its sequence and the rest of its batch. Those go on past their stop tokens, so that the batch stays full."""
        checkpoint, arm = self.model(job).checkpoint, job.arm
        endless = {"ignore_eos": True, "max_tokens": arm.max_tokens * changes.get("block_size", arm.block_size)}
        prompts = (token_ids(checkpoint, arm, prompt, prompt.content, job.padding) for prompt in job.companions)
        # Their answers are later trials' too, so they must not teach the memory.
        rest = [self.generation(job, p, seed=job.seed + at, **changes | endless) for at, p in enumerate(prompts, 1)]
        return [self.generation(job, ids, memory, **changes), *rest]

    def _untimed(self, job: Job, ids: list[int], memory: Memory, played: Script, own_depth: bool) -> dict[str, Any]:
        """The passes that follow a trial. Each starts from the memory that the trial started from."""
        model, arm, row = self.model(job), job.arm, dict[str, Any]()

        def start(**changes: Any) -> Generation:
            return self.generation(job, ids, drafters_copy(memory, model), **changes)

        def start_batch(**changes: Any) -> list[Generation]:
            return self._batch(job, ids, drafters_copy(memory, model), **changes)

        if job.reference:
            row |= quality.against_reference(model, Path(job.reference), ids)
        if job.notes_tokens:
            row |= token_notes(start, played)
        if job.record and (job.leads or own_depth):
            row |= untimed_passes.trace(model, start, arm.block_size - 1 if own_depth else job.record)
        if job.calibrate and (job.leads or own_depth):
            depth = arm.block_size - 1 if own_depth else job.calibrate
            row |= untimed_passes.calibration(model, start_batch, depth, arm.max_tokens, job.seed, bool(arm.tree_nodes))
        return row

    def _measure(self, job: Job) -> dict[str, Any]:
        model, ids, arm = self.model(job), self.prompt_ids(job), job.arm
        if job.reference and job.writes_reference:
            answer = self.generation(job, ids, max_tokens=min(arm.max_tokens, quality.MOST_TOKENS)).run().token_ids
            quality.write_reference(model, ids, answer, Path(job.reference))
            return {"status": "ok"}
        if arm not in self._warm:
            tokens = min(WARM_UP_TOKENS, arm.max_tokens)
            with RoutingRecorder(model).watching() if job.records_routing else nullcontext():
                self.generation(job, ids[-_WARM_UP_PROMPT:], max_tokens=tokens, ignore_eos=True).run()
            self._warm.add(arm)
        memory, seen = self._memories.of(arm, job.repeat), self._memories.trials
        before = drafters_copy(memory, model) if job.record or job.calibrate or job.notes_tokens else {}
        (generation, *companions), ops = self._batch(job, ids, memory), model.ops
        own_depth = bool(arm.tree_nodes or (generation.drafter and not generation.drafter.drafts_are_prefixes))
        recorder = RoutingRecorder(model)
        ops.take_peak_bytes()
        with hardware.watching() as watched, recorder.watching() if job.records_routing else nullcontext():
            bars = run_beside(generation, companions, recorder.after_chunk)
        beside = sum(len(each.token_ids) - 1 for each in companions)
        peak, remembers = ops.take_peak_bytes(), len(memory) > len(self._memories.empty(arm))
        row = {"status": "ok", **_outputs(model, generation, job.keep_pieces), **watched}
        row |= {"peak_mlx_mb": None if peak is None else peak / 1e6, "companion_tokens": beside}
        row |= {"own_depth": own_depth, "remembers": remembers}
        row["memory_lost"] = remembers and seen[arm, job.repeat] != job.trials_before
        seen[arm, job.repeat] += 1
        if beside:
            row["decode_tok_s"] += beside / row["decode_s"]
        if job.records_routing:
            row["routing"] = base64.b64encode(recorder.record(generation).encoded()).decode()
        del companions, recorder
        played = Script(generation.token_ids[0], generation.rounds, bars)
        del generation
        return row | self._untimed(job, ids, before, played, own_depth)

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
