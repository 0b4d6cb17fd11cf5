/* Linear layers, with the norm before them and the bias, gate or residual after them fused in. */
#pragma once
#include "pool.h"
#include "product.h"

enum {
    SLAB_BYTES = 256 << 10, /* of packed tokens: they stay in L2 while all the weights stream past */
    MIN_SLAB_TOKENS = 96,   /* with fewer, reading the weights once per slab would be the limit */
    STREAM_LEAD = 4096,     /* bytes by which prefetches run ahead of weights that are read only once */
};

typedef struct {
    const Op *op;
    char *left; /* [band][chunk][row][16] */
    int chunks, groups, bands, slabs;
} Linear;

INLINE char *band_left(const Linear *job, int token) {
    return job->left + (size_t)token * job->chunks * TILE * left_bytes(job->op->matrix.format);
}

FUNCTION static void pack_band(const void *context, int band, char *scratch) {
    const Linear *job = context;
    const Op *op = job->op;
    int first = band_start(op->tokens, band), rows = band_start(op->tokens, band + 1) - first;
    int inputs = op->matrix.inputs;
    float *padded = (float *)scratch;
    for (int i = inputs; i < job->chunks * TILE; i++) padded[i] = 0;
    for (int row = 0; row < rows; row++) {
        const float *x = row_of(op->x, first + row);
        if (op->norm.weight || inputs % TILE) {
            normalize(x, op->norm, inputs, padded);
            x = padded;
        }
        pack_left(op->matrix.format, band_left(job, first), row, rows, x, job->chunks);
    }
}

/* Turn a group's sums, [panel][row][16], into outputs. */
INLINE void finish(const Op *op, const float *sums, int group, int first, int rows) {
    const Matrix matrix = op->matrix;
    const int width = matrix.gated ? TILE : 2 * TILE, add = op->add;
    const float *bias = matrix.bias ? matrix.bias + group * 2 * TILE : NULL;
    for (int i = 0; i < width; i += LANES) {
        int column = group * width + i, room = matrix.outputs - column;
        for (int row = 0; row < rows; row++) {
            vec y = load(sums + (i / TILE * rows + row) * TILE + i % TILE);
            if (bias) y += load(bias + i);
            if (matrix.gated) {
                vec up = load(sums + (rows + row) * TILE + i);
                if (bias) up += load(bias + TILE + i);
                y = y / (1.0f + exponential(-y)) * up;
            }
            float *out = row_of(op->out, first + row) + column;
            if (room < LANES)
                for (int lane = 0; lane < room; lane++) out[lane] = add ? out[lane] + y[lane] : y[lane];
            else if (add) store(out, load(out) + y);
            else store(out, y);
        }
    }
}

/* One group of columns for one slab of tokens. */
FUNCTION static void multiply_group(const void *context, int task, char *scratch) {
    const Linear *job = context;
    const Op *op = job->op;
    int format = op->matrix.format, slab = task / job->groups, group = task % job->groups;
    int from = slab * job->bands / job->slabs, to = (slab + 1) * job->bands / job->slabs;
    ptrdiff_t chunk = chunk_bytes(format), panel_bytes = job->chunks * chunk, pair_bytes = chunk / (TILE / 2);
    _Alignas(64) float sums[2 * MAX_ROWS * TILE];
    const char *weights = op->matrix.data + group * 2 * panel_bytes;
    Product product = {.chunks = job->chunks, .right = weights, .stride = 2 * chunk, .offset = {0, chunk}, .out = sums};
    if (op->tokens <= TWO_PANEL_ROWS) {
        product.ahead[0] = weights + STREAM_LEAD;
        product.ahead[1] = product.ahead[0] + pair_bytes;
        product.pace = 2 * pair_bytes;
    } else {
        /* The next group arrives at an even pace while the bands take turns at this one. */
        product.ahead[0] = weights + 2 * panel_bytes;
        product.ahead[1] = product.ahead[0] + panel_bytes;
        product.pace = CEIL_DIV(pair_bytes, to - from);
    }
    for (int band = from, first = band_start(op->tokens, from); band < to; band++) {
        int rows = band_start(op->tokens, band + 1) - first;
        product.left = band_left(job, first);
        for (int row = 0; row < rows; row++) {
            const float *out = row_of(op->out, first + row) + group * (op->matrix.gated ? TILE : 2 * TILE);
            __builtin_prefetch(out, 1);
            if (!op->matrix.gated) __builtin_prefetch(out + TILE, 1);
        }
        multiply(&product, format, rows);
        finish(op, sums, group, first, rows);
        for (int panel = 0; panel < 2; panel++) product.ahead[panel] += product.pace * job->chunks * (TILE / 2);
        first += rows;
    }
}

/* All of x is packed before any output is written, so the two may be the same memory. */
FUNCTION static int linear(const Op *op) {
    const Matrix *matrix = &op->matrix;
    Linear job = {
        .op = op,
        .chunks = CEIL_DIV(matrix->inputs, TILE),
        .groups = CEIL_DIV(matrix->outputs, matrix->gated ? TILE : 2 * TILE),
        .bands = band_count(op->tokens),
    };
    int64_t token_bytes = job.chunks * TILE * left_bytes(matrix->format);
    job.slabs = CEIL_DIV(op->tokens, MAX(SLAB_BYTES / token_bytes, MIN_SLAB_TOKENS));
    job.left = pool_shared(op->tokens * token_bytes);
    if (!job.left || pool_reserve(job.chunks * TILE * sizeof(float))) return -1;
    pool_run(pack_band, &job, job.bands);
    pool_run(multiply_group, &job, job.slabs * job.groups);
    return 0;
}

/* A token's embedding is one column of a packed matrix. */
FUNCTION static void embed_token(const void *job, int token, char *scratch) {
    const Op *op = job;
    int format = op->matrix.format, inputs = op->matrix.inputs, id = op->ids[token], column = id % TILE;
    size_t chunk = chunk_bytes(format), group = id / (2 * TILE);
    const char *panel = op->matrix.data + (group * 2 * CEIL_DIV(inputs, TILE) + id / TILE % 2) * chunk;
    float *out = row_of(op->out, token);
    for (int i = 0; i < inputs; i++) {
        const char *pair = panel + i / TILE * 2 * chunk + i % TILE / 2 * (chunk / (TILE / 2));
        out[i] = load_right(format, pair, i % 2, column / LANES)[column % LANES];
    }
}
