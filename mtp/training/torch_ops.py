"""The operations in torch, batched and differentiable, so that training runs the engine's own layers.

Activations are [sequences, rows, width]. A state says where its rows are and what they may see.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mtp_kernels.ops import AttentionSpec, GatedDeltaSpec, Mlp, Moe, Ops
from mtp_kernels.weights import Floats, Stack, Weight, matrices

from .states import BatchCache, BatchRecurrence

_FEW_ROWS = 128


class Live(Weight):
    """A tensor that is being trained. Layers get the tensor itself, so that gradients reach it."""

    def decode(self) -> Any:
        return self.data


class TorchOps(Ops):
    name = "torch"

    def __init__(self, device: str = "cpu", dtype: str = "float32") -> None:
        self.simd, self.dtype = device, dtype
        self.device = torch.device(device)
        self._type: torch.dtype = getattr(torch, dtype)

    def _floats(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.device)

    def matrix(self, weight: Stack) -> Any:
        """One tensor, or one for each expert."""
        if isinstance(weight, Live):
            whole = weight.decode()
            return whole if whole.ndim == 2 else whole.unbind()
        if not isinstance(weight, Weight) or len(weight.shape) == 3:
            return [self.matrix(expert) for expert in matrices(weight)]
        return self.activations(weight.expand("float32"))

    def gamma(self, values: Floats) -> Tensor:
        return self._floats(values)

    def activations(self, values: Floats) -> Tensor:
        return self._floats(values).to(self._type)

    def gated_delta_state(self, layer: GatedDeltaSpec) -> Any:
        return BatchRecurrence(layer, self.device)

    def kv_cache(self, layer: AttentionSpec) -> Any:
        return BatchCache(layer, self.device, self._type)

    def tokens(self, ids: Any) -> Tensor:
        return torch.as_tensor(np.array(ids, np.int64), device=self.device)

    def join(self, arrays: Any, axis: int = 0) -> Tensor:
        return torch.cat(list(arrays), axis)

    def read_floats(self, x: Tensor) -> Floats:
        return x.detach().float().cpu().numpy()

    def read_state(self, state: Any) -> tuple[Floats, Floats]:
        first, second = state.contents()
        return self.read_floats(first), self.read_floats(second)

    def embed(self, weight: Tensor, tokens: Tensor) -> Tensor:
        return weight[tokens].to(self._type)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def rms_norm(self, x: Tensor, gamma: Any, eps: float) -> Tensor:
        x = x.float()
        return (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * self._floats(gamma)).to(self._type)

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        x = x.to(weight.dtype)
        if x.is_cpu and x.shape[:-1].numel() <= _FEW_ROWS:  # BLAS is up to twice as fast this way round
            return (weight @ x.flatten(0, -2).T).T.contiguous().view(*x.shape[:-1], -1)
        return functional.linear(x, weight)

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.linear(x, weight).float()

    def argmax(self, x: Tensor, weight: Tensor) -> Tensor:
        best = self.logits(x, weight).max(-1)
        return best.indices.where(best.values.isfinite(), -1)

    def mlp(self, x: Tensor, weights: Mlp) -> Tensor:
        return self.linear(functional.silu(self.linear(x, weights.gate)) * self.linear(x, weights.up), weights.down)

    def moe(self, x: Tensor, weights: Moe) -> Tensor:
        assert weights.experts
        rows = x.flatten(0, -2)
        logits = self.logits(rows, weights.router)
        scores, chosen = logits.topk(weights.top_k)
        shares = scores.softmax(-1) if weights.normalized else logits.softmax(-1).gather(-1, chosen)
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount().tolist()
        results = [
            self.mlp(part, Mlp(*(stack[expert] for stack in weights.experts)))
            for expert, part in enumerate(rows[order // weights.top_k].split(counts))
            if len(part)
        ]
        ranked = torch.cat(results)[order.argsort()].unflatten(0, chosen.shape)
        routed: Tensor = (ranked * shares[..., None]).sum(1).to(x.dtype).view_as(x)
        if not weights.shared or weights.shared_gate is None:
            return routed
        return routed + self.linear(x, weights.shared_gate).sigmoid() * self.mlp(x, weights.shared)

    def gated_delta(self, state: Any, *, qkv: Tensor, z: Tensor, a: Tensor, b: Tensor, speculative: bool) -> Tensor:
        spec: GatedDeltaSpec = state.spec
        rows, key_width = qkv.shape[1], spec.key_heads * spec.key_size
        seen = torch.cat([state.window, qkv.float()], 1)
        state.window = seen[:, rows:].clone()
        mixed = functional.silu((seen.unfold(1, spec.conv.shape[1], 1) * state.conv).sum(-1))
        q, k, v = mixed.tensor_split([key_width, 2 * key_width], -1)
        q, k = (t.unflatten(-1, (spec.key_heads, -1))[:, :, spec.key_head_of] for t in (q, k))
        q, k = (t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for t in (q, k))
        v = v.unflatten(-1, (spec.value_heads, -1))
        decay = (state.decay_rate * functional.softplus(a.float() + state.dt_bias)).exp()
        strength, memory, reads = b.float().sigmoid(), state.memory, []
        for row in range(rows):
            memory *= decay[:, row, :, None, None]
            error = v[:, row, :, None] - k[:, row, :, None] @ memory
            memory.addcmul_(k[:, row, :, :, None], error * strength[:, row, :, None, None])
            reads.append((q[:, row, :, None] @ memory)[:, :, 0])
        read = torch.stack(reads, 1) * spec.key_size**-0.5
        return self.rms_norm(read, state.norm, spec.eps).flatten(-2) * functional.silu(z)

    def _place(self, spec: AttentionSpec, heads: Tensor, gamma: Any, cos: Tensor, sin: Tensor) -> Tensor:
        heads = heads if gamma is None else self.rms_norm(heads, gamma, spec.eps)
        pairs = cos.shape[-1]
        turning, still = heads.split([2 * pairs, spec.size - 2 * pairs], -1)
        # Queries and keys are reordered alike, which leaves their products as they were.
        left, right = turning.unflatten(-1, (pairs, 2)).unbind(-1) if spec.interleaved else turning.chunk(2, -1)
        return torch.cat([left * cos - right * sin, right * cos + left * sin, still], -1).to(self._type)

    def attention(self, cache: Any, *, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        spec: AttentionSpec = cache.spec
        angles = cache.positions(k.shape[1])[:, None, None] * self._floats(spec.frequencies)
        turn = (angles.cos(), angles.sin())
        q, k, v = q.unflatten(-1, (spec.heads, -1)), *(t.unflatten(-1, (spec.kv_heads, -1)) for t in (k, v))
        gained = (part * spec.rotated_gain for part in turn)
        queries = self._place(spec, q[..., : spec.size], spec.query_norm, *gained) * spec.score_gain
        mixed: Tensor = cache.attend(queries, self._place(spec, k, spec.key_norm, *turn), v)
        return (mixed * q[..., spec.size :].sigmoid() if spec.gated else mixed).flatten(-2)
