"""The kinds of head beside MTP's, a file each: its config keys, in each published layout, and its tensors."""

from ..keys import Keys
from .assistant import AssistantDesign
from .base import Design, flattened
from .dflash import DFlashDesign
from .dflash2 import DFlash2Design
from .dspark import DSparkDesign
from .eagle3 import Eagle3Design

# A DSpark or DFlash 2 config looks like DFlash's too, so those are asked first.
DESIGNS: tuple[type[Design], ...] = (AssistantDesign, DSparkDesign, DFlash2Design, DFlashDesign, Eagle3Design)


def kind_in_config(top: Keys) -> type[Design] | None:
    """The kind of head that a config describes. None for an MTP head's, or a whole model's."""
    if "speculators_model_type" in top.values:
        named = {design.kind: design for design in DESIGNS if design is not AssistantDesign}
        return named[top.choice("speculators_model_type", *named)]
    keys = flattened(top)
    return next((design for design in DESIGNS if design.claims(keys)), None)
