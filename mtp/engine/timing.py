"""The clock of a round."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from .decoding import Block, Decoding


class RoundTimer:
    """Charges the time since it was last told of a step to that step's phase, for the sequences that took it."""

    def __init__(self, batch: Sequence[Decoding]) -> None:
        self._target = batch[0].target
        self._phases = {sequence: {"draft_s": 0.0, "verify_s": 0.0, "rollback_s": 0.0} for sequence in batch}
        self._traffic = self._target.traffic()
        self._began = self._last = time.perf_counter()

    def _charge(self, phase: str, sequences: Iterable[Decoding]) -> None:
        before, self._last = self._last, time.perf_counter()
        for sequence in sequences:
            self._phases[sequence][phase] += self._last - before

    def drafted(self, sequence: Decoding, block: Block | None = None) -> None:
        if block and sequence.synchronised:
            self._target.ops.finish([block.tokens])
        self._charge("draft_s", [sequence])

    def verified(self, sequences: Iterable[Decoding]) -> None:
        self._charge("verify_s", sequences)

    def rolled_back(self, sequence: Decoding) -> None:
        if sequence.synchronised:
            self._target.ops.finish((), sequence.state.layers)
        self._charge("rollback_s", [sequence])

    def times(self, sequence: Decoding, steady: bool = True) -> dict[str, Any]:
        """Its fields of `Round`. Around lazy work a clock measures nothing, unless the host has read the drafts."""
        phases, traffic = self._phases[sequence], self._target.traffic()
        if not sequence.timed:
            phases = {"draft_s": phases["draft_s"]} if sequence.reads_confidence else {}
        wait_s = traffic.wait_s - self._traffic.wait_s if traffic and self._traffic else None
        seconds = self._last - self._began
        return phases | {"seconds": seconds, "wait_s": wait_s, "batch_size": len(self._phases), "steady": steady}
