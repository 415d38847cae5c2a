"""Chooses the pairs of arms in a sweep that should agree, and examines each on each prompt."""

import contextlib
import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtp import MtpError
from mtp.settings import SAMPLING, defaults
from mtp_kernels.backends import BACKENDS

from ..analysis.divergence import same_tokens
from ..analysis.divergence.capture import Capture, capture
from ..analysis.divergence.verdict import judge
from ..planning.arms import Arm
from ..planning.config import SweepConfig
from ..planning.config_file import Plugins
from ..planning.given_records import Records
from ..planning.plan import Plan
from ..planning.units import Entry, Unit
from .local import LocalRunner
from .trial import Host

Row = dict[str, Any]
Pair = tuple[Entry, Entry]
_WARM_UP_TOKENS = 8


def _any_dtype(arm: Arm) -> Arm:
    return arm.changed(model=arm.original, cast=False, dtype=None)


def _pairs(entries: Sequence[Entry], numbers: Sequence[int]) -> tuple[list[Pair], list[Pair]]:
    """Those to compare, and the siblings to time on the same tokens."""
    if numbers:
        if len(numbers) != 2 or not all(1 <= number <= len(entries) for number in numbers):
            raise MtpError(f"--arms takes two numbers from 1 to {len(entries)}; `mtp-bench --dry-run` lists the arms")
        pair = (entries[numbers[0] - 1], entries[numbers[1] - 1])
        siblings = pair[0].arm != pair[1].arm and _any_dtype(pair[0].arm) == _any_dtype(pair[1].arm)
        return [pair], [pair] * siblings
    by_arm, alike = {entry.arm: entry for entry in entries}, defaultdict(list)
    for entry in entries:
        alike[_any_dtype(entry.arm)].append(entry)
    twins = [(group[0], other) for group in alike.values() for other in group[1:]]
    pairs = [(by_arm[entry.arm.baseline], entry) for entry in entries if entry.arm.drafter]
    pairs += [pair for pair in twins if not pair[0].arm.drafter]
    if not pairs:
        raise MtpError("there is only plain decoding to compare; give a block size above 1, siblings, or --arms")
    return pairs, [pair for pair in twins if pair[0].arm.drafter] or twins


def _unquantized(pair: Pair) -> Pair:
    """The pair without 8-bit activations, where they would swamp a difference in weights or types."""
    if (
        pair[0].arm.loading == pair[1].arm.loading
        or pair[0].arm.quantize_activations != pair[1].arm.quantize_activations
    ):
        return pair
    first, second = (entry._replace(arm=entry.arm.changed(quantize_activations=False)) for entry in pair)
    return first, second


def _quantizes_activations(arm: Arm) -> bool:
    return bool(arm.quantize_activations and BACKENDS[arm.backend].quantizes_activations and arm.dtype != "float32")


def _promised_equal(first: Arm, second: Arm) -> bool:
    free = {"threads": None, "head": None, "head_norms": "", "head_wiring": "", "cheap_drafts": True}
    return BACKENDS[first.backend].batch_invariant and first.changed(**free).loading == second.changed(**free).loading


