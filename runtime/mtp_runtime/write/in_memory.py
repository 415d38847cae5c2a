"""Quantizes a checkpoint as it is loaded, and writes nothing."""

from dataclasses import replace

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Stack, Weight, matrices

from ..checkpoint import Checkpoint
from .tensors import Storage, parameters

_BITS, _GROUP = (2, 3, 4, 5, 6, 8), 32


def _encoded(matrix: Weight, storage: Storage) -> Weight:
    if not matrix.is_float or matrix.columns % _GROUP:
        return matrix
    pieces = [storage.encode(matrix[rows].decode()) for rows in matrix.row_slices()]
    return pieces[0].with_arrays([np.concatenate(same) for same in zip(*(p.arrays for p in pieces), strict=True)])


def quantized(checkpoint: Checkpoint, bits: int) -> Checkpoint:
    """The checkpoint with the float matrices of its trunk in that many bits. Routers stay as they are."""
    if bits not in _BITS:
        raise MtpError(f"cannot quantize to {bits} bits; use {', '.join(map(str, _BITS))}")
    # At 8 bits a group needs no offset, and is read faster without one.
    storage = Storage("Q8_0") if bits == 8 else Storage(f"affine{bits}", _GROUP, checkpoint.dtype)
    changed: dict[str, Stack] = {}
    for parameter in parameters(checkpoint.config, has_head=False):
        stack = matrices(checkpoint.tensors[parameter.name]) if parameter.is_matrix and not parameter.is_gate else []
        if any(matrix.is_float for matrix in stack):
            encoded = [_encoded(matrix, storage) for matrix in stack]
            changed[parameter.name] = encoded if parameter.spec.kind == "experts" else encoded[0]
    if not changed:
        raise MtpError(f"{checkpoint.path} is quantized already; leave out --draft-bits")
    return replace(checkpoint, tensors=checkpoint.tensors | changed)
