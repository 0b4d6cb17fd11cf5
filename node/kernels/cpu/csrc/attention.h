/* Attention over the cache's pages, in place.
 *
 * The query heads that share a KV head are laid out as lines, one for each (token, head). A task multiplies a band of
 * lines by the keys and then by the values, so prefill and decode are the same code.
 *
 * Bands see the keys of the op's stripe, which are all of them unless --cp splits the cache. A *slot* is a key's number
 * among those. */
#pragma once
#include "pages.h"
#include "pool.h"

typedef struct {
    const Op *op;
    const Paging *paging;
    int sharing;     /* query heads for each KV head */
    int *first_task; /* [rows + 1]: each row's first task, then the total */
    char *values;    /* with a latent cache, for its one row: a tile's worth of bytes for every tile */
} Attention;

/* Finds a task's row. Makes `task` relative to that row, and sets `per_head` to the row's tasks per KV head. */
INLINE const Span *find_span(const Attention *job, int *task, int *per_head) {
    int low = 0, high = job->paging->rows;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (job->first_task[middle] <= *task) low = middle;
        else high = middle;
    }
    *task -= job->first_task[low];
    *per_head = (job->first_task[low + 1] - job->first_task[low]) / job->paging->kv_heads;
    return &job->paging->spans[low];
}

INLINE int slots_before(const Op *op, const Paging *paging, int position) {
    if (op->stripe.ways == 1) return position;
    int size = paging->block_size, round = size * op->stripe.ways;
    return position / round * size + MIN(MAX(position % round - (int)op->stripe.number * size, 0), size);
}

/* The keys of a tile of slots. */
INLINE char *find_own_tile(const Op *op, const Paging *paging, const Span *span, int kv_head, int tile) {
    int per_block = paging->block_size / TILE, ways = op->stripe.ways;
    if (ways > 1) tile = (tile / per_block * ways + op->stripe.number) * per_block + tile % per_block;
    return find_tile(paging, span, op->layer, kv_head, tile);
}

/* A head's slices of neighbouring tokens lie a whole row apart, which is too far for the CPU to fetch them unasked. */
INLINE void prefetch_head(Rows rows, int token, int head, int dim) {
    for (int i = 0; i < dim; i += TILE) __builtin_prefetch(row_of(rows, token) + head * dim + i);
}

/* One task for each tile, because neighbouring tokens share 32-bit words in bfloat16. */
FUNCTION static void write_tile(const void *context, int task, char *scratch) {
    const Attention *job = context;
    const Op *op = job->op;
    const Paging *paging = job->paging;
    int per_head, dim = paging->head_dim, width = head_chunks(paging) * TILE;
    const Span *span = find_span(job, &task, &per_head);
    int kv_head = task / per_head, tile = span->start / TILE + task % per_head;
    char *keys = find_tile(paging, span, op->layer, kv_head, tile);
    float *head = (float *)scratch;
    if (span->length >= TILE) /* the first key touches every line of the tile, and would wait for each in turn */
        for (size_t at = 0; at < (paging->latent ? 1 : 2) * tile_bytes(paging); at += 64)
            __builtin_prefetch(keys + at, 1);
    for (int at = MAX(tile * TILE, span->start); at < MIN((tile + 1) * TILE, span->start + span->length); at++) {
        int token = span->first + at - span->start;
        if (at + TILE < span->start + span->length) { /* for the next task */
            prefetch_head(op->key, token + TILE, kv_head, dim);
            if (!paging->latent) prefetch_head(op->value, token + TILE, kv_head, dim);
        }
        read_head(row_of(op->key, token) + kv_head * dim, op->key_norm, cos_sin_at(op, at), dim, head);
        write_key(paging->format, keys, at % TILE, head, width);
        if (paging->latent) continue;
        read_head(row_of(op->value, token) + kv_head * dim, (Norm){0}, NULL, dim, head);
        write_value(paging->format, keys + tile_bytes(paging), at % TILE, head, width);
    }
}

