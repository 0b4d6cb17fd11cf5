"""Paged attention, over the layout that `KvCache` describes.

Triton compiles a kernel anew for an integer that is 1 or a multiple of 16, and for a pointer that is aligned. So each
argument that changes with the step or the layer is marked `do_not_specialize`.
"""

import triton
import triton.language as tl

from node.cache import kv_cache

TILE = tl.constexpr(kv_cache.TILE)
LOG2_E = tl.constexpr(1.4426950408889634)
INITIAL_MAX = tl.constexpr(-1e30)  # of the online softmax. It is finite, since -inf minus -inf is NaN.


@triton.jit
def _tile_offset(block, layer, head, position, PAGE, KV_HEADS, BLOCK_SIZE, PADDED):
    """Where the keys of a position's tile begin; its values follow. In 64 bits: a cache has over 2**31 elements."""
    tile = (layer * KV_HEADS + head) * (BLOCK_SIZE // TILE) + position % BLOCK_SIZE // TILE
    return block.to(tl.int64) * PAGE + tile * (2 * PADDED * TILE)


@triton.jit
def _load_heads(heads, live, cos_sin, position, norm, eps, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Loads the heads at these [n, 1] pointers, and applies the norm and the rotary embedding if they are given."""
    channel = tl.arange(0, WIDTH)[None, :]
    real = channel < DIM
    x = tl.load(heads + channel, live & real, 0.0)
    if cos_sin is not None:
        opposite = (channel + DIM // 2) % DIM
        y = tl.load(heads + opposite, live & real, 0.0)
        if norm is not None:
            scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
            x *= scale * tl.load(norm + channel, real, 0.0)
            y *= scale * tl.load(norm + opposite, real, 0.0)
        cos_at = cos_sin + position.to(tl.int64) * DIM + channel % (DIM // 2)
        x = x * tl.load(cos_at) + tl.where(channel < DIM // 2, -y, y) * tl.load(cos_at + DIM // 2)
    return tl.where(real, x, 0.0)


@triton.jit(do_not_specialize=["layer"], do_not_specialize_on_alignment=["positions", "blocks"])
def store(
    query, query_stride, key, key_stride, value, value_stride, queries, pages, positions, blocks, layer,
    cos_sin, query_norm, query_eps, key_norm, key_eps,
    PAGE: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, PADDED: tl.constexpr, PAIR: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """For one token and KV head: norms, rotates and rounds. Queries go to `queries`, the key and value to a page."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position, block = tl.load(positions + token), tl.load(blocks + token)
    channel, member = tl.arange(0, WIDTH)[None, :], tl.arange(0, ROWS)[:, None]

    heads, live = (head * GROUP + member) * DIM, member < GROUP
    q = _load_heads(query + token * query_stride + heads, live, cos_sin, position, query_norm, query_eps, DIM, WIDTH)
    tl.store(queries + token * (KV_HEADS * GROUP * DIM) + heads + channel, q, live & (channel < DIM))

    if block >= 0:
        one = tl.arange(0, 1)[:, None]
        k = _load_heads(
            key + token * key_stride + head * DIM + one, one == 0, cos_sin, position, key_norm, key_eps, DIM, WIDTH
        )
        v = tl.load(value + token * value_stride + head * DIM + channel, channel < DIM, 0.0)
        tile = pages + _tile_offset(block, layer, head, position, PAGE, KV_HEADS, BLOCK_SIZE, PADDED)
        slot = position % TILE
        key_at = (channel // PAIR * TILE + slot) * PAIR + channel % PAIR
        value_at = channel // TILE * TILE * TILE + (slot // PAIR * TILE + channel % TILE) * PAIR + slot % PAIR
        tl.store(tile + key_at, k, channel < PADDED)
        tl.store(tile + PADDED * TILE + value_at, v, channel < PADDED)


@triton.jit(do_not_specialize=["layer", "window"], do_not_specialize_on_alignment=["pieces", "tables"])
def attend(
    queries, pages, pieces, tables, out, out_stride, lse, layer, window, scale, softcap, sinks,
    PAGE: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, PADDED: tl.constexpr, PAIR: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """For one piece and KV head: an online softmax, in base 2. Each (token, head of the group) is a row of a product.

    Decode has too few pieces to fill a GPU, so it splits each context along the grid's third axis. Then `out` is
    [piece, head, split, DIM], `lse` gets each split's log-sum-exp, and `merge` combines the splits.
    """
    piece, head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first, count = tl.load(pieces + 4 * piece), tl.load(pieces + 4 * piece + 1)
    start, table = tl.load(pieces + 4 * piece + 2), tables + tl.load(pieces + 4 * piece + 3)

    row, channel = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    token, query_head = (first + row // GROUP).to(tl.int64), head * GROUP + row % GROUP
    position = start + row // GROUP
    live = (row < count * GROUP)[:, None] & (channel < DIM)
    q = tl.load(queries + ((token * (KV_HEADS * GROUP) + query_head) * DIM)[:, None] + channel, live, 0.0)

    low = tl.maximum(start + 1 - window, 0) // TILE * TILE
    share = tl.cdiv(tl.cdiv(start + count - low, KEYS), splits) * KEYS
    low += split * share
    high = tl.minimum(low + share, start + count)

    peak = tl.full([ROWS], INITIAL_MAX, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # a score with no value, which only the first split counts
        peak = tl.where(split == 0, tl.maximum(tl.load(sinks + query_head) * LOG2_E, peak), peak)
        total = tl.where(split == 0, 1.0, total)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    element = tl.arange(0, WIDTH * TILE)[None, :]
    for at in range(low, high, KEYS):
        # Tiles are read in memory order, which allows the widest loads, and are permuted afterwards.
        firsts = at + tl.arange(0, KEYS // TILE) * TILE
        block = tl.load(table + firsts // BLOCK_SIZE, firsts < high, 0)
        tiles = pages + _tile_offset(block, layer, head, firsts, PAGE, KV_HEADS, BLOCK_SIZE, PADDED)[:, None]
        valid = (firsts < high)[:, None] & (element < PADDED * TILE)
        k = tl.load(tiles + element, valid, 0.0).to(q.dtype)
        v = tl.load(tiles + PADDED * TILE + element, valid, 0.0).to(q.dtype)
        k = k.reshape(KEYS // TILE, WIDTH // PAIR, TILE, PAIR).permute(1, 3, 0, 2).reshape(WIDTH, KEYS)
        v = v.reshape(KEYS // TILE, WIDTH // TILE, TILE // PAIR, TILE, PAIR).permute(0, 2, 4, 1, 3).reshape(KEYS, WIDTH)

        seen = at + tl.arange(0, KEYS)
        behind = position[:, None] - seen[None, :]
        scores = tl.dot(q, k, input_precision="ieee") * scale
        if softcap is not None:  # tanh(x) = 2 sigmoid(2x) - 1
            scores = (2 * tl.sigmoid(2 * scores / (softcap * LOG2_E)) - 1) * (softcap * LOG2_E)
        scores = tl.where((behind >= 0) & (behind < window) & (seen < high)[None, :], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        v = tl.where((seen < high)[:, None], v, tl.zeros_like(v))  # a stale NaN times a weight of zero is still NaN
        mixed = tl.dot(weights.to(q.dtype), v, mixed * rescale[:, None], input_precision="ieee")
        total, peak = total * rescale + tl.sum(weights, 1), higher

    total = tl.where(total == 0, 1.0, total)  # padding, or a split with nothing in it
    mixed /= total[:, None]
    if lse is None:
        tl.store(out + (token * out_stride + query_head * DIM)[:, None] + channel, mixed, live)
    else:
        part = (piece.to(tl.int64) * (KV_HEADS * GROUP) + query_head) * splits + split
        tl.store(out + part[:, None] * DIM + channel, mixed, (row < GROUP)[:, None] & (channel < DIM))
        tl.store(lse + part, peak + tl.log2(total), row < GROUP)


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["pieces"])
def merge(parts, lse, pieces, out, out_stride, splits, DIM: tl.constexpr, WIDTH: tl.constexpr, MOST: tl.constexpr):
    """For one piece and query head: the weighted mean of its splits."""
    piece, head = tl.program_id(0), tl.program_id(1)
    split, channel = tl.arange(0, MOST), tl.arange(0, WIDTH)
    part = (piece.to(tl.int64) * tl.num_programs(1) + head) * splits + split
    split_lse = tl.load(lse + part, split < splits, -float("inf"))
    weights = tl.exp2(split_lse - tl.max(split_lse, 0))
    valid = (split < splits)[:, None] & (channel < DIM)[None, :]
    mixed = tl.sum(tl.load(parts + part[:, None] * DIM + channel[None, :], valid, 0.0) * weights[:, None], 0)
    token = tl.load(pieces + 4 * piece).to(tl.int64)
    tl.store(out + token * out_stride + head * DIM + channel, mixed / tl.sum(weights, 0), channel < DIM)
