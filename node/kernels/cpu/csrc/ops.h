/* What Python and the kernels agree on. `library.py` mirrors these structs field by field. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { REVISION = 2 }; /* raise it for a change that leaves the structs' sizes alone, such as a new layout */
enum { TILE = 16 }; /* columns of a panel, values in a chunk, and tokens in a tile of the cache */
enum { PLANE_GAP = 1088 }; /* bytes after each plane of a matrix, so that the planes fall on different cache sets */
enum format { FLOAT32, FLOAT16, BFLOAT16, FLOAT8 }; /* FLOAT8 is E4M3, and only a cache has it */
enum method { UNQUANTIZED, INT4, INT5, INT6, INT8, FP4, FP8 };
enum status { DONE, NO_MEMORY, BEYOND_ROPE_TABLE };
enum kind { EMBED, NORMALIZE, LINEAR, ATTEND, CONVOLVE, RECUR, LAYER_NORM };

/* Float32 rows, `stride` floats apart. */
typedef struct {
    float *data;
    int64_t stride;
} Rows;

typedef struct {
    const float *weight; /* NULL: no norm */
    double eps;
} Norm;

/* A group of 32 outputs is two panels, padded. A gated matrix has gates in a group's first panel, and their up
 * projections in the second. A stack is `count` matrices, each `stride` bytes after the last.
 *
 * A step along the inputs reads a piece from each of several planes. The data is [plane][group][step][piece], since
 * Zen 3 and Intel's cores read memory faster in several streams, or [group][step][plane][piece] if it is `one_stream`,
 * as Zen 5 prefers.
 *
 * Without a `method`, a step is an even and an odd pair of inputs. Its planes are [panel][even or odd pair], and a
 * piece is a pair for each of 16 outputs.
 *
 * With one, a step is a chunk of 16 inputs, with a plane for each bit of a code, and a piece is 64 bytes. After the
 * planes come the headers, [group][span]: the float16 scales of the 32 outputs, then their offsets if it is `affine`.
 * Integer codes are biased so that none is negative, and a chunk has eight vectors of them, [quarter][panel], each
 * [16 outputs][4 inputs].
 *   INT8         a plane for each vector
 *   INT4, FP4    a plane for each quarter, with the first panel in the low half of each byte
 *   INT5, INT6   the same, and then the vectors' higher bits, which fill each byte from its low end
 *   FP8          no such vectors, but [input][32 outputs] */
typedef struct {
    const char *data;
    const float *bias; /* [group][panel][16], or NULL */
    int64_t format, inputs, outputs, gated, count, stride, one_stream;
    int64_t method, span, affine; /* a span is the chunks that share a scale */
    double unit;          /* of the scales and offsets, which keeps them within float16's range */
    const int32_t *order; /* [count][inputs]: the input that each column takes, or NULL */
} Matrix;

/* Which tokens have which LoRA adapter. Operations point to one such struct, which changes with each batch. */
enum { LORA_BAND = 8 };
typedef struct {
    const int32_t *slots; /* each token's, or -1 */
    const int32_t *bands; /* [band][a slot, then LORA_BAND of its tokens, or -1] */
    float *low;           /* [token][layer][max_rank]: scale * A x, which only the current operation uses */
    int64_t band_count;
} LoraRows;

/* The matrix's panels that have a layer's outputs, and where its room begins among a slot's panels. */
typedef struct {
    int32_t first, count, offset;
} LoraPanels;

/* Every slot's A and B, for each layer that a matrix fuses. Both are panels of [pair of inputs][16 outputs], and
 * A's inputs are padded to whole chunks. A layer has room for `max_rank`, which is a multiple of 16, and its panels lie
 * back to back at the start of that room. */
typedef struct {
    const LoraRows *rows; /* NULL: the matrix has no adapters */
    const char *a, *b;
    const int32_t *ranks; /* [slot][layer]; 0 if the adapter leaves that layer alone */
    const float *scales;
    const LoraPanels *panels; /* [layer] */
    int64_t format, layers, max_rank, panel_count;
} Lora;

/* Tokens that take a recurrent state from one block to another, or to the same. */
typedef struct {
    int32_t first, length;
    int32_t source, target; /* where the block's pages are listed in `States.index`; a source of -1 is all zeros */
} Run;

/* A batch and one recurrent layer's states. `state_cache.py` describes their layout. */
typedef struct {
    char *pages;
    const int32_t *index;  /* each row's first run and then their total | the runs | their pages */
    const int32_t *places; /* [head][page of the block, byte offset] */
    int64_t sequences, page_bytes, heads, rows, columns;
} States;

/* Tokens see the keys of every block i for which i % ways == number. See `stripe.py`. */
typedef struct {
    int64_t number, ways;
    float *lse; /* [tokens][heads], or NULL */
} Stripe;

typedef struct {
    int64_t kind, tokens;
    Rows x, out;
    Norm norm; /* of x; in attention, of each query head */
    /* EMBED, LINEAR */
    Matrix matrix;
    int64_t add, gelu;
    Lora lora;
    const int32_t *ids;
    const int64_t *groups; /* the matrix of a stack for each row of `out`, or NULL */
    int64_t choices;       /* with `groups`: rows of `out` for each row of `x` */
    /* NORMALIZE, CONVOLVE, LAYER_NORM; the last also takes `bias` */
    int64_t width;
    /* ATTEND */
    Rows key, value, cos_sin;
    Norm key_norm;
    int64_t layer, heads, window, ahead, positions; /* `cos_sin` has a row for each of `positions` */
    double scale, softcap;
    const float *sinks;
    /* CONVOLVE, RECUR; the second takes its queries in `x`, and also `key`, `value`, `heads` of keys, and `scale` */
    union {
        States states;
        Stripe stripe; /* of ATTEND, which has no states */
    };
    const float *weights, *bias; /* a convolution's taps, or a recurrence's rates */
    Rows log_decay, beta;
    int64_t silu, normalize, decay_per_row;
} Op;

typedef struct {
    int32_t first, length, start, table; /* `table` is where its blocks begin in `Paging.tables` */
} Span;

/* A batch and its cache. Kept apart from the ops, which can then be replayed on another batch. */
typedef struct {
    char *pages;
    const Span *spans;
    const int32_t *tables;
    int64_t rows, format, kv_heads, head_dim, block_size, page_bytes, latent;
} Paging;

/* One entry point for each instruction set. Each returns a status. */
int run_avx2(const Op *op, const Paging *paging);
int run_avx512(const Op *op, const Paging *paging);
int run_avx512_bf16(const Op *op, const Paging *paging);
