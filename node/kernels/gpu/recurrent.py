"""Short convolutions and linear recurrences. A program keeps some columns of one head's state in registers.

`pack_runs` describes the index, and `StateShape` a state's layout.
"""

import triton
import triton.language as tl

from node.cache import kv_cache

TILE = tl.constexpr(kv_cache.TILE)


@triton.jit
def _cells(pages, index, places, block, head, row, column, PAGE: tl.constexpr, ROWS: tl.constexpr):
    page = tl.load(index + block + tl.load(places + 2 * head)).to(tl.int64)
    within = (column // TILE * ROWS + row) * TILE + column % TILE
    return pages + page * PAGE + tl.load(places + 2 * head + 1) // 4 + within


@triton.jit
def _read(pages, index, places, source, head, row, column, real, PAGE: tl.constexpr, ROWS: tl.constexpr):
    """The state that a sequence starts from, which is zeros for a source of -1."""
    cells = _cells(pages, index, places, tl.maximum(source, 0), head, row, column, PAGE, ROWS)
    state = tl.load(cells, real & (row < tl.where(source < 0, 0, ROWS)), 0.0)
    tl.debug_barrier()  # the target may be the source, so every thread must have read it before any writes
    return state


@triton.jit
def _runs(index):
    """Where the runs begin, and the range of those that belong to this program's sequence."""
    sequence = tl.program_id(0)
    return index + tl.num_programs(0) + 1, tl.load(index + sequence), tl.load(index + sequence + 1)


@triton.jit
def convolve(
    x, x_stride, weight, bias, out, out_stride, pages, index, places,
    PAGE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, SILU: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The inputs that the state holds are its `ROWS` rows. Row `ROWS` of the tile takes the current token."""
    head, row = tl.program_id(1), tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :]
    channel = head * COLUMNS + column
    real = (column < COLUMNS) & (channel < CHANNELS)
    taps = tl.load(weight + row * CHANNELS + channel, (row <= ROWS) & real, 0.0)
    runs, begin, end = _runs(index)
    inputs = _read(pages, index, places, tl.load(runs + 4 * begin + 2), head, row, column, real, PAGE, ROWS)
    for run in range(begin, end):
        first = tl.load(runs + 4 * run).to(tl.int64)
        for token in range(first, first + tl.load(runs + 4 * run + 1)):
            inputs = tl.where(row == ROWS, tl.load(x + token * x_stride + channel, real, 0.0), inputs)
            y = tl.sum(inputs * taps, 0)[None, :]
            if bias is not None:
                y += tl.load(bias + channel, real, 0.0)
            if SILU:
                y *= tl.sigmoid(y)
            tl.store(out + token * out_stride + channel, y, real)
            inputs = tl.gather(inputs, tl.broadcast_to(tl.minimum(row + 1, HEIGHT - 1), (HEIGHT, WIDTH)), 0)
        target = _cells(pages, index, places, tl.load(runs + 4 * run + 3), head, row, column, PAGE, ROWS)
        tl.store(target, inputs, (row < ROWS) & real)


@triton.jit
def recur(
    query, query_stride, key, key_stride, value, value_stride, log_decay, decay_stride, beta, beta_stride, rates, scale,
    out, out_stride, pages, index, places,
    PAGE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SHARING: tl.constexpr, NORMALIZE: tl.constexpr,
    DECAY_PER_ROW: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    head, row = tl.program_id(1), tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :]
    key_channel, channel = head // SHARING * ROWS + row, head * COLUMNS + column
    real = (row < ROWS) & (column < COLUMNS)
    runs, begin, end = _runs(index)
    state = _read(pages, index, places, tl.load(runs + 4 * begin + 2), head, row, column, real, PAGE, ROWS)
    for run in range(begin, end):
        first = tl.load(runs + 4 * run).to(tl.int64)
        for token in range(first, first + tl.load(runs + 4 * run + 1)):
            q = tl.load(query + token * query_stride + key_channel, row < ROWS, 0.0)
            k = tl.load(key + token * key_stride + key_channel, row < ROWS, 0.0)
            if NORMALIZE:
                q, k = q * tl.rsqrt(tl.sum(q * q) + 1e-6), k * tl.rsqrt(tl.sum(k * k) + 1e-6)
            decays = log_decay + token * decay_stride
            if rates is not None:
                steps = tl.load(decays + channel, column < COLUMNS, 0.0)
                state *= tl.exp(steps * tl.load(rates + (head * ROWS + row) * COLUMNS + column, real, 0.0))
            elif DECAY_PER_ROW:
                state *= tl.exp(tl.load(decays + head * ROWS + row, row < ROWS, 0.0))
            else:
                state *= tl.exp(tl.load(decays + head))
            update = tl.load(value + token * value_stride + channel, column < COLUMNS, 0.0)
            if beta is not None:
                update = (update - tl.sum(state * k, 0)[None, :]) * tl.load(beta + token * beta_stride + head)
            state += k * update
            tl.store(out + token * out_stride + channel, tl.sum(state * q, 0)[None, :] * scale, column < COLUMNS)
        tl.store(_cells(pages, index, places, tl.load(runs + 4 * run + 3), head, row, column, PAGE, ROWS), state, real)
