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
    def _could_follow(sequence: Decoding, verified: Verification) -> bool:
        """Whether this pass has no drafts, and leaves the next one's input on the device."""
        return not (sequence.timed or sequence.failure or verified.block.drafts or verified.verdict.choices is None)

    @classmethod
    def can_follow(cls, passes: Mapping[Decoding, Verification]) -> bool:
        """Whether the next pass needs nothing from the host."""
        return all(
            cls._could_follow(sequence, verified) and sequence.allowed > 1 and sequence.will_rest()
            for sequence, verified in passes.items()
        )

    def is_steady(self, sequence: Decoding, verified: Verification) -> bool:
        """False at the ends of a run of overlapped passes: the first round builds two, and the last builds none."""
        return bool(sequence in self.started and sequence.queued) or not self._could_follow(sequence, verified)

    @staticmethod
    def follow(passes: Mapping[Decoding, Verification]) -> None:
        """Starts the next pass, on the tokens that these choose, and only then waits for them."""
        blocks = {sequence: Block(verified.verdict.choices) for sequence, verified in passes.items()}
        for sequence, block in blocks.items():
            sequence.sampler.ahead = block.tokens
        for sequence, queued in verify(blocks).items():
            sequence.queued = queued
        for sequence, verified in passes.items():
            sequence.accept(verified)
