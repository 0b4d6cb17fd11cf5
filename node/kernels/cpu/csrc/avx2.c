/* The kernels for AVX2. Six rows by one panel fill twelve of its sixteen registers. */
#define RUN run_avx2
#define TARGET "avx2,fma,f16c"
#define LANES 8
#define MAX_ROWS 6
#define TWO_PANEL_ROWS 2
#define DOT 0
#include "kernels.h"
