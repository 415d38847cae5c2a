"""From queries and a cache to attention's output, by the MLX kernels that suit their shape."""

import mlx.core as mx

from ...ops import Array
from .kv import Store, whole_steps

_SHORT = 32  # rows: a block of drafts, not a chunk of a prompt
# Metal's fused kernel for short blocks takes this many rows, and this many queries for each key head.
_FUSED_ROWS, _FUSED_QUERIES = 8, 32
_MOST_SCORES = 2**21  # per head at a time, where MLX has no fused kernel and builds them all


def attend(queries: Array, keys: Store, values: Store, end: int, scale: float, mask: Array | None) -> Array:
    """The output for [1, heads, rows, size] queries, which are the last of `end` rows. No mask means causal."""
    turned = keys.codec.rotate(queries)
    if queries.shape[2] <= _SHORT and (keys.codec.has_products or values.codec.has_products):
        mixed = _packed(turned, keys, values, end, scale, mask, queries.dtype)
    else:
        decoded = (store.read(end, queries.dtype) for store in (keys, values))
        mixed = _in_tiles(turned.astype(queries.dtype), next(decoded), next(decoded), scale, mask)
    return values.codec.rotate(mixed, back=True).astype(queries.dtype)


def attend_to_all(queries: Array, keys: Array, values: Array, scale: float) -> Array:
    """The output for queries that each see every key. All three are [1, heads, rows, size]."""
    tiles, step = list[Array](), max(16, _MOST_SCORES // keys.shape[2])
    for first in range(0, queries.shape[2], step):
        mx.eval(tiles[-1:])  # so that two tiles' scores are never held together
        some = queries[:, :, first : first + step]
        tiles.append(mx.fast.scaled_dot_product_attention(some, keys, values, scale=scale))
    return mx.concatenate(tiles, axis=2)


def _in_tiles(queries: Array, keys: Array, values: Array, scale: float, mask: Array | None) -> Array:
    (_, heads, count, _), (_, kv_heads, end, _) = queries.shape, keys.shape
    if count <= _SHORT:
        step = max(1, min(_FUSED_ROWS, _FUSED_QUERIES * kv_heads // heads))
    else:
        step = max(16, _MOST_SCORES // end)

    def attention(queries: Array, keys: Array, values: Array, mask: Array | None) -> Array:
        causal = "causal" if queries.shape[2] > 1 else None
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=scale, mask=causal if mask is None else mask
        )

    if count <= step:
        return attention(queries, keys, values, mask)
    tiles: list[Array] = []
    for first in range(0, count, step):
        rows = slice(first, first + step)
        seen = min(end, end - count + rows.stop) if mask is None else end
        if tiles and count > _SHORT:
            mx.eval(tiles[-1])  # so that two tiles' scores are never held together
        some = None if mask is None else mask[rows]
        tiles.append(attention(queries[:, :, rows], keys[:, :, :seen], values[:, :, :seen], some))
    return mx.concatenate(tiles, axis=2)


def _packed(
    queries: Array, keys: Store, values: Store, end: int, scale: float, mask: Array | None, dtype: mx.Dtype
) -> Array:
    """Multiplies by the cache as it is stored. It spans whole steps, so that each token reuses the last's buffers."""
    count, span = queries.shape[2], whole_steps(end)
    if mask is None:
        mask = mx.arange(span) <= mx.arange(end - count, end)[:, None]
    else:
        mask = mx.pad(mask, [(0, 0), (0, span - end)])
    grouped = (1, keys.arrays[0].shape[1], -1)  # each key head's queries are rows of one product
    scaled = queries.astype(mx.float32).reshape(*grouped, queries.shape[3]) * scale
    scores = keys.codec.product(scaled, keys.first(span), dtype, transpose=True)
    shares = mx.softmax(mx.where(mask, scores.reshape(-1, count, span), -mx.inf), axis=-1, precise=True)
    mixed = values.codec.product(shares.reshape(*grouped, span), values.first(span), dtype, transpose=False)
    return mixed.reshape(queries.shape)
