"""A stand-in's assistant, for Gemma 4. It passes on the embedding's first columns, all that `lm_head` reads."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mtp_kernels.weights import Weight
from mtp_runtime.checkpoint import HeadWeights
from mtp_runtime.config import ModelConfig, Sight
from mtp_runtime.head_kinds.assistant import AssistantDesign
from mtp_runtime.schema import Tensors
from mtp_runtime.write.tensors import Parameter, Storage

from .planting import Planter

NARROWEST = 256


def assistant_width(trunk: ModelConfig) -> int:
    return NARROWEST if trunk.layer_input_width or trunk.width <= 1024 else 1024


def _design(trunk: ModelConfig) -> AssistantDesign:
    """The shape of the published ones: three sliding layers and a global one, with MLPs eight times as wide."""
    width, sights = assistant_width(trunk), (*[Sight(trunk.window)] * 3, Sight())
    layers = replace(trunk, recurrent=(False,) * 4, sights=sights, shared_kv_layers=4, doubles_mlps=False, tied=True)
    return AssistantDesign.of(
        replace(layers, width=width, mlp_width=8 * width, moe=None, layer_input_width=0), trunk.width
    )


def planted_assistant(trunk: Planter, output: Storage, origin: Path) -> HeadWeights:
    """Its `lm_head` has the values that the trunk's has, in the storage `output`."""
    design, tensors = _design(trunk.config), Tensors()
    planter = replace(trunk, config=design.body, output_scale=trunk.output_scale / 10, overlap=None)
    for name, spec in design.schema().items():
        parameter = Parameter(name, name != "lm_head", spec)
        if planter.is_noise(parameter):
            pieces = list(planter.noise(parameter, Storage("Q8_0") if parameter.of_head else output))
            arrays = zip(*(piece.arrays for piece in pieces), strict=True)
            tensors[name] = pieces[0].with_arrays(list(map(np.concatenate, arrays)))
        else:
            tensors[name] = Weight.of(planter.designed(parameter))
    return HeadWeights(tensors, origin, embedded=False, design=design)
