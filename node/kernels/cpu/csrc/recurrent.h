/* Short convolutions and linear recurrences over a packed batch. A task is one head of one sequence.
 *
 * Both go token by token, so a state has the same bits wherever a prompt is cut. A recurrence takes a prompt in chunks
 * of tokens, and runs each chunk over one strip of the state's columns at a time, which then stays in L1. */
#pragma once
#include "pool.h"
#include "vector.h"

enum { CHUNK_TOKENS = 16, STRIP = 4 /* vectors */ };

/* A sequence's runs lie between its own first run and the next sequence's. */
INLINE const Run *first_run(const States *states, int sequence) {
    return (const Run *)(states->index + states->sequences + 1) + states->index[sequence];
}

INLINE float *find_head(const States *states, int block, int head) {
    size_t page = states->index[block + states->places[2 * head]];
    return (float *)(states->pages + page * states->page_bytes + states->places[2 * head + 1]);
}

INLINE int padded_columns(const States *states) { return CEIL_DIV(states->columns, TILE) * TILE; }

/* Where a column's first row is in a head. Its rows are TILE floats apart. */
INLINE size_t column_at(const States *states, int column) {
    return column / TILE * states->rows * TILE + column % TILE;
}

/* The state that a run starts from. One of zeros is made in the target. */
INLINE const float *source_of(const States *states, const Run *run, int head, float *target) {
    if (run->source >= 0) return find_head(states, run->source, head);
    return memset(target, 0, states->rows * padded_columns(states) * sizeof(float));
}

FUNCTION static void convolve_head(const void *job, int task, char *scratch) {
    const Op *op = job;
    const States *states = &op->states;
    int sequence = task / states->heads, head = task % states->heads, past = states->rows;
    int first = head * states->columns, columns = MIN(states->columns, op->width - first);
    for (const Run *run = first_run(states, sequence); run < first_run(states, sequence + 1); run++) {
        float *target = find_head(states, run->target, head);
        const float *source = source_of(states, run, head, target);
        for (int token = run->first; token < run->first + run->length; token++, source = target)
            for (int column = 0; column < columns; column += LANES) {
                int channel = first + column, room = columns - column;
                size_t at = column_at(states, column);
                vec x = load_some(row_of(op->x, token) + channel, room);
                vec y = op->bias ? load_some(op->bias + channel, room) : (vec){0};
                for (int tap = 0; tap <= past; tap++) {
                    vec input = tap < past ? load(source + at + tap * TILE) : x;
                    y = multiply_add(input, load_some(op->weights + tap * op->width + channel, room), y);
                    if (tap) store(target + at + (tap - 1) * TILE, input);
                }
                store_some(row_of(op->out, token) + channel, op->silu ? silu(y) : y, room);
            }
    }
}

/* out = x * scale, after scaling x to a length of one if the op asks for it. */
INLINE void read_unit(const Op *op, const float *x, float scale, float *out) {
    int rows = op->states.rows;
    vec squares = {0};
    for (int i = 0; i < rows; i += LANES) squares += load_some(x + i, rows - i) * load_some(x + i, rows - i);
    if (op->normalize) scale /= sqrtf(lane_sum(squares) + 1e-6f);
    for (int i = 0; i < rows; i += LANES) store_some(out + i, load_some(x + i, rows - i) * scale, rows - i);
}

/* What a token needs for each row of a head: [query | key | decay | key * decay]. */
INLINE void prepare_token(const Op *op, int token, int head, float *out) {
    int rows = op->states.rows, key_head = head / (op->states.heads / op->heads);
    float *key = out + rows, *decay = key + rows, *decayed_key = decay + rows;
    read_unit(op, row_of(op->x, token) + key_head * rows, op->scale, out);
    read_unit(op, row_of(op->key, token) + key_head * rows, 1, key);
    if (op->weights) return;
    const float *log_decay = row_of(op->log_decay, token) + head * (op->decay_per_row ? rows : 1);
    for (int i = 0; i < rows; i += LANES) {
        vec factor = exponential(op->decay_per_row ? load_some(log_decay + i, rows - i) : splat(*log_decay), 0);
        store_some(decay + i, factor, rows - i);
        store_some(decayed_key + i, factor * load_some(key + i, rows - i), rows - i);
    }
}