/* A latent cache holds only keys. This lays a tile of them out as values, once for all of a row's heads. */
FUNCTION static void expand_tile(const void *context, int tile, char *scratch) {
    const Attention *job = context;
    const Paging *paging = job->paging;
    const char *keys = find_own_tile(job->op, paging, paging->spans, 0, tile);
    int width = CEIL_DIV(paging->latent, TILE) * TILE;
    keys_as_values(paging->format, keys, job->values + tile * tile_bytes(paging), width, (float *)scratch);
}

/* One line's softmax over slots `from` to `to` - 1 of [tile][line][16], not yet divided by the sum that it returns. */
INLINE float weigh(int format, float *scores, char *weights, int line, int lines, int tiles, int from, int to,
                   const Op *op, int token, int head) {
    size_t stride = lines * TILE, begin = line * TILE, end = tiles * stride;
    float scale = op->softcap ? op->softcap : op->scale;
    if (op->softcap) /* tanh(x) = 1 - 2 / (e^2x + 1) */
        for (size_t at = begin; at < end; at += stride)
            for (int i = 0; i < TILE; i += LANES) {
                vec doubled = load(scores + at + i) * (float)(2 * op->scale / op->softcap);
                store(scores + at + i, 1.0f - 2.0f / (exponential(doubled, 0) + 1.0f));
            }
    for (int at = 0; at < from; at++) scores[begin + at / TILE * stride + at % TILE] = -INFINITY;
    for (int at = to / LANES * LANES; at < tiles * TILE; at += LANES) {
        float *slots = scores + begin + at / TILE * stride + at % TILE;
        store(slots, (vec)choose(lane_numbers() < to - at, (ints)load(slots), (ints)splat(-INFINITY)));
    }
    vec most = splat(-INFINITY), sum = {0};
    for (size_t at = begin; at < end; at += stride)
        most = greater(most, greater(load(scores + at), load(scores + at + TILE - LANES)));
    float peak = from < to ? lane_max(most) : 0;
    for (size_t at = begin; at < end; at += stride)
        UNROLL for (int i = 0; i < TILE; i += LANES) {
            vec weight = exponential((load(scores + at + i) - peak) * scale, left_bytes(format) == 2);
            store_left(format, weights, at + i, weight);
            sum += weight;
        }
    if (from == to) return 1; /* every weight is zero */
    if (op->stripe.lse) op->stripe.lse[(size_t)token * op->heads + head] = peak * scale + logf(lane_sum(sum));
    return lane_sum(sum) + (op->sinks ? expf(op->sinks[head] - peak * scale) : 0);
}

typedef struct {
    float *head, *scores;
    char *queries, *weights, *last_values;
    const char **tiles;
    size_t bytes;
} Workspace;

INLINE void *carve(uintptr_t *next, size_t bytes) { return (void *)((*next += bytes) - bytes); }

/* With no `scratch`, only the size means anything. */
INLINE Workspace lay_out(char *scratch, const Paging *paging, int lines, int tiles) {
    size_t head = head_chunks(paging) * TILE * sizeof(float), scores = (tiles + 1) * lines * TILE * sizeof(float);
    uintptr_t next = (uintptr_t)scratch;
    Workspace space;
    space.head = carve(&next, head);
    space.queries = carve(&next, lines * head);
    space.last_values = carve(&next, tile_bytes(paging));
    space.scores = carve(&next, scores);
    /* Float32 weights replace their scores. Bfloat16 weights would overwrite another line's scores. */
    space.weights = left_bytes(paging->format) == 4 ? (char *)space.scores : carve(&next, scores / 2);
    space.tiles = carve(&next, (tiles + TABLE_LEAD) * sizeof(char *));
    space.bytes = next - (uintptr_t)scratch;
    return space;
}

