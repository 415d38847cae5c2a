"""Gemma 4's assistant in a GGUF file."""

from pathlib import Path

from mtp_kernels.errors import MtpError

from ..checkpoint import HeadWeights
from ..config import ModelConfig
from ..families.gemma4 import ASSISTANT_IN_GGUF
from ..head_kinds.assistant import AssistantDesign
from .drafter_folder import first_wiring, refuse_misfit
from .gguf_config import gguf_config, model_keys
from .gguf_file import read_gguf
from .gguf_keys import check_other_keys
from .gguf_tensors import GgufTensors


def holds_assistant(path: Path) -> bool:
    return read_gguf(path).values.get("general.architecture") == ASSISTANT_IN_GGUF


def open_gguf_assistant(path: Path, trunk: ModelConfig | None) -> HeadWeights:
    """As in llama.cpp, it scores every token, even if the file has kept its clusters."""
    file = read_gguf(path)
    if file.values.get("general.architecture") != ASSISTANT_IN_GGUF:
        raise MtpError(f"{path} holds no assistant; give --head a GGUF file whose architecture is {ASSISTANT_IN_GGUF}")
    body = gguf_config(file)
    design = AssistantDesign.of(body, model_keys(file).width("embedding_length_out"))
    if body.moe or body.layer_input_width:
        raise MtpError(f"{path}: an assistant cannot have experts or per-layer inputs; convert it again")
    if trunk:
        refuse_misfit(path, trunk, {"width": design.target_width, "vocabulary": body.vocabulary}, design)
    warnings, source = check_other_keys(file, body), GgufTensors(file)
    tensors = source.take(body, design.schema(), of_head=False)
    source.refuse_unused(lambda name: not name.startswith("masked_embd_"))
    wiring = first_wiring(design)
    return HeadWeights(tensors, file.path, False, frozenset(), "shifted", wiring, {}, tuple(warnings), design)
