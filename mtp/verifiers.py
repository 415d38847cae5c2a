"""The built-in verifiers, to call from your own, and the decorator that says what yours does."""

from .speculation.relaxed import ratio, top_k, typical
from .speculation.verifiers import block, coupled, declare, rejection

__all__ = ["block", "coupled", "declare", "ratio", "rejection", "top_k", "typical"]
