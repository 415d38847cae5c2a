"""Which experts each row gets, with no host read."""

import mlx.core as mx

from ...ops import SET_BACK, Array, Moe


def _choose(logits: Array, weights: Moe, preferred: Array | None) -> tuple[Array, Array]:
    ranks = -logits
    if preferred is not None:
        ranks = ranks + mx.full(logits.shape[1:], SET_BACK).at[preferred].add(-SET_BACK)
    chosen = mx.argpartition(ranks, weights.top_k - 1, axis=-1)[:, : weights.top_k]
    if not weights.normalized:
        return chosen, mx.take_along_axis(mx.softmax(logits, axis=-1, precise=True), chosen, axis=-1)
    return chosen, mx.softmax(mx.take_along_axis(logits, chosen, axis=-1), axis=-1, precise=True)


def _within(logits: Array, weights: Moe, chosen: Array, shares: Array, budget: int) -> tuple[Array, Array]:
    if not 0 < budget < min(chosen.size, logits.shape[1]):
        return chosen, shares
    wanted = mx.zeros(logits.shape[1:]).at[chosen].add(shares.astype(mx.float32) + 1e-6).at[chosen[0]].add(SET_BACK)
    again, new_shares = _choose(logits[1:], weights, mx.argpartition(-wanted, budget - 1)[:budget])
    return mx.concatenate([chosen[:1], again]), mx.concatenate([shares[:1], new_shares])


def choose_experts(logits: Array, weights: Moe) -> tuple[Array, Array]:
    """Each row's experts, in no order, and their shares."""
    chosen, shares = _choose(logits, weights, mx.array(weights.preferred) if weights.preferred else None)
    if not weights.budgets:
        return chosen, shares
    blocks = [_within(logits[rows], weights, chosen[rows], shares[rows], n) for rows, n in weights.blocks(len(logits))]
    return mx.concatenate([each for each, _ in blocks]), mx.concatenate([each for _, each in blocks])
