"""What MLX's allocator holds: live arrays, and the freed buffers that it keeps to use again."""

import mlx.core as mx


class Allocator:
    """The process has one. Its total only falls when the cache is cleared, so that is when its peak is noted."""

    def __init__(self) -> None:
        self._peak = 0

    def clear_cache(self) -> None:
        self._peak = max(self._peak, mx.get_active_memory() + mx.get_cache_memory())
        mx.clear_cache()

    def take_peak_bytes(self) -> int:
        """The most that it has held since the last call."""
        self.clear_cache()
        peak, self._peak = max(self._peak, mx.get_peak_memory()), 0
        mx.reset_peak_memory()
        return int(peak)


ALLOCATOR = Allocator()