@dataclass
class Study:
    config: SweepConfig
    plugins: Plugins
    arm_numbers: Sequence[int] = ()
    say: Callable[[str], None] = lambda text: None
    progress: Callable[[int, int], None] = lambda done, total: None
    records: Records | None = None

    def __post_init__(self) -> None:
        if self.config.servers and not self.config.parts:
            raise MtpError("diverge looks inside the model, which a server does not allow; name a model")
        if self.config.servers:
            self.say("diverge looks inside the model, so it leaves out the servers")
        once = self.config.model_copy(update={"repeats": 1, "record": None, "servers": None})
        self.plan = Plan(once, self.plugins, records=self.records)
        greedy = [
            entry._replace(arm=entry.arm.changed(**defaults(SAMPLING)).simplified()) for entry in self.plan.entries
        ]
        if any(entry.arm != other.arm for entry, other in zip(greedy, self.plan.entries, strict=True)):
            self.say("diverge decodes greedily, so it ignores the temperature and the penalties")
        if any(entry.names["lossy"] for entry in greedy):
            self.say("a lossy arm's text is meant to differ, so diverge leaves it out; --quality measures it")
            if any(1 <= n <= len(greedy) and greedy[n - 1].names["lossy"] for n in self.arm_numbers):
                raise MtpError("one of those arms is lossy; choose others with --arms")
            greedy = [entry for entry in greedy if self.arm_numbers or not entry.names["lossy"]]
        if not self.arm_numbers:  # of arms that are now equal, the first
            greedy = list({entry.arm: entry for entry in reversed(greedy)}.values())[::-1]
        self._pairs, self._siblings = _pairs(greedy, self.arm_numbers)
        for first, second in self._pairs:
            for key in ("original", "prompts", "context_length", "raw", "thinking", "mmproj", "max_image_tokens"):
                if getattr(first.arm, key) != getattr(second.arm, key):
                    what = "model" if key == "original" else key
                    raise MtpError(f"those arms differ in {what}, so they need not agree; choose others with --arms")

    def _units(self, pair: Pair) -> Iterator[Unit]:
        return self.plan.units(pair[:1], {})

    def _start(self, runner: LocalRunner, unit: Unit, entry: Entry, **changes: Any) -> tuple[Any, Any]:
        host, job = runner.host(entry), runner.job(unit, entry, [])
        assert isinstance(host, Host)
        return host.model(job), host.generation(job, host.prompt_ids(job), **changes)

    def _examine(self, runner: LocalRunner, unit: Unit, pair: Pair) -> Row:
        captures: list[Capture] = [capture(*self._start(runner, unit, entry)) for entry in pair]
        arms, checkpoint = [entry.arm for entry in pair], self.plan.checkpoint(pair[0].arm)
        packed = any(not weight.is_float for _, weight in checkpoint.weights())
        quantized = packed and any(map(_quantizes_activations, arms))
        row = judge(captures[0], captures[1], _promised_equal(*arms), quantized)
        tokenizer, at = checkpoint.tokenizer, row["token"]
        assert tokenizer
        texts = {"texts": None, "before": None}
        if at is not None:
            before = tokenizer.decode(captures[0].tokens[max(0, at - 8) : at])
            texts = {"texts": [tokenizer.decode([token]) for token in row["token_ids"]], "before": before}  # type: ignore[dict-item]
        place = {
            "first": pair[0].name,
            "second": pair[1].name,
            "prompt_index": unit.index,
            "category": unit.prompt.category,
            "record_id": unit.prompt.id,
        }
        return place | row | texts | {"model": arms[0].original, "synthetic": checkpoint.synthetic}

    def _on_same_tokens(self, runner: LocalRunner, pair: Pair, step: Callable[[], None]) -> Row | None:
        """Times two siblings on one text. They take turns at writing it and at going first."""
        measured = []
        for place, unit in enumerate(self._units(pair)):
            script = self._start(runner, unit, pair[place % 2])[1].run().token_ids
            runs = {}
            for which in ((0, 1), (1, 0))[place // 2 % 2] if len(script) > 1 else ():
                self._start(runner, unit, pair[which], max_tokens=min(_WARM_UP_TOKENS, len(script)))[1].run()
                model, generation = self._start(runner, unit, pair[which], max_tokens=len(script), ignore_eos=True)
                runs[which] = same_tokens.follow(model.target, generation, script)
            measured += [[runs[0], runs[1]]] if runs else []
            step()
        return {"first": pair[0].name, "second": pair[1].name, **same_tokens.split(measured)} if measured else None

    def run(self) -> tuple[list[Row], list[Row]]:
        """A row for each pair and prompt, and one for each pair of siblings."""
        total = sum(len(self.plan.prompts[pair[0].arm.prompts]) for pair in (*self._pairs, *self._siblings))
        done, rows = itertools.count(1), []
        self.plan.check_siblings(self.say)
        parent = Path(self.config.out) if self.config.out and Path(self.config.out).is_dir() else None
        with (
            tempfile.TemporaryDirectory(prefix=".diverge-", dir=parent) as scratch,
            contextlib.closing(LocalRunner(Path(scratch), "none", self.plugins, self.say)) as runner,
        ):
            for pair in map(_unquantized, self._pairs):
                for unit in self._units(pair):
                    rows.append(self._examine(runner, unit, pair))
                    self.progress(next(done), total)
            timed = [self._on_same_tokens(runner, p, lambda: self.progress(next(done), total)) for p in self._siblings]
        return rows, list(filter(None, timed))
