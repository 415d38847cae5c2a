"""Finds a schema's tensors among those of Hugging Face and MLX files."""

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Stack, Weight

from ..families import family_of
from ..families.base import Joined, find_joined
from ..schema import Spec, Tensors, with_suffix
from .safetensors_names import TensorFiles
from .safetensors_weights import read_matrix, weight_name


def take(source: TensorFiles, schema: dict[str, Spec], prefix: str = "") -> Tensors:
    """The schema's tensors. Norms come as they are stored."""
    joined = family_of(source.config).joined(source.config)
    return {name: _find(source, prefix + name, spec, joined) for name, spec in schema.items()}


def _find(source: TensorFiles, module: str, spec: Spec, joined: list[Joined]) -> Stack:
    if spec.kind == "experts":
        return _experts(source, module, spec.shape)
    if found := find_joined(joined, module):
        whole, group, rows = found
        return read_matrix(source, whole, (group.height, spec.shape[-1]))[rows]
    if spec.kind == "matrix":
        return read_matrix(source, module, spec.shape)
    name = with_suffix(module)
    if spec.kind == "ids":
        return _every_token(source, name, spec.shape)
    values = source.floats(name)
    conv_forms = [(spec.shape[0], 1, spec.shape[-1]), (*spec.shape, 1)]
    source.expect(name, *(conv_forms if spec.kind == "conv" else [spec.shape]))
    return Weight.of(values.astype(np.float32).reshape(spec.shape))


def _every_token(source: TensorFiles, name: str, shape: tuple[int, ...]) -> Weight:
    """The tokens in some order. A sketch has zeros instead."""
    ids = source.array(name)
    source.expect(name, shape)
    if ids.dtype.kind not in "iu" or (ids.any() and not np.array_equal(np.sort(ids), np.arange(len(ids)))):
        raise MtpError(f"{source.places[name][0]}: {name} must list each token's id once; download it again")
    return Weight.of(ids.astype(np.float32))


def _is_transposed(source: TensorFiles, owner: str, experts: int, width: int, inner: int) -> bool:
    """Whether fused experts are stored as [experts, in, out]. Either tensor alone can be square, so both decide."""
    names = [weight_name(source, f"{owner}.{name}") for name in ("gate_up_proj", "down_proj")]
    found = [source.arrays[name].shape for name in names if name and source.arrays[name].dtype != np.uint32]
    return found == [(experts, width, 2 * inner), (experts, inner, width)]


def _projection(source: TensorFiles, owner: str, projection: str, shape: tuple[int, ...]) -> Weight | None:
    """One of the three matrices of an expert or a stack of them, if `owner` has it, alone or in `gate_up_proj`."""
    *experts, rows, columns = shape
    down = projection == "down_proj"
    width, inner = (rows, columns) if down else (columns, rows)
    transposed = bool(experts) and _is_transposed(source, owner, experts[0], width, inner)
    if weight_name(source, f"{owner}.{projection}"):
        return read_matrix(source, f"{owner}.{projection}", shape, transposed)
    if down or not weight_name(source, f"{owner}.gate_up_proj"):
        return None
    fused = read_matrix(source, f"{owner}.gate_up_proj", (*experts, 2 * inner, width), transposed)
    half = slice(inner) if projection == "gate_proj" else slice(inner, None)
    return fused[:, half] if experts else fused[half]


def _experts(source: TensorFiles, module: str, shape: tuple[int, ...]) -> Stack:
    block, _, projection = module.rpartition(".switch_mlp.")
    for owner in ("switch_mlp", "experts"):
        if stack := _projection(source, f"{block}.{owner}", projection, shape):
            return stack
    owners = [f"{block}.experts.{index}" for index in range(shape[0])]
    each = [_projection(source, owner, projection, shape[1:]) for owner in owners]
    if not all(each):
        absent = f"{owners[each.index(None)]}.{projection}.weight" if any(each) else f"{block}.experts.{projection}"
        raise source.absent(absent)
    return list(filter(None, each))
