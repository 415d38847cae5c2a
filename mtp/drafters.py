"""The built-in drafters, to wrap or derive from, and what grows their trees."""

from .speculation.drafters.draft_model import ModelDrafter
from .speculation.drafters.head import HeadDrafter
from .speculation.drafters.head_and_lookup import HeadAndLookupDrafter
from .speculation.drafters.itself import SelfDrafter
from .speculation.drafters.lookup import LookupDrafter
from .speculation.drafters.suffix import SuffixDrafter
from .speculation.trees import grow_tree

__all__ = [
    "HeadAndLookupDrafter",
    "HeadDrafter",
    "LookupDrafter",
    "ModelDrafter",
    "SelfDrafter",
    "SuffixDrafter",
    "grow_tree",
]
