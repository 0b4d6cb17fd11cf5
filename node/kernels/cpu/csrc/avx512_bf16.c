/* The kernels for AVX-512 with bfloat16 dot products, which round the left-hand side to bfloat16 too. */
#define RUN run_avx512_bf16
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16"
#define LANES 16
#define MAX_ROWS 12
#define TWO_PANEL_ROWS 12
#define DOT 1
#include "kernels.h"
