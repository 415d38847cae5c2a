"""Keeps a lazy back end busy in plain decoding, by starting the next pass before the host waits for this one."""

from collections.abc import Mapping, Sequence

from .decoding import Block, Decoding, Verification
from .verification import verify


class RunAhead:
    """One round's part in that. A row that is queued behind a stop token stays speculative, and is never kept."""

    def __init__(self, batch: Sequence[Decoding]) -> None:
        self.started = {sequence: sequence.queued for sequence in batch if sequence.queued}
        self.waiting = [sequence for sequence in batch if not sequence.queued]
        for sequence in self.started:
            sequence.queued = None

    @staticmethod
    def can_follow(passes: Mapping[Decoding, Verification]) -> bool:
        """Whether the next pass needs nothing from the host: no drafts now or then, and its input on the device."""
        return all(
            not (sequence.timed or sequence.failure or verified.block.drafts or verified.verdict.choices is None)
            and sequence.allowed > 1
            and sequence.will_rest()
            for sequence, verified in passes.items()
        )

    @staticmethod
    def follow(passes: Mapping[Decoding, Verification]) -> None:
        """Starts the next pass, on the tokens that these choose, and only then waits for them."""
        blocks = {sequence: Block(verified.verdict.choices) for sequence, verified in passes.items()}
        for sequence, queued in verify(blocks).items():
            sequence.queued = queued
        for sequence, verified in passes.items():
            sequence.accept(verified)