/* The first slot that a token sees, and the one after its last. */
INLINE int first_visible(const Op *op, const Paging *paging, int position) {
    return op->window ? slots_before(op, paging, MAX(position + 1 - op->window, 0)) : 0;
}

INLINE int visible_end(const Op *op, const Paging *paging, const Span *span, int position) {
    return slots_before(op, paging, MIN(position + op->ahead + 1, span->start + span->length));
}

/* scores = queries x keys, two tiles at a time. */
INLINE void score(const Paging *paging, const Workspace *space, int lines, int tiles) {
    ptrdiff_t odd = pair_bytes(paging->format), to_values = tile_bytes(paging);
    Product product = {.left = space->queries, .chunks = head_chunks(paging), .odd = odd, .step = 2 * odd};
    product.pace = product.step;
    for (int i = 0; i < tiles; i += 2) {
        product.right = space->tiles[i];
        product.offset[1] = space->tiles[i + 1] - space->tiles[i];
        for (int panel = 0; panel < 2; panel++) /* the next keys, or after the last, the first values */
            product.ahead[panel] = i + 2 < tiles ? space->tiles[i + 2 + panel] : space->tiles[panel] + to_values;
        product.out = space->scores + (size_t)i * lines * TILE;
        multiply(&product, paging->format, lines);
    }
}

/* outs = weights x values x inverse_sums, 32 channels at a time. Only `used` slots of the last tile are valid. */
INLINE void mix(const Paging *paging, const Workspace *space, int lines, int tiles, int used,
                const float *inverse_sums, float *const *outs) {
    int format = paging->format, chunks = CEIL_DIV(value_dim(paging), TILE);
    if (used < TILE) {
        copy_used_values(format, space->tiles[tiles - 1], chunks, used, space->last_values);
        space->tiles[tiles - 1] = space->last_values;
    }
    _Alignas(64) float sums[2 * MAX_ROWS * TILE];
    Product product = {.left = space->weights, .chunks = tiles, .table = space->tiles, .odd = pair_bytes(format)};
    product.step = product.pace = 2 * product.odd;
    product.out = sums;
    for (int panel = 0; panel < chunks; panel += 2) {
        product.offset[0] = panel * chunk_bytes(format);
        product.offset[1] = MIN(panel + 1, chunks - 1) * chunk_bytes(format);
        multiply(&product, format, lines);
        int width = MIN(2 * TILE, value_dim(paging) - panel * TILE);
        for (int line = 0; line < lines; line++)
            for (int i = 0; i < width; i += LANES) {
                vec y = load(sums + (i / TILE * lines + line) * TILE + i % TILE) * inverse_sums[line];
                store_some(outs[line] + panel * TILE + i, y, width - i);
            }
    }
}

