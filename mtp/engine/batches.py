"""Several generations that share each pass over the weights."""

from collections import deque
from collections.abc import Sequence

from ..settings import BATCH_SIZE
from .generation import Generation, decode_round


def run_together(generations: Sequence[Generation], batch_size: int = BATCH_SIZE.default) -> float | None:
    """Decodes `batch_size` at a time; when one ends, the next takes its place. Returns their total decoding speed."""
    waiting, running, seconds = deque(generations), list[Generation](), 0.0
    with generations[0].model.ops.running():
        while waiting or running:
            while waiting and len(running) < batch_size:
                running.append(waiting.popleft())
                deque(running[-1].prefill(), 0)
            if going := [generation for generation in running if not generation.done]:
                seconds += decode_round(going)
            for generation in running:
                generation.raise_failure()
                if generation.done:
                    generation.release()
            running = [generation for generation in running if not generation.done]
    return sum(len(generation.token_ids) - 1 for generation in generations) / seconds if seconds else None
