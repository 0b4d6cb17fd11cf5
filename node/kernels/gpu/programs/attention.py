"""Paged attention. `keys` and `values` point at one layer's, in the standard order; `pieces` describes the work."""

import triton
import triton.language as tl

from node.kernels.gpu import pieces
from node.kernels.gpu.programs.fp8 import _to_fp8, _widened

PIECE, MERGE = tl.constexpr(pieces.PIECE), tl.constexpr(pieces.MERGE)
LOG2_E = tl.constexpr(1.4426950408889634)
INITIAL_MAX = tl.constexpr(-1e30)  # of the online softmax. It is finite, since -inf minus -inf is NaN.


@triton.jit
def _slot(page, head, position, PAGE, CELL, BLOCK_SIZE, PADDED):
    """Where a token's key or value begins. In 64 bits: a cache has over 2**31 elements."""
    return page.to(tl.int64) * PAGE + head * CELL + position % BLOCK_SIZE * PADDED


@triton.jit
def _load_heads(heads, live, cos_sin, position, norm, eps, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Loads the heads at these [n, 1] pointers, and applies the norm and the rotary embedding if they are given."""
    channel = tl.arange(0, WIDTH)[None, :]
    real = channel < DIM
    x = tl.load(heads + channel, live & real, 0.0).to(tl.float32)
    if cos_sin is not None:
        opposite = (channel + DIM // 2) % DIM
        y = tl.load(heads + opposite, live & real, 0.0).to(tl.float32)
        if norm is not None:
            scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
            x *= scale * tl.load(norm + channel, real, 0.0)
            y *= scale * tl.load(norm + opposite, real, 0.0)
        cos_at = cos_sin + position.to(tl.int64) * DIM + channel % (DIM // 2)
        x = x * tl.load(cos_at) + tl.where(channel < DIM // 2, -y, y) * tl.load(cos_at + DIM // 2)
    return tl.where(real, x, 0.0)


@triton.jit
def _write(slots, x, mask):
    if slots.dtype.element_ty == tl.int8:
        tl.store(slots, _to_fp8(x), mask)
    else:
        tl.store(slots, x, mask)


@triton.jit
def store(
    query, query_stride, key, key_stride, value, value_stride, rotated, keys, values, slots, tables,
    cos_sin, query_norm, query_eps, key_norm, key_eps,
    PAGE: tl.constexpr, CELL: tl.constexpr, BLOCK_SIZE: tl.constexpr, PADDED: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """For one token and KV head: norms, rotates and rounds. Queries go to `rotated`, the key and value to a page."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position, page = tl.load(slots + 2 * token), tl.load(tables + tl.load(slots + 2 * token + 1))
    channel, one = tl.arange(0, WIDTH)[None, :], tl.arange(0, 1)[:, None]

    if rotated is not None:
        member = tl.arange(0, ROWS)[:, None]
        heads, live = (head * GROUP + member) * DIM, member < GROUP
        q = _load_heads(
            query + token * query_stride + heads, live, cos_sin, position, query_norm, query_eps, DIM, WIDTH
        )
        tl.store(rotated + token * tl.num_programs(1) * (GROUP * DIM) + heads + channel, q, live & (channel < DIM))

    slot = _slot(page, head, position, PAGE, CELL, BLOCK_SIZE, PADDED) + channel
    source = key + token * key_stride + head * DIM + one
    k = _load_heads(source, one == 0, cos_sin, position, key_norm, key_eps, DIM, WIDTH)
    _write(keys + slot, k, channel < PADDED)
    if values is not None:
        v = tl.load(value + token * value_stride + head * DIM + channel, channel < DIM, 0.0).to(tl.float32)
        _write(values + slot, v, channel < PADDED)


@triton.jit(do_not_specialize=["window"])
def attend(
    query, query_stride, keys, values, pieces, tables, out, out_stride, out_lse, parts, lse,
    window, scale, softcap, sinks,
    PAGE: tl.constexpr, CELL: tl.constexpr, BLOCK_SIZE: tl.constexpr, PADDED: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr, REST: tl.constexpr,
    HEADS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, DTYPE: tl.constexpr,
    STRIPE: tl.constexpr, STRIPES: tl.constexpr,
):  # fmt: skip
    """An online softmax in base 2, for one piece and `HEADS` of a KV head's group. Each (token, head) is a row.

    A split writes to `parts`, with its log-sum-exps in `lse`, and `merge` ends the job. In a latent cache, a key is
    its value followed by `REST` more channels, so one load serves both products.
    """
    piece, head = tl.program_id(0), tl.program_id(1)
    fields = pieces + PIECE * piece
    count = tl.load(fields + 1)
    if count == 0:
        return
    table, low, high = tables + tl.load(fields + 3), tl.load(fields + 4), tl.load(fields + 5)
    first_part = tl.load(fields + 6)

    row, channel = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    member = tl.program_id(2) * HEADS + row % HEADS
    token, position = (tl.load(fields) + row // HEADS).to(tl.int64), tl.load(fields + 2) + row // HEADS
    query_head, live = head * GROUP + member, (row < count * HEADS) & (member < GROUP)
    queries = query + (token * query_stride + query_head * DIM)[:, None]
    q = tl.load(queries + channel, live[:, None] & (channel < VALUE_DIM), 0.0).to(DTYPE)
    if REST:
        rest = VALUE_DIM + tl.arange(0, REST)[None, :]
        q_rest = tl.load(queries + rest, live[:, None] & (rest < DIM), 0.0).to(DTYPE)

    peak, total = tl.full([ROWS], INITIAL_MAX, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # noqa: SIM102  only this half is known as it compiles
        if first_part < 0:  # a score with no value, which `merge` counts for splits
            peak = tl.maximum(tl.load(sinks + query_head, live, 0.0).to(tl.float32) * LOG2_E, peak)
            total += 1
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    for at in range(low, high, KEYS):
        seen = at + tl.arange(0, KEYS)
        written = seen < high  # later slots may hold NaN, which even a weight of zero would let through
        if STRIPES > 1:  # from a key's number in its stripe to its position
            seen = (seen // BLOCK_SIZE * STRIPES + STRIPE) * BLOCK_SIZE + seen % BLOCK_SIZE
        page = tl.load(table + seen // BLOCK_SIZE, written, 0)
        slots = _slot(page, head, seen, PAGE, CELL, BLOCK_SIZE, PADDED)[:, None]
        k = _widened(tl.load(keys + slots + channel, written[:, None] & (channel < VALUE_DIM), 0.0), DTYPE)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if REST:
            k_rest = _widened(tl.load(keys + slots + rest, written[:, None] & (rest < DIM), 0.0), DTYPE)
            scores, v = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee"), k
        else:
            v = _widened(tl.load(values + slots + channel, written[:, None] & (channel < VALUE_DIM), 0.0), DTYPE)

        scores *= scale
        if softcap is not None:  # tanh(x) = 2 sigmoid(2x) - 1
            scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap
        behind = position[:, None] - seen[None, :]
        scores = tl.where((behind >= 0) & (behind < window) & written[None, :], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * rescale[:, None], input_precision="ieee")
        total, peak = total * rescale + tl.sum(weights, 1), higher

    total = tl.where(total == 0, 1.0, total)  # the token sees none of these keys
    mixed, valid = mixed / total[:, None], live[:, None] & (channel < VALUE_DIM)
    if first_part < 0:
        tl.store(out + (token * out_stride + query_head * VALUE_DIM)[:, None] + channel, mixed, valid)
        if out_lse is not None:
            at_lse = out_lse + token * (tl.num_programs(1) * GROUP) + query_head
            tl.store(at_lse, (peak + tl.log2(total)) / LOG2_E, live)
    else:
        part = (first_part + row // HEADS).to(tl.int64) * (tl.num_programs(1) * GROUP) + query_head
        tl.store(parts + part[:, None] * VALUE_DIM + channel, mixed, valid)
        tl.store(lse + part, peak + tl.log2(total), live)


@triton.jit
def merge(
    parts, lse, merges, sinks, out, out_stride, out_lse, DIM: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr
):
    """For one token and query head: the weighted mean of its parts, `SPLITS` at a time."""
    fields, head, channel = merges + MERGE * tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    first, end, distance = tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)
    if end == 0:
        return
    peak, total, mixed = tl.full([], INITIAL_MAX, tl.float32), tl.zeros([], tl.float32), tl.zeros([WIDTH], tl.float32)
    if sinks is not None:
        peak = tl.maximum(tl.load(sinks + head).to(tl.float32) * LOG2_E, peak)
        total += 1
    for at in range(0, end, SPLITS):
        split = at + tl.arange(0, SPLITS)
        part = (first + split * distance).to(tl.int64) * tl.num_programs(1) + head
        sums = tl.load(lse + part, split < end, -float("inf"))
        values = tl.load(parts + part[:, None] * DIM + channel, (split < end)[:, None] & (channel < DIM), 0.0)
        higher = tl.maximum(peak, tl.max(sums, 0))
        weights, rescale = tl.exp2(sums - higher), tl.exp2(peak - higher)
        mixed = mixed * rescale + tl.sum(values * weights[:, None], 0)
        total, peak = total * rescale + tl.sum(weights, 0), higher
    token = tl.load(fields).to(tl.int64)
    tl.store(out + token * out_stride + head * DIM + channel, mixed / total, channel < DIM)
    if out_lse is not None:
        tl.store(out_lse + token * tl.num_programs(1) + head, (peak + tl.log2(total)) / LOG2_E)
