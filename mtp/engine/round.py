"""The decode loop's round. Plain decoding is the case with no drafts, and one sequence is a batch of one."""

from collections.abc import Sequence

from ..speculation.contracts import Round
from .decoding import Decoding
from .run_ahead import RunAhead
from .timing import RoundTimer
from .verification import verify


def play_round(batch: Sequence[Decoding]) -> list[Round | None]:
    """Plays a round for each sequence, none of which may be done. One that fails in it has None."""
    timer, ahead = RoundTimer(batch), RunAhead(batch)

    # Draft: each sequence's last token, and guesses at those that follow it.
    blocks = {}
    for sequence in ahead.waiting:
        blocks[sequence] = sequence.draft(len(batch))
        timer.drafted(sequence, blocks[sequence])

    # Verify: one pass of the target scores every row of every block.
    passes = ahead.started | verify(blocks)
    timer.verified(blocks)

    runs_ahead = ahead.can_follow(passes)
    for sequence, verified in passes.items():
        # Accept: the drafts that the target agrees with, and one token of its own. Without drafts, that is one row.
        rows = [0] if runs_ahead else sequence.accept(verified)
        timer.verified([sequence])
        # Roll back: the state keeps those rows, and forgets the rest.
        sequence.state.commit(rows)
        timer.rolled_back(sequence)
    if runs_ahead:
        ahead.follow(passes)
        timer.verified(passes)

    for sequence, verified in passes.items():
        sequence.emit(verified)
        timer.drafted(sequence)
    return [each.conclude(passes[each], timer.times(each, ahead.is_steady(each, passes[each]))) for each in batch]