FUNCTION static void attend_band(const void *context, int task, char *scratch) {
    const Attention *job = context;
    const Op *op = job->op;
    const Paging *paging = job->paging;
    int per_head, sharing = job->sharing, dim = paging->head_dim;
    const Span *span = find_span(job, &task, &per_head);
    int kv_head = task / per_head, band = task % per_head, first = band_start(span->length * sharing, band);
    int lines = band_start(span->length * sharing, band + 1) - first;
    int first_tile = first_visible(op, paging, span->start + first / sharing) / TILE, origin = first_tile * TILE;
    int tiles = CEIL_DIV(visible_end(op, paging, span, span->start + (first + lines - 1) / sharing), TILE) - first_tile;
    if (!tiles) return;
    Workspace space = lay_out(scratch, paging, lines, tiles);

    /* The last tile is repeated, so that tiles can be taken two at a time, and prefetched past the end. */
    for (int i = 0; i < tiles + TABLE_LEAD; i++)
        space.tiles[i] = i < tiles ? find_own_tile(op, paging, span, kv_head, first_tile + i) : space.tiles[i - 1];
    float *outs[MAX_ROWS], inverse_sums[MAX_ROWS];
    int positions[MAX_ROWS];
    for (int line = 0; line < lines; line++) {
        int token = span->first + (first + line) / sharing, head = kv_head * sharing + (first + line) % sharing;
        positions[line] = span->start + token - span->first;
        outs[line] = row_of(op->out, token) + head * value_dim(paging);
        read_head(row_of(op->x, token) + head * dim, op->norm, cos_sin_at(op, positions[line]), dim, space.head);
        prefetch_head(op->out, token, head, value_dim(paging));
        if (token + MAX_ROWS < span->first + span->length) prefetch_head(op->x, token + MAX_ROWS, head, dim);
        pack_left(paging->format, space.queries, line, lines, space.head, head_chunks(paging));
    }

    score(paging, &space, lines, tiles);
    for (int line = 0; line < lines; line++) {
        int from = first_visible(op, paging, positions[line]) - origin;
        int to = visible_end(op, paging, span, positions[line]) - origin;
        int token = span->first + (first + line) / sharing, head = kv_head * sharing + (first + line) % sharing;
        /* A constant format lets the compiler drop the branches from the inner loops. */
        float sum = left_bytes(paging->format) == 2
                        ? weigh(BFLOAT16, space.scores, space.weights, line, lines, tiles, from, to, op, token, head)
                        : weigh(FLOAT32, space.scores, space.weights, line, lines, tiles, from, to, op, token, head);
        inverse_sums[line] = 1 / sum;
    }
    for (int i = 0; i < tiles + TABLE_LEAD; i++) /* from each tile's keys to its values */
        space.tiles[i] = paging->latent ? job->values + (first_tile + MIN(i, tiles - 1)) * tile_bytes(paging)
                                        : space.tiles[i] + tile_bytes(paging);
    int written = slots_before(op, paging, span->start + span->length);
    mix(paging, &space, lines, tiles, written - origin - (tiles - 1) * TILE, inverse_sums, outs);
}

/* A latent cache takes one row at a time. */
FUNCTION static int attend_rows(const Op *op, const Paging *paging) {
    int rows = paging->rows, longest = 0;
    int written = slots_before(op, paging, paging->spans->start + paging->spans->length);
    int expanded = paging->latent ? CEIL_DIV(written, TILE) : 0;
    size_t value_bytes = expanded * tile_bytes(paging);
    char *shared = pool_shared(value_bytes + (rows + 1) * sizeof(int));
    if (!shared) return NO_MEMORY;
    Attention job = {op, paging, op->heads / paging->kv_heads, (int *)(shared + value_bytes), shared};
    job.first_task[0] = 0;
    for (int row = 0; row < rows; row++) {
        const Span *span = &paging->spans[row];
        int tiles = CEIL_DIV(span->start + span->length, TILE);
        job.first_task[row + 1] = job.first_task[row] + paging->kv_heads * (tiles - span->start / TILE);
        if (op->cos_sin.data && span->start + span->length > op->positions) return BEYOND_ROPE_TABLE;
        longest = MAX(longest, tiles);
    }
    if (pool_reserve(lay_out(NULL, paging, MAX_ROWS, longest).bytes)) return NO_MEMORY;
    pool_run(write_tile, &job, job.first_task[rows]);
    pool_run(expand_tile, &job, expanded);

    for (int row = 0; row < rows; row++) {
        int bands = band_count(paging->spans[row].length * job.sharing);
        job.first_task[row + 1] = job.first_task[row] + paging->kv_heads * bands;
    }
    pool_run(attend_band, &job, job.first_task[rows]);
    return DONE;
}

FUNCTION static int attend(const Op *op, const Paging *paging) {
    if (!paging->latent) return attend_rows(op, paging);
    int status = DONE;
    Paging one = *paging;
    for (one.rows = 1; one.spans < paging->spans + paging->rows && status == DONE; one.spans++)
        status = attend_rows(op, &one);
    return status;
}
