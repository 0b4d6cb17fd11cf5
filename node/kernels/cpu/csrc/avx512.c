/* The kernels for AVX-512. Twelve rows by two panels fill 24 of its 32 registers. */
#define RUN run_avx512
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#define LANES 16
#define MAX_ROWS 12
#define TWO_PANEL_ROWS 12
#define DOT 0
#include "kernels.h"