/* One token over `width` vectors of columns. `width` and `rated` are constants, so the sums stay in registers. */
INLINE void step_strip(const Op *op, int token, int head, const float *prepared, const float *source, float *target,
                       int column, int width, int rated) {
    const States *states = &op->states;
    int rows = states->rows, columns = states->columns, first = head * columns + column;
    const float *query = prepared, *key = query + rows, *decay = key + rows, *decayed_key = decay + rows;
    vec update[STRIP], sums[STRIP], steps[STRIP];
    size_t at[STRIP];
    UNROLL for (int v = 0; v < width; v++) {
        at[v] = column_at(states, column + v * LANES);
        update[v] = load_some(row_of(op->value, token) + first + v * LANES, columns - column - v * LANES);
        if (rated) steps[v] = load_some(row_of(op->log_decay, token) + first + v * LANES, columns - column - v * LANES);
        sums[v] = (vec){0};
    }
    if (op->beta.data) { /* the delta rule stores only what the state does not already give for this key */
        for (int row = 0; row < rows; row++)
            UNROLL for (int v = 0; v < width; v++)
                sums[v] = multiply_add(splat(decayed_key[row]), load(source + at[v] + row * TILE), sums[v]);
        UNROLL for (int v = 0; v < width; v++) {
            update[v] = (update[v] - sums[v]) * row_of(op->beta, token)[head];
            sums[v] = (vec){0};
        }
    }
    for (int row = 0; row < rows; row++)
        UNROLL for (int v = 0; v < width; v++) {
            const float *rates = op->weights + ((size_t)head * rows + row) * columns + column + v * LANES;
            vec factor = rated ? exponential(steps[v] * load_some(rates, columns - column - v * LANES), 0)
                               : splat(decay[row]);
            vec state = multiply_add(splat(key[row]), update[v], load(source + at[v] + row * TILE) * factor);
            store(target + at[v] + row * TILE, state);
            sums[v] = multiply_add(splat(query[row]), state, sums[v]);
        }
    UNROLL for (int v = 0; v < width; v++)
        store_some(row_of(op->out, token) + first + v * LANES, sums[v], columns - column - v * LANES);
}

FUNCTION static void recur_head(const void *job, int task, char *scratch) {
    const Op *op = job;
    const States *states = &op->states;
    int sequence = task / states->heads, head = task % states->heads, columns = padded_columns(states);
    size_t token_floats = 4 * states->rows;
    for (const Run *run = first_run(states, sequence); run < first_run(states, sequence + 1); run++) {
        float *target = find_head(states, run->target, head), *prepared = (float *)scratch;
        const float *source = source_of(states, run, head, target);
        for (int first = run->first; first < run->first + run->length; first += CHUNK_TOKENS, source = target) {
            int tokens = MIN(CHUNK_TOKENS, run->first + run->length - first);
            for (int i = 0; i < tokens; i++) prepare_token(op, first + i, head, prepared + i * token_floats);
            for (int column = 0, width; column < columns; column += width * LANES) {
                width = !op->weights && column + STRIP * LANES <= columns ? STRIP : 1;
                for (int i = 0; i < tokens; i++) {
                    const float *own = prepared + i * token_floats, *from = i ? target : source;
                    if (width == STRIP) step_strip(op, first + i, head, own, from, target, column, STRIP, 0);
                    else if (op->weights) step_strip(op, first + i, head, own, from, target, column, 1, 1);
                    else step_strip(op, first + i, head, own, from, target, column, 1, 0);
                }
            }
        }
    }
}

FUNCTION static int recur(const Op *op) {
    if (pool_reserve(CHUNK_TOKENS * 4 * op->states.rows * sizeof(float))) return NO_MEMORY;
    pool_run(recur_head, op, op->states.sequences * op->states.heads);
    return DONE;
}
