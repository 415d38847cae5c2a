"""The operations that a head needs, in torch and differentiable, so that training runs the engine's own networks.

A cache says where its rows are and what they may see; `chains.py` has the one that training uses.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mtp_kernels.ops import AttentionSpec, Mixture, Mlp, Moe, Ops
from mtp_kernels.trees import Tree
from mtp_kernels.weights import Floats, Stack, Weight


class Live(Weight):
    """A tensor that is being trained. Layers get the tensor itself, so that gradients reach it."""

    def decode(self) -> Any:
        return self.data


class TorchOps(Ops):
    name = "torch"
    dtype = "float32"

    def __init__(self, device: str = "cpu", products: torch.dtype = torch.float32) -> None:
        self.simd = self.device = device
        self.products = products  # the type that a training step multiplies matrices in

    def matrix(self, weight: Stack) -> Any:
        """One tensor, or one for each expert."""
        assert isinstance(weight, Weight)
        whole = self.activations(weight.decode() if isinstance(weight, Live) else weight.expand(self.dtype))
        return whole if whole.ndim == 2 else whole.unbind()

    def activations(self, values: Any) -> Tensor:
        values = (
            values.astype(np.float32, copy=not values.flags.writeable) if isinstance(values, np.ndarray) else values
        )
        return torch.as_tensor(values, dtype=torch.float32, device=self.device)

    def gamma(self, values: Floats) -> Tensor:
        return self.activations(values)

    def kv_cache(self, layer: AttentionSpec) -> Any:
        """Only the layer's description: a cache needs to know the rows that it is for."""
        return layer

    def gated_delta_state(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError("a head has no recurrent layer, and its state is never read")

    gated_delta = read_state = gated_delta_state

    def tokens(self, ids: Any) -> Tensor:
        return torch.as_tensor(np.array(ids, np.int64), device=self.device)

    def join(self, arrays: Any, axis: int = 0) -> Tensor:
        return torch.cat(list(arrays), axis)

    def read_floats(self, x: Tensor) -> Floats:
        return x.detach().cpu().numpy()

    def embed(self, weight: Tensor, tokens: Tensor) -> Tensor:
        return weight[tokens]

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def rms_norm(self, x: Tensor, gamma: Any, eps: float) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * self.activations(gamma)

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        kind = self.products if torch.is_grad_enabled() else x.dtype
        return functional.linear(x.to(kind), weight.to(kind)).to(x.dtype)

    logits = linear

    def argmax(self, x: Tensor, weight: Tensor) -> Tensor:
        best = self.logits(x, weight).max(-1)
        return best.indices.where(best.values.isfinite(), -1)

    def mlp(self, x: Tensor, weights: Mlp) -> Tensor:
        return self.linear(functional.silu(self.linear(x, weights.gate)) * self.linear(x, weights.up), weights.down)

    def moe(self, x: Tensor, weights: Moe) -> Mixture:
        assert weights.experts
        logits = self.logits(x, weights.router)
        scores, chosen = logits.topk(weights.top_k)
        shares = scores.softmax(-1) if weights.normalized else logits.softmax(-1).gather(-1, chosen)
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount().tolist()
        results = [
            self.mlp(part, Mlp(*(stack[expert] for stack in weights.experts)))
            for expert, part in enumerate(x[order // weights.top_k].split(counts))
            if len(part)
        ]
        ranked = torch.cat(results)[order.argsort()].unflatten(0, chosen.shape)
        routed: Tensor = (ranked * shares[..., None]).sum(1)
        if weights.shared and weights.shared_gate is not None:
            routed = routed + self.linear(x, weights.shared_gate).sigmoid() * self.mlp(x, weights.shared)
        return Mixture(routed, chosen, shares)

    def _place(self, spec: AttentionSpec, heads: Tensor, gamma: Any, cos: Tensor, sin: Tensor) -> Tensor:
        heads = heads if gamma is None else self.rms_norm(heads, gamma, spec.eps)
        pairs = cos.shape[-1]
        turning, still = heads.split([2 * pairs, spec.size - 2 * pairs], -1)
        # Queries and keys are reordered alike, which leaves their products as they were.
        left, right = turning.unflatten(-1, (pairs, 2)).unbind(-1) if spec.interleaved else turning.chunk(2, -1)
        return torch.cat([left * cos - right * sin, right * cos + left * sin, still], -1)

    def attention(self, cache: Any, *, q: Tensor | None, k: Tensor, v: Tensor, tree: Tree | None = None) -> Any:
        assert tree is None
        spec: AttentionSpec = cache.spec
        angles = self.activations(cache.place(len(k)))[:, None, None] * self.activations(spec.frequencies)
        turn = (angles.cos(), angles.sin())
        k, v = (rows.unflatten(-1, (spec.kv_heads, -1)) for rows in (k, v))
        cache.append(self._place(spec, k, spec.key_norm, *turn), v)
        if q is None:
            return None
        heads, gained = q.unflatten(-1, (spec.heads, -1)), (part * spec.rotated_gain for part in turn)
        mixed = cache.attend(self._place(spec, heads[..., : spec.size], spec.query_norm, *gained) * spec.score_gain)
        return (mixed * heads[..., spec.size :].sigmoid() if spec.gated else mixed).flatten(-2)
